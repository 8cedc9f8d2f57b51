"""Climb to the nearest mode, by Metropolis steps along axes that turn to follow the path.

Each axis has a step of its own, which doubles when it is accepted and shrinks when it is not, so any scale
is reached within a few windows. At the top the climb wanders, and its states are a rough sample of the mode.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.adaptation.stages import Runner, Stage
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.settings.search import Climbing

STEP_IN_SDS = 3.0  # The length of a step that is accepted a third of the time.
# A step can grow a thousandfold in a window, so only a climb with no top needs more.
MOST_WINDOWS = 80


@dataclass(frozen=True)
class Climb:
    kernel: Kernel  # Each block's root is roughly `STEP_IN_SDS` times a square root of its covariance.
    last: Samples  # The states of the last window.
    states: Samples  # Those of the last two.
    trials: Samples  # Their proposals.
    noise: np.ndarray  # For each block, the mean gap between two log-likelihood estimates at one point.
    rise: float  # Of the log density, over the last two windows. Infinite if it cannot be judged yet.


def climb(
    runner: Runner,
    kernel: Kernel,
    most_windows: int = MOST_WINDOWS,
    is_futile: Callable[[Climb], bool] = lambda _: False,
) -> Stage[Climb]:
    """From the chain's position, until the density stops rising or the climb so far `is_futile`."""
    chain, noise = runner.chain, np.zeros(len(kernel.blocks))
    length = Climbing.visits_per_axis * (1 + max(len(block.coordinates) for block in kernel.blocks))
    size = sum(len(block.coordinates) for block in kernel.blocks)
    windows, trials, levels = list[Samples](), list[Samples](), list[float]()
    for _ in range(most_windows):
        states, tried = yield from runner.run(kernel, length, noise)
        windows, trials, noise = [*windows[-1:], states], [*trials[-1:], tried], chain.blocks["noise"].copy()
        levels = [*levels[-2:], np.sort(states.log_densities)[length // 2]]
        changes = np.sort(np.abs(np.log(np.concatenate(chain.axis_scales))))
        is_settled = changes[int(Climbing.settled_share * (size - 1) + 0.5)] < Climbing.settled_step
        pairs = zip(kernel.blocks, chain.axis_scales, strict=True)
        kernel = kernel.with_proposals(
            [_turned(b.proposal.root, scales, states.points[:, b.coordinates]) for b, scales in pairs]
        )
        rise = levels[-1] - levels[0] if is_settled and len(levels) > 1 else np.inf
        result = Climb(kernel, states, Samples.join(windows), Samples.join(trials), noise, rise)
        by_chance = 1 + np.sqrt(size) / 2 + noise.max()  # A level varies this much at the top.
        if is_futile(result) or (len(levels) == 3 and rise < by_chance):
            break
    return result


def _turned(root: np.ndarray, scales: np.ndarray, points: np.ndarray) -> BlockProposal:
    """Axes turned to the principal directions of the last window's path, and stretched where it went far.

    An axis whose step is still far too long or short is left out, since no mixture with it could be right.
    """
    root, free = root * scales, (scales > Climbing.stuck) & (scales < Climbing.running)
    if free.sum() > 1:
        white = np.linalg.solve(root, (points - points.mean(axis=0)).T)[free]
        spreads, directions = np.linalg.eigh(white @ white.T / (len(points) - 1))
        root[:, free] = (
            root[:, free] @ directions * np.clip(2 * np.sqrt(np.abs(spreads)), *Climbing.turned_steps)
        )
    return BlockProposal(root)

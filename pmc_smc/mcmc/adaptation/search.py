"""Find the posterior: search along axes, which turn to follow the path, while the density rises."""

from contextlib import ExitStack

import numpy as np

from pmc_smc.mcmc.adaptation.stages import Runner, Stage, run_through
from pmc_smc.mcmc.blocks import Kernel
from pmc_smc.mcmc.proposals import Proposal
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.starting import find_start

_VISITS_PER_AXIS, _MOST_WINDOWS = 10, 80
_SHORTEST_PART, _PART_GROWTH = 400, 5


def search_first_rows(runner: Runner, kernel: Kernel) -> Kernel:
    """On a long series, search on growing parts of it, where runs are cheap and quiet."""
    chain, parts = runner.chain, list[int]()
    n_rows = max(likelihood.estimator.n_rows for likelihood in chain.likelihoods)
    while (n_rows := n_rows // _PART_GROWTH) >= _SHORTEST_PART:
        parts.insert(0, n_rows)
    for n_rows in parts:
        # This ends within one draw, because other step methods must see the whole series.
        with ExitStack() as stack:
            for likelihood in chain.likelihoods:
                stack.enter_context(likelihood.estimator.first_rows(n_rows))
            chain.reseed(chain.choices, runner.rng)
            if np.isfinite(chain.log_density):
                kernel, states, _ = run_through(search(Runner(chain, runner.rng), kernel))
                chain.position[: chain.target.size] = states.points.mean(axis=0)
        roots = (block.proposal.root / np.sqrt(_PART_GROWTH) for block in kernel.blocks)
        kernel = kernel.with_proposals(list(map(Proposal, roots)))
    if parts:
        find_start(chain, chain.choices, runner.rng)
    return kernel


def search(runner: Runner, kernel: Kernel) -> Stage[tuple[Kernel, Samples, Samples]]:
    """Gives roots whose columns are steps that the posterior allows, and the last states and trials."""
    chain = runner.chain
    length = _VISITS_PER_AXIS * (1 + max(len(block.coordinates) for block in kernel.blocks))
    windows: list[Samples] = []
    trials: list[Samples] = []
    chain.blocks["noise"] = 0
    for _ in range(_MOST_WINDOWS):
        states, tried = yield from runner.run(kernel, length, searching=True)
        windows, trials = [*windows[-2:], states], [*trials[-1:], tried]
        changes = np.abs(np.log(np.concatenate(chain.axis_scales)))
        pairs = zip(kernel.blocks, chain.axis_scales, strict=True)
        kernel = kernel.with_proposals(
            [_turned(b.proposal.root * scales, windows[-1].points[:, b.coordinates]) for b, scales in pairs]
        )
        levels = [np.median(window.log_densities) for window in windows]
        tolerance = 1 + 0.5 * np.sqrt(chain.target.size) + chain.blocks["noise"].max()
        if len(levels) == 3 and levels[-1] - levels[0] < tolerance and np.quantile(changes, 0.9) < 3:
            break
    return kernel, Samples.join(windows[-2:]), Samples.join(trials)


def _turned(root: np.ndarray, points: np.ndarray) -> Proposal:
    """Axes turned to the principal directions of the last window's path, and stretched where it went far."""
    if len(root) < 2:
        return Proposal(root)
    spreads, directions = np.linalg.eigh(np.cov(np.linalg.solve(root, points.T)))
    return Proposal(root @ directions * np.clip(2 * np.sqrt(np.abs(spreads)), 0.7, 10))

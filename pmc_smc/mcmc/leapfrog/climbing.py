"""Climb the approximate posterior, with a number of gradients that is linear in the dimension.

A climb takes Hamiltonian moves, under a metric that is measured afresh in each window from differences of the
gradient. Far from the mode such a move is much like a step of Newton's. Near it the climb wanders, where an
optimiser would slide down the neck of a funnel to a peak that has no mass.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS, Climb
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.leapfrog.surface import State, Surface
from pmc_smc.mcmc.leapfrog.trajectory import Integrator
from pmc_smc.mcmc.loop.chain_records import Move
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.settings.leapfrog import Wandering


def _measure_metric(surface: Surface, state: State, root: np.ndarray) -> tuple[np.ndarray, bool]:
    """A root of the inverse Hessian, by secants of an sd. Also gives whether it may be wider still."""
    axes, changes, flattest = root.T.copy(), np.zeros(root.shape), Wandering.widest_change**-2
    probing = np.arange(len(axes))
    for remaining in reversed(range(Wandering.most_probes)):
        probes = surface.at(state.point + axes[probing])
        changes[probing] = state.gradient - probes.gradient
        along = np.where(probes.log_density > -np.inf, np.abs((changes * axes)[probing].sum(axis=1)), np.inf)
        is_off = ~((flattest < along) & (along < 1 / flattest)) & bool(remaining)
        if not len(probing := probing[is_off]):
            break
        axes[probing] *= Wandering.widest_change ** np.where(along[is_off] <= flattest, 1, -1)[:, None]
    root = axes.T
    hessian = np.nan_to_num(changes @ root, posinf=0, neginf=0)
    curvatures, directions = np.linalg.eigh((hessian + hessian.T) / 2)
    curvatures = np.abs(curvatures)  # Away from the peak some are negative, and still give the scale.
    return root @ directions / np.sqrt(np.maximum(curvatures, flattest)), bool(curvatures.min() < flattest)


def _wander(surface: Surface, state: State, root: np.ndarray, rng: np.random.Generator) -> list[State]:
    """One window's states."""
    states, step = [state], Wandering.first_step
    integrate = Integrator(surface, root, np.zeros(len(root)))
    for _ in range(Wandering.most_moves):
        momentum = rng.standard_normal(len(root))
        end, _, log_ratio, _ = integrate(states[-1], momentum, step, Wandering.steps)
        gain = end.log_density - states[-1].log_density
        is_accepted = -rng.exponential() < gain + log_ratio + Wandering.forgiven * max(gain, 0)
        states += [end] * bool(is_accepted and np.isfinite(end.gradient).all())
        step = min(step * (Wandering.grow if is_accepted else Wandering.shrink), Wandering.first_step)
        if len(states) > Wandering.moves:
            return states[1:]
    return states


def _samples(states: list[State]) -> Samples:
    return Samples(np.array([[*s.point, s.log_density, np.nan, Move.GIVEN] for s in states]))


def climb(
    surface: Surface,
    point: np.ndarray,
    kernel: Kernel,
    rng: np.random.Generator,
    is_futile: Callable[[Climb], bool] = lambda _: False,
) -> Climb:
    """As `climbing.climb`, from a point of the surface. `last` holds the wandering states alone."""
    state, root = surface.at(point), kernel.blocks[0].proposal.root / STEP_IN_SDS
    levels = list[float]()
    for window in range(Wandering.most_windows):
        root, is_widening = _measure_metric(surface, state, root)
        states = _wander(surface, state, root, rng)
        state, levels = states[-1], [*levels, np.median([each.log_density for each in states])]
        # In many dimensions no state comes near the peak, but a step of Newton's from their mean does.
        mean, slope = np.mean([(each.point, each.gradient) for each in states], axis=0)
        peaks = [surface.at(centre) for centre in (mean, mean + root @ (slope @ root))]
        rise = levels[-1] - levels[-2] if window else np.inf
        kernel, seen = kernel.with_proposals([BlockProposal(STEP_IN_SDS * root)]), _samples(peaks + states)
        result = Climb(kernel, _samples(states), seen, seen, np.zeros(1), rise)
        is_level = not rise > 1 + np.sqrt(len(root)) / 2  # A level varies this much at the top.
        if is_futile(replace(result, last=seen)) or (
            is_level and (not is_widening or window >= Wandering.most_widening)
        ):
            break
    return result

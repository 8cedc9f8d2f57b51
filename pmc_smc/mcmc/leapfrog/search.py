"""Search the approximate posterior for modes, as far as it can be trusted.

It is given up as soon as its gradient disagrees with its own values, as where no likeliest path is found, or
its values with the filter's. Where it is merely offset from the filter, it still does the climbing, but the
filter judges the starts.
"""

from dataclasses import dataclass, field

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS, Climb
from pmc_smc.mcmc.adaptation.exploring import Explorer, Limits
from pmc_smc.mcmc.adaptation.mode import Mode
from pmc_smc.mcmc.adaptation.stages import Runner
from pmc_smc.mcmc.approximate import ApproximateTarget
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.leapfrog.climbing import climb
from pmc_smc.mcmc.leapfrog.surface import TOLERANCE, Surface
from pmc_smc.mcmc.loop.approximating import Depth
from pmc_smc.mcmc.loop.chain_records import SAMPLE_TAIL, Task
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.settings.leapfrog import Trusting, Wandering
from pmc_smc.mcmc.settings.search import Searching


def _by_filter(runner: Runner, kernel: Kernel, surface: Surface, points: np.ndarray) -> Samples:
    """Fresh estimates of the log density at points of the surface."""
    states = surface.at(points, Depth.NOTHING)
    found = runner.chain.visit(kernel, states.position, Task.SURVEY, runner.rng)
    found.log_densities[:] += states.log_jacobian
    return found


@dataclass
class _SurfaceExplorer(Explorer):
    """Its points are those of `surface`. Given the filter's `offset` from that, it asks the filter."""

    surface: Surface = field(kw_only=True)
    offset: float | None = field(kw_only=True)
    highest: float = -np.inf  # Of all the points surveyed.

    def _survey(self, points: np.ndarray, task: Task = Task.SURVEY) -> Samples:
        found = Samples(np.hstack([points, np.zeros((len(points), SAMPLE_TAIL))]))
        if task == Task.SURVEY and self.offset is not None:
            found = _by_filter(self.runner, self._kernel, self.surface, points)
            found.log_densities[:] -= self.offset
            self.highest = np.fmax.reduce(found.log_densities, initial=self.highest)
        else:
            states = self.surface.at(points, Depth.PRIOR if task == Task.SURVEY_PRIOR else Depth.LIKELIHOOD)
            found.log_densities[:], found.logliks[:] = states.log_density, states.loglik
            if task == Task.SURVEY and self.modes:
                self._confirm(found)
        return found

    def _confirm(self, found: Samples) -> None:
        """Far from the posterior the approximation has false peaks, so the filter must bear out a record."""
        if len(high := np.flatnonzero(found.log_densities > self._highest().height + Trusting.faithful)):
            estimates = _by_filter(self.runner, self._kernel, self.surface, found.points[high]).log_densities
            excess = np.maximum(found.log_densities[high] - np.fmax(estimates, -np.inf), 0)
            is_false = excess > 2 * Trusting.faithful + np.sqrt(found.points.shape[1])
            found.log_densities[high[is_false]] = found.logliks[high[is_false]] = -np.inf

    def _climb(self, start: np.ndarray, kernel: Kernel, most_windows: int) -> Climb:
        return climb(self.surface, start, kernel, self.runner.rng, self._is_futile)


def _precisions(surface: Surface, climbed: Climb) -> np.ndarray:
    """The likelihood's curvature along each child, by a secant of its posterior sd."""
    point, target = climbed.last.points[-1], surface.target
    sds = np.linalg.norm(climbed.kernel.blocks[0].proposal.root, axis=1) / STEP_IN_SDS
    position, curvatures = surface.position(point), []
    likelihood = ApproximateTarget(target, position, TOLERANCE, prior_weight=0.0)
    slopes = likelihood.gradient(position)
    for child in target.hierarchy.coordinates:
        moved = surface.position(point + sds * (np.arange(len(point)) == child))
        curvatures.append((slopes - likelihood.gradient(moved))[child] / (moved - position)[child])
    return np.nan_to_num(np.maximum(curvatures, 0), posinf=0)


def _has_true_slope(surface: Surface, point: np.ndarray, root: np.ndarray) -> bool:
    """Whether the density rises along its gradient as that says."""
    force = surface.at(point).gradient @ root
    steepness = np.linalg.norm(force)
    step = min(1.0, Trusting.tested_rise / 2 / steepness) * root @ force / steepness
    rise = np.subtract(*surface.at(point + np.array([step, -step]), Depth.LIKELIHOOD).log_density)
    expected = min(2 * steepness, Trusting.tested_rise)
    return bool(abs(rise - expected) < Trusting.slope_error * (expected + 1))


def _climb_if_sound(surface: Surface, position: np.ndarray, kernel: Kernel, runner: Runner) -> Climb | None:
    start, chances = surface.at_position(position), surface.target.size // Trusting.coordinates_per_chance
    is_sound = _has_true_slope(surface, start.point, kernel.blocks[0].proposal.root / STEP_IN_SDS)
    if not (is_sound or chances) or not np.isfinite(start.log_density):
        return None

    def is_futile(so_far: Climb) -> bool:
        nonlocal is_sound, chances
        root, chances = so_far.kernel.blocks[0].proposal.root / STEP_IN_SDS, chances - 1
        is_sound = is_sound or _has_true_slope(surface, so_far.last.points[-1], root)
        return not is_sound and chances <= 0

    climbed = climb(surface, start.point, kernel, runner.rng, is_futile)
    return climbed if is_sound else None


def _filter_offset(runner: Runner, kernel: Kernel, surface: Surface, climbed: Climb) -> float | None:
    """How far the filter lies above the approximation, or None if that varies too much across the mode."""
    chain, states = runner.chain, climbed.last
    chain.position[:] = surface.position(states.points[-1])
    chain.reseed(chain.choices, runner.rng)
    estimates = _by_filter(runner, kernel, surface, np.tile(states.points, (2, 1))).log_densities
    gaps = estimates.reshape(2, -1) - states.log_densities
    gaps = gaps[:, np.isfinite(gaps).all(axis=0)]
    if not gaps.size:
        return None
    excess = gaps.mean(axis=0).var() - np.mean((gaps[0] - gaps[1]) ** 2)  # Four times what noise explains.
    return (
        float(gaps.mean()) if excess < (Trusting.largest_bias + np.sqrt(chain.target.size) / 2) ** 2 else None
    )


@np.errstate(all="ignore")
def find_modes(runner: Runner, kernel: Kernel) -> tuple[Surface, list[Mode]]:
    """The largest first, or none if the approximation is given up. The chain may be left anywhere."""
    target, position = runner.chain.target, runner.chain.position
    kernel = kernel.with_proposals([BlockProposal(STEP_IN_SDS * Trusting.first_sd * np.eye(target.size))])
    surface = Surface(target, position, np.zeros(len(target.hierarchy.coordinates)))
    if not (climbed := _climb_if_sound(surface, position, kernel, runner)):
        return surface, []
    if len(target.hierarchy.coordinates):
        position = surface.position(climbed.last.points[-1])
        surface = Surface(target, position, _precisions(surface, climbed))
        climbed = climb(surface, surface.at_position(position).point, kernel, runner.rng)
    if (offset := _filter_offset(runner, kernel, surface, climbed)) is None:
        return surface, []
    explorer = _SurfaceExplorer(
        runner, 0, surface=surface, offset=offset if abs(offset) > Trusting.faithful else None
    )
    limits = Limits(runner.chain.n_rows, Wandering.most_windows, Searching.most_modes)
    explorer.explore(climbed, climbed.kernel, limits)
    top = max(mode.height + Trusting.faithful * (1 + mode.noise) for mode in explorer.modes)
    # The filter may have found a height to which no climb on the approximation leads.
    return surface, explorer.modes if explorer.highest < top + target.size / 2 else []

"""Warm-up: find the posterior, choose the filter, fit the proposals, and freeze them.

1. Search for the posterior's modes, with a better filter wherever noise may hide a slope.
2. Choose the filter and the particle count roughly, and weigh the modes if there are several.
3. In rounds of growing length, run the chain and refit the proposals. If that goes astray, search again.
4. Choose the filter again across the posterior, and once more whenever the chain moves on or struggles.
5. Choose the number of sweeps in a draw.

`leapfrog/warmup.py` can take the place of steps 1 to 4. It goes first if there are many coordinates. If the
first of the two proves dear, the other is run too, and the one that measured cheaper is kept.
With costly filters `screening/warmup.py` does, unless the moment filter proves a poor guide.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.mcmc.adaptation.filter_choice import FilterChooser
from pmc_smc.mcmc.adaptation.fitting import HOPELESS_NOISE, Fitter
from pmc_smc.mcmc.adaptation.mode_fitting import fit_modes
from pmc_smc.mcmc.adaptation.search import Search
from pmc_smc.mcmc.adaptation.stages import Runner, Stage
from pmc_smc.mcmc.adaptation.trial_fitting import MOST_REGRESSED, TrialFitter
from pmc_smc.mcmc.kernel.blocks import Kernel, starts_with_leapfrog, suits_leapfrog, suits_screening
from pmc_smc.mcmc.leapfrog.warmup import LeapfrogWarmup
from pmc_smc.mcmc.mixing import autocorrelation_time, effective_share, has_moved
from pmc_smc.mcmc.screening.warmup import ScreenedWarmup
from pmc_smc.mcmc.settings.fitting import Planning
from pmc_smc.mcmc.settings.leapfrog import Scheduling
from pmc_smc.mcmc.settings.screening import Screening
from pmc_smc.mcmc.starting import find_start


@dataclass(frozen=True)
class Tuned:
    """How a warm-up ended."""

    kernel: Kernel
    slowest: float  # The autocorrelation time, in sweeps.
    expense: float  # Rough nanoseconds for an effective draw.
    position: np.ndarray
    choices: list[Choice]
    filters: FilterChooser


@dataclass
class Warmup(Runner):
    fits_proposals: bool = True
    restarts: int = Planning.most_restarts  # That are left.

    def __post_init__(self) -> None:
        self.filters = FilterChooser(self.chain, self.rng)
        self._is_audited = False  # Once a final choice has been made, a rough one could only undo it.
        self._n_modes = 0  # That the latest search found.
        self._usual_sweeps = 0  # Of a warm-up that has taken the general one's place.

    def expected_sweeps(self, kernel: Kernel) -> int:
        if self._usual_sweeps:
            return self._usual_sweeps
        return Planning.sweeps_per_coordinate * (1 + max(len(block.coordinates) for block in kernel.blocks))

    def plan(self, kernel: Kernel) -> Stage[Kernel]:
        if not self.fits_proposals or not self.chain.target.size:
            return (yield from self._with_fixed_proposals(kernel))
        chain, start, choices = self.chain, self.chain.position.copy(), self.chain.choices
        if suits_screening(chain.target, start, len(chain.units)):
            self._usual_sweeps, screened = Screening.usual_sweeps, ScreenedWarmup(self, self.filters, kernel)
            if time := (yield from screened.plan()):
                return self._thinned(screened.kernel, time)
            self._usual_sweeps = 0  # The general search goes on from where that left the chain.
        n_units = len(chain.units)
        if starts_with_leapfrog(chain.target, start, n_units):
            best, leapfrog = yield from self._with_gradients(kernel)
            if best.expense > leapfrog.rival_expense():
                chain.position[:], self.filters = start, FilterChooser(chain, self.rng)
                find_start(chain, choices, self.rng)  # The approximation may have led it astray.
                best = self._cheaper(best, (yield from self._without_gradients(kernel)))
        else:
            best = yield from self._without_gradients(kernel)
            if self._may_gain_by_gradients(best) and suits_leapfrog(chain.target, start, n_units):
                self.filters = FilterChooser(chain, self.rng)
                best = self._cheaper(best, (yield from self._with_gradients(kernel))[0], Scheduling.must_save)
        chain.load(best.kernel)
        return self._thinned(best.kernel, best.slowest)

    def _tuned(self, kernel: Kernel, slowest: float) -> Tuned:
        chain = self.chain
        chain.load(kernel)
        expense = slowest * chain.sweep_cost()
        return Tuned(kernel, slowest, expense, chain.position.copy(), chain.choices, self.filters)

    def _cheaper(self, earlier: Tuned, latest: Tuned, margin: float = 1.0) -> Tuned:
        """The chain is left where the winner ended."""
        if margin * latest.expense < earlier.expense:
            return latest
        self.chain.position[:], self.filters = earlier.position, earlier.filters
        find_start(self.chain, earlier.choices, self.rng)
        return earlier

    def _may_gain_by_gradients(self, tuned: Tuned) -> bool:
        """Whether the chain is slow for the shape of one mode, and not for noise or for other steps."""
        is_slow = tuned.slowest > Scheduling.slow_time and tuned.expense > Scheduling.worth_compiling
        return is_slow and self._n_modes == 1 and self.filters.noise < 1 and not self.chain.target.context

    def _with_gradients(self, kernel: Kernel) -> Stage[tuple[Tuned, LeapfrogWarmup]]:
        self._usual_sweeps, leapfrog = Scheduling.usual_sweeps, LeapfrogWarmup(self, self.filters, kernel)
        yield from leapfrog.plan()
        self._usual_sweeps = 0
        return self._tuned(leapfrog.kernel, leapfrog.slowest), leapfrog

    def _without_gradients(self, kernel: Kernel) -> Stage[Tuned]:
        fitter = yield from self._find_posterior(kernel)
        while not (yield from self._fit(fitter)):
            fitter = yield from self._find_posterior(kernel)
        return self._tuned(fitter.kernel, fitter.slowest)

    def _find_posterior(self, kernel: Kernel) -> Stage[Fitter]:
        chain, search = self.chain, Search(self, kernel)
        search.on_first_rows()
        for _ in range(Planning.most_climbs):
            climbed, before = (yield from search.climb()), chain.choices
            if is_quiet := climbed.noise.max() < Planning.hides_a_slope:
                break
            search.kernel = self.filters.choose_roughly(search.kernel, climbed.last.points)
            if chain.choices == before:
                break
        found = search.explore(climbed)
        self._n_modes = max(len(explorer.modes) for explorer in found.explorers)
        if (is_quiet or found.climb is not climbed) and not self._is_audited:
            search.kernel = self.filters.choose_roughly(search.kernel, found.climb.last.points)
        if not is_quiet and found.climb.noise.max() > Planning.hopeless_gap:
            # A final choice refuses data that no filter reaches, before costly rounds of fitting are wasted.
            points = found.climb.last.points
            search.kernel = self.filters.choose(search.kernel, points, points[:0])
        kernel, climbed = fit_modes(self, search.kernel, found)
        is_plain = len(kernel.blocks) == 1 and not kernel.blocks[0].proposal.mixture
        if is_plain and not chain.target.context and chain.target.size <= MOST_REGRESSED:
            return TrialFitter(chain, kernel, climbed.states, climbed.trials, self.rng)
        return Fitter(chain, kernel, climbed.states)

    def _fit(self, fitter: Fitter) -> Stage[bool]:
        """False if the search must start again, as the fit went astray or the filter missed likelihood."""
        piloted = None
        while not fitter.finished:
            states, trials = yield from self.run(fitter.kernel, fitter.round_length())
            fitter.learn(states, trials, self.filters.noise)
            if fitter.is_lost and self.restarts:
                self.restarts -= 1
                return False
            if fitter.located and (
                piloted is None or has_moved(piloted, states.points) or fitter.struggles()
            ):
                piloted, before = states.points, self.chain.choices
                fitter.kernel = self.filters.choose(fitter.kernel, piloted, fitter.sticky_points)
                self._is_audited = True
                if self.filters.was_misled:
                    return False
                pairs = zip(self.chain.choices, before, strict=True)
                if any(new.n_particles > Planning.noisier * old.n_particles for new, old in pairs):
                    fitter.go_on()
        if fitter.struggles() and self.filters.noise <= HOPELESS_NOISE and self.restarts:
            self.restarts = 0  # If a second fit mixes as badly, the posterior's shape is the cause.
            return False
        return True

    def _with_fixed_proposals(self, kernel: Kernel) -> Stage[Kernel]:
        for final in (False, False, True):
            states, _ = yield from self.run(kernel, self.expected_sweeps(kernel) // 3)
            points = states.points[len(states.points) // 2 :]
            filters = self.filters
            kernel = (
                filters.choose(kernel, points, points[:0])
                if final
                else filters.choose_roughly(kernel, points)
            )
        return self._thinned(kernel, autocorrelation_time(states.points))

    def _thinned(self, kernel: Kernel, autocorrelation: float) -> Kernel:
        """The kernel to sample with, given the autocorrelation time that warm-up's had.

        Its sweeps in a draw give the most effective draws a second, but are enough for R-hat to be trusted.
        """
        of_means = of_squares = autocorrelation
        block, cost = kernel.blocks[0], self.chain.sweep_cost()
        if len(kernel.blocks) == 1 and block.proposal.mixture and not block.leapfrog:
            kernel = kernel.with_proposals([replace(block.proposal, is_overrelaxed=True)])
            # A move's correlation r scales the time plus one by 1 / (1 - r).
            correlations = block.proposal.independent_share * np.array(Planning.overrelaxed_correlations)
            of_means, of_squares = (autocorrelation + 1) / (1 - correlations) - 1
        most = Planning.most_sweeps if self.filters.noise <= HOPELESS_NOISE else Planning.most_sweeps_in_vain
        is_costly = cost > Planning.costly_sweep or block.leapfrog
        sweeps = np.arange(1, most + 1)
        means, squares = (effective_share(time, sweeps) for time in (of_means, of_squares))
        if block.leapfrog:  # Most coordinates overshoot, so two sweeps bring them back to where they were.
            means = np.minimum(means, effective_share(Scheduling.quickest_time, sweeps))
        is_enough = means >= (Planning.least_share_if_costly if is_costly else Planning.least_share)
        is_enough &= squares >= Planning.least_share_of_squares
        is_enough[-1] = True
        costs = (sweeps + self.sweeps_done / Planning.usual_draws) * cost + Planning.draw_overhead
        return replace(kernel, sweeps_per_draw=int(sweeps[np.argmax(is_enough * means / costs)]))

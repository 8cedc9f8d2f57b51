"""Warm-up for screened proposals. It takes some hundreds of filter runs, besides the filter's audit.

1. Find the modes of the moment filter's posterior, and fit a mixture to it.
2. Run the filters at draws from it, regress their gap from it, and refit, until the correction settles.
3. Choose the filter, run the chain, and correct once more.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from pmc_smc.mcmc.adaptation.filter_choice import FilterChooser
from pmc_smc.mcmc.adaptation.stages import Runner, Stage
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.loop.chain_records import Task
from pmc_smc.mcmc.mixing import independent_time
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.screening.pool import Pool, is_poor_fit
from pmc_smc.mcmc.screening.proposal import Screen
from pmc_smc.mcmc.screening.search import find_tops
from pmc_smc.mcmc.screening.surface import MomentSurface
from pmc_smc.mcmc.settings.screening import Correcting, Pooling, Screening
from pmc_smc.mcmc.starting import find_start

_NORMAL_QUANTILES = ndtri(np.arange(0.5, 500) / 500)


@dataclass
class ScreenedWarmup:
    runner: Runner
    filters: FilterChooser
    kernel: Kernel  # Of one block.
    _staying: float = 0.0  # The correlation between a proposal and its start.

    def __post_init__(self) -> None:
        self._chain, self._rng, self._size = self.runner.chain, self.runner.rng, self.runner.chain.target.size
        self._surface = MomentSurface(self._chain.target)

    def plan(self) -> Stage[float | None]:
        """Gives the autocorrelation time in sweeps, or None if the moment filter proves a poor guide."""
        if not (tops := find_tops(self.runner, self.kernel, self._surface)):
            return None
        self._pool = pool = Pool(self._surface, tops, self._rng)
        rough = Pooling.rough_ess_per_coordinate * self._size
        runs = Correcting.runs + Correcting.runs_per_coordinate * self._size
        pool.refine(rough)
        for _ in range(Correcting.most_rounds):
            self._choose_roughly()
            before, root = pool.mixture.overall()
            trials = self._chain.visit(self.kernel, pool.points(runs), Task.SURVEY, self._rng)
            self.runner.sweeps_done += runs
            if self._correct(trials, rough) == np.inf:
                return None
            if np.linalg.norm(np.linalg.solve(root, pool.mixture.overall()[0] - before)) < Correcting.settled:
                break
        is_chosen = False
        for _ in range(Correcting.most_last_rounds):
            self._enter()
            if not is_chosen:
                points, is_chosen = pool.points(runs), True
                self.kernel = self.filters.choose(self.kernel, points, points[:0])
                if self.filters.was_misled:
                    pool.forget_runs()
                self._enter()
            _, trials = yield from self.runner.run(self.kernel, runs)
            variance = self._correct(trials, Pooling.final_ess_per_coordinate * self._size)
            if (misfit := variance - self.filters.noise) < Correcting.good_fit:
                break
        if is_poor_fit(misfit, self._size):
            return None
        self._use()
        flat = np.zeros(len(_NORMAL_QUANTILES))
        return (independent_time(np.sqrt(variance) * _NORMAL_QUANTILES, flat, flat) + 1) / (
            1 - self._staying
        ) - 1

    def _use(self) -> None:
        """Screen by the pool's fit, with the steps that give the most movement for a move's cost."""
        pool, steps = self._pool, np.arange(*Screening.steps)
        time = pool.step_time(Screening.longest_stay) / (1 - Screening.walk_share)
        staying = ((time - 1) / (time + 1)) ** (steps / Screening.optimism)
        best = np.argmax((1 - staying) / (steps * self._surface.cost() + self._chain.run_costs.sum()))
        self._staying = 1 - (1 - staying[best]) * (1 - Screening.blind_share)
        self.kernel = self.kernel.with_block(screen=Screen(pool.mixture, pool.correction, int(steps[best])))
        self._chain.load(self.kernel)

    def _enter(self) -> None:
        """Move the chain to a draw from the pool."""
        self._chain.position[:] = self._pool.points(1)[0]
        find_start(self._chain, self._chain.choices, self._rng)
        self._use()

    def _choose_roughly(self) -> None:
        """Counts grow by steps, until the runs are quiet enough to regress."""
        self._enter()
        for _ in range(Correcting.most_growths):
            if 0 < self.filters.noise < Correcting.noisy:
                return
            self.kernel = self.filters.choose_roughly(self.kernel, self._pool.points(Correcting.runs))

    def _correct(self, trials: Samples, ess: float) -> float:
        variance = self._pool.correct(trials.points, trials.log_densities)
        self._pool.refine(ess)
        return variance

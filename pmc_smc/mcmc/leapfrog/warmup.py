"""Warm-up for leapfrog proposals.

1. Search the approximation for the posterior's modes.
2. In each mode, run the chain in rounds of growing length, and refit the proposal. Choose the filter.
3. With several modes, run once more with jumps between them.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS
from pmc_smc.mcmc.adaptation.filter_choice import FilterChooser
from pmc_smc.mcmc.adaptation.mode import Mode
from pmc_smc.mcmc.adaptation.stages import Runner, Stage
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.leapfrog.fitting import QUARTER_TURN, refit_correction, refit_metric, refit_step
from pmc_smc.mcmc.leapfrog.proposal import LONGEST_ROUND, Basin, Leapfrog
from pmc_smc.mcmc.leapfrog.search import find_modes
from pmc_smc.mcmc.leapfrog.surface import Surface
from pmc_smc.mcmc.mixing import has_moved, slowest_time
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.settings.fitting import Planning
from pmc_smc.mcmc.starting import find_start

USUAL_SWEEPS = 400  # Of all the rounds in one mode.
_ROUNDS, _FEWEST_ROUNDS = (40, 80, 160, 400, 800, LONGEST_ROUND), 3  # The metric is nearly right at once.
_HOPELESS = 4.0  # Times the rival's expense. More rounds would not make that up.
_TIMES_IN_LAST_ROUND = 30  # Autocorrelation times.
_FIRST_STEP = 1.1  # Over the fourth root of the dimension. On a Gaussian, nine moves in ten then pass.
_NEGLIGIBLE = 15.0  # Nats below the largest mass, which leaves room for the approximation's error.
_SHARE_POWER = 0.5  # Small modes are aimed at more often than their rough mass asks.
# Times the squared dimension: sweeps for an effective draw, with their warm-up, as measured on regressions.
_SWEEPS_WITHOUT_GRADIENTS = 0.1
_MOVE_COST = 2e4  # Nanoseconds for such a sweep, besides its filter.
_JUMPS_PER_MODE = 100  # Sweeps in the last round.


@dataclass
class LeapfrogWarmup:
    runner: Runner
    filters: FilterChooser
    kernel: Kernel  # Of one block.
    slowest: float = np.inf  # The autocorrelation time, in sweeps.
    _accepted_moves: float = 1.0  # In that time.

    def plan(self) -> Stage[float]:
        """Gives rough nanoseconds for an effective draw: infinity if the approximation is given up."""
        surface, modes = find_modes(self.runner, self.kernel)
        if not modes:
            return np.inf
        masses = np.array([mode.height + np.linalg.slogdet(mode.steps)[1] for mode in modes])
        self._precisions, basins, masses = surface.precisions, [], masses - masses.max()
        # The largest comes last, so that the chain is left there, with the filter that suits it.
        for index in np.argsort(masses)[np.sort(masses) > -_NEGLIGIBLE]:
            basin = yield from self._fit(self._enter(surface, modes[index]), is_largest=masses[index] == 0)
            basins.insert(0, replace(basin, share=float(np.exp(_SHARE_POWER * masses[index]))))
        self._use(*basins)
        if len(basins) > 1:
            sweeps = min(USUAL_SWEEPS + _JUMPS_PER_MODE * len(basins), LONGEST_ROUND)
            self._judge((yield from self.runner.run(self.kernel, sweeps))[0])
        return self.slowest * self.runner.chain.sweep_cost()

    def rival_expense(self) -> float:
        """What `plan` would give without gradients. A shape that slows accepted moves slows a walk too."""
        chain = self.runner.chain
        sweeps = _SWEEPS_WITHOUT_GRADIENTS * chain.target.size**2 * max(1.0, self._accepted_moves)
        return sweeps * (chain.run_costs.sum() + _MOVE_COST)

    def _use(self, *basins: Basin) -> None:
        self.kernel = self.kernel.with_block(leapfrog=Leapfrog(basins, self._precisions))

    def _judge(self, states: Samples) -> None:
        self.slowest = slowest_time(states.points)
        self._accepted_moves = self.slowest * float(np.mean(np.diff(states.log_densities) != 0))

    def _enter(self, surface: Surface, mode: Mode) -> Basin:
        """Move the chain to a mode, with a filter that suits it roughly."""
        chain, size = self.runner.chain, len(mode.peak)
        root, step = mode.steps / STEP_IN_SDS, _FIRST_STEP / size**0.25
        points = np.array([surface.leave(point)[0][:size] for point in mode.climb.last.points])
        chain.position[:size] = points[-1]
        find_start(chain, chain.choices, self.runner.rng)
        self._use(basin := Basin(mode.peak, root, step, QUARTER_TURN, np.zeros(size)))
        chain.load(self.kernel)
        self.kernel = self.filters.choose_roughly(self.kernel, points)
        return basin

    def _fit(self, basin: Basin, is_largest: bool) -> Stage[Basin]:
        chain, piloted = self.runner.chain, None
        for done, sweeps in enumerate(_ROUNDS):
            states, trials = yield from self.runner.run(self.kernel, sweeps)
            assert chain.leapfrog is not None
            tried, move_cost = chain.leapfrog.tried, chain.sweep_cost() + Planning.draw_overhead
            basin = refit_step(basin, tried, chain.leapfrog.cost / move_cost)
            self._use(basin := refit_metric(refit_correction(basin, tried, trials.logliks), tried))
            self._judge(states)
            if done and self.slowest * chain.sweep_cost() > _HOPELESS * self.rival_expense():
                break
            if done and is_largest and (piloted is None or has_moved(piloted, states.points)):
                piloted = states.points
                self.kernel = self.filters.choose(self.kernel, piloted, piloted[:0])
            if done + 1 >= _FEWEST_ROUNDS and sweeps >= _TIMES_IN_LAST_ROUND * self.slowest:
                break
        return basin

"""Warm-up for leapfrog proposals.

1. Search the approximation for the posterior's modes.
2. In each mode, run the chain in rounds of growing length, and refit the proposal. Choose the filter.
   Once the first rounds are over, scout for mass that the approximation misses.
3. With several modes, run once more with jumps between them.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.filters.shapes import has_sure_approximation
from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS
from pmc_smc.mcmc.adaptation.filter_choice import FilterChooser
from pmc_smc.mcmc.adaptation.mode import Mode
from pmc_smc.mcmc.adaptation.stages import Runner, Stage
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.leapfrog.fitting import refit_correction, refit_metric, refit_step
from pmc_smc.mcmc.leapfrog.proposal import Basin, Leapfrog
from pmc_smc.mcmc.leapfrog.search import find_modes
from pmc_smc.mcmc.leapfrog.skew import UNSKEWED, Skew
from pmc_smc.mcmc.leapfrog.surface import State, Surface
from pmc_smc.mcmc.leapfrog.walking import few_coordinates, misses_mass, refit_walk
from pmc_smc.mcmc.loop.approximating import Depth
from pmc_smc.mcmc.mixing import has_moved, slowest_time
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.settings.fitting import Planning
from pmc_smc.mcmc.settings.leapfrog import Leaping, Refitting, Scheduling, Walking
from pmc_smc.mcmc.starting import find_start


@dataclass
class LeapfrogWarmup:
    runner: Runner
    filters: FilterChooser
    kernel: Kernel  # Of one block.
    slowest: float = np.inf  # The autocorrelation time, in sweeps.
    _accepted_moves: float = 1.0  # In that time.
    _skew: Skew = UNSKEWED  # No one skew suits several modes, or a target that other steps change.

    def plan(self) -> Stage[None]:
        """`slowest` stays infinite if the approximation is given up."""
        surface, modes = find_modes(self.runner, self.kernel)
        if not modes:
            return
        masses = np.array([mode.height + np.linalg.slogdet(mode.steps)[1] for mode in modes])
        self._precisions, basins, masses = surface.precisions, list[Basin](), masses - masses.max()
        # The largest comes last, so that the chain is left there, with the filter that suits it.
        kept = np.argsort(masses)[np.sort(masses) > -Scheduling.negligible]
        has_one_shape = len(kept) == 1 and not surface.target.context
        for index in kept:
            basin = self._enter(surface, modes[index])
            basin = yield from self._fit(basin, is_largest=index == kept[-1], has_one_shape=has_one_shape)
            basins.insert(0, replace(basin, share=float(np.exp(Scheduling.share_power * masses[index]))))
        self._use(*basins)
        if len(basins) > 1:
            sweeps = min(
                Scheduling.usual_sweeps + Scheduling.jumps_per_mode * len(basins), Leaping.longest_round
            )
            self._judge((yield from self.runner.run(self.kernel, sweeps))[0])

    def rival_expense(self) -> float:
        """Rough nanoseconds for an effective draw without gradients.

        A shape that slows accepted moves slows a walk too.
        """
        chain = self.runner.chain
        sweeps = Scheduling.sweeps_without_gradients * chain.target.size**2 * max(1.0, self._accepted_moves)
        return sweeps * (chain.run_costs.sum() + Scheduling.move_cost)

    def _use(self, *basins: Basin) -> None:
        self.kernel = self.kernel.with_block(leapfrog=Leapfrog(basins, self._precisions, self._skew))

    def _judge(self, states: Samples) -> None:
        self.slowest = slowest_time(states.points)
        self._accepted_moves = self.slowest * float(np.mean(np.diff(states.log_densities) != 0))

    def _enter(self, surface: Surface, mode: Mode) -> Basin:
        """Move the chain to a mode, with a filter that suits it roughly."""
        chain, size = self.runner.chain, len(mode.peak)
        root, step = mode.steps / STEP_IN_SDS, Scheduling.first_step / size**0.25
        points = surface.at(mode.climb.last.points, Depth.NOTHING).position
        chain.position[:size] = points[-1]
        find_start(chain, chain.choices, self.runner.rng)
        length, none = Refitting.usual_length, np.empty(0, np.int64)
        basin = Basin(mode.peak, root, step, length, np.zeros(size), root, Walking.usual_share, none)
        self._use(basin := refit_walk(basin, few_coordinates(chain.target)))
        chain.load(self.kernel)
        self.kernel = self.filters.choose_roughly(self.kernel, points)
        return basin

    def _fit(self, basin: Basin, is_largest: bool, has_one_shape: bool) -> Stage[Basin]:
        chain, piloted, earlier = self.runner.chain, None, np.empty((2, 0, len(basin.centre)))
        for done, sweeps in enumerate(Scheduling.rounds, start=1):
            states, trials = yield from self.runner.run(self.kernel, sweeps)
            self._judge(states)
            is_hopeless = (
                done > 1 and self.slowest * chain.sweep_cost() > Scheduling.hopeless * self.rival_expense()
            )
            is_last = (
                done >= Scheduling.fewest_rounds and sweeps >= Scheduling.times_in_last_round * self.slowest
            )
            assert chain.leapfrog is not None
            tried, move_cost = chain.leapfrog.tried, chain.sweep_cost() + Planning.draw_overhead
            basin = refit_step(basin, tried, chain.leapfrog.cost / move_cost)
            starts = State(np.array([move.start.row for move in tried]))
            if len(basin.held):  # The gradient says nothing true of those coordinates.
                basin = refit_walk(basin, basin.held, starts.point)
            else:
                # The points and gradients of the last two rounds, before their skew is taken out.
                latest = np.nan_to_num(self._skew.leave(starts.point, starts.gradient), posinf=0, neginf=0)
                seen, earlier = np.concatenate([earlier, latest], axis=1), latest
                basin = refit_correction(basin, tried, trials.logliks)
                basin = self._reshaped(basin, seen, refits_skew=has_one_shape and not is_last)
            self._use(basin)
            if is_hopeless:
                break
            if done > 1 and is_largest and (piloted is None or has_moved(piloted, states.points)):
                piloted = states.points
                self.kernel = self.filters.choose(self.kernel, piloted, piloted[:0])
            if done == Scheduling.fewest_rounds - 1:
                self._use(replace(basin, walk_share=1.0))
                if not self._is_sure() or (yield from misses_mass(self.runner, self.kernel, basin)):
                    basin = replace(
                        basin, walk_share=Walking.share_if_misled, held=few_coordinates(chain.target)
                    )
                self._use(basin)
            if is_last:
                break
        return basin

    def _is_sure(self) -> bool:
        """Where the states may have several peaks, a search for missed mass fails too often to rely on."""
        chain, rng = self.runner.chain, self.runner.rng
        return all(
            has_sure_approximation(own.estimator, own.inputs(chain.output), rng) for own in chain.likelihoods
        )

    @np.errstate(all="ignore")
    def _reshaped(self, basin: Basin, seen: np.ndarray, refits_skew: bool) -> Basin:
        target = self.runner.chain.target
        if refits_skew:
            is_log = target.reparam.rates > 0
            is_log[target.hierarchy.coordinates] = False
            self._skew = Skew.fit(seen[0], seen[1], is_log)
        return refit_walk(refit_metric(basin, *self._skew.enter(*seen)), few_coordinates(target))

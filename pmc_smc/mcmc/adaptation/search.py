"""Search the whole prior for the posterior's modes, on more and more of the rows.

On the first rows a filter is cheap and quiet and the modes are broad, so many starts can be tried. Each
stage climbs, explores every block for other modes (`exploring.py`), and hands them to the next as starts.
The last stage has all the rows, and explores afresh, because the later rows may reveal a mode.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import MOST_WINDOWS, Climb, climb
from pmc_smc.mcmc.adaptation.exploring import Explorer, Limits
from pmc_smc.mcmc.adaptation.scanning import Line, strongest_responses
from pmc_smc.mcmc.adaptation.stages import Runner, Stage, run_through
from pmc_smc.mcmc.adaptation.starts import along
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.settings.search import Searching
from pmc_smc.mcmc.starting import find_start


@dataclass(frozen=True)
class Found:
    climb: Climb  # To the largest mode.
    explorers: list[Explorer]


class Search:
    """Call `on_first_rows`, then `climb` as often as the filter changes, and then `explore`."""

    def __init__(self, runner: Runner, kernel: Kernel) -> None:
        self.runner, self.kernel = runner, kernel
        # These stages end within one draw, because other step methods must see all the rows.
        self._unbroken = Runner(runner.chain, runner.rng)
        self._n_rows = runner.chain.n_rows
        moved = [index for index, block in enumerate(kernel.blocks) if len(block.coordinates)]
        self._explorers = [Explorer(self._unbroken, index) for index in reversed(moved)]  # Shared ones first.

    def on_first_rows(self) -> None:
        chain, stages, n_rows = self.runner.chain, list[int](), self._n_rows
        while (n_rows := n_rows // Searching.row_growth) >= Searching.fewest_rows:
            stages.insert(0, n_rows)
        first = chain.position.copy(), self.kernel
        for n_rows in stages:
            with ExitStack() as stack:
                for likelihood in chain.likelihoods:
                    stack.enter_context(likelihood.estimator.first_rows(n_rows))
                if self._resume(*first):
                    climbed = run_through(climb(self._unbroken, self.kernel, Searching.most_early_windows))
                    self.kernel = climbed.kernel
                    self._explore(
                        climbed, Limits(n_rows, Searching.most_early_windows, Searching.most_early_modes)
                    )
            roots = (block.proposal.root / np.sqrt(Searching.row_growth) for block in self.kernel.blocks)
            self.kernel = self.kernel.with_proposals(list(map(BlockProposal, roots)))
        if stages and not self._resume(*first):
            find_start(chain, chain.choices, self.runner.rng)

    def _resume(self, position: np.ndarray, kernel: Kernel) -> bool:
        """Take up new rows, from `position` if fewer rows misled the chain. False if both have no mass."""
        chain = self.runner.chain
        chain.reseed(chain.choices, self.runner.rng)
        reached, height = chain.position.copy(), chain.log_density
        if not np.array_equal(reached, position):
            chain.position[:] = position
            chain.settle()
            if height > chain.log_density:
                chain.position[:] = reached
                chain.settle()
            else:
                self.kernel = kernel
        return bool(np.isfinite(chain.log_density))

    def climb(self) -> Stage[Climb]:
        climbed = yield from climb(self.runner, self.kernel)
        self.kernel = climbed.kernel
        return climbed

    def explore(self, climbed: Climb) -> Found:
        """Find each block's modes, and leave the chain in the largest."""
        return self._explore(climbed, Limits(self._n_rows, MOST_WINDOWS, Searching.most_modes))

    def _explore(self, climbed: Climb, limits: Limits) -> Found:
        if len(self.kernel.blocks) == 1:
            (explorer,) = self._explorers
            explorer.explore(climbed, self.kernel, limits)
            self.kernel = self.kernel.with_proposals([BlockProposal(explorer.modes[0].steps)])
            return Found(explorer.modes[0].climb, self._explorers)
        for remaining in reversed(range(Searching.most_passes)):
            for explorer in self._explorers:
                explorer.explore(climbed, self.kernel, limits)
                self.kernel = self.kernel.with_root(explorer.index, explorer.modes[0].steps)
            is_same = all(any(mode.climb is climbed for mode in each.modes) for each in self._explorers)
            shared, limits = self._explorers[0], replace(limits, finer=1)
            # Whether a shared period stands out depends on where the series' amplitudes happen to be.
            is_undecided = shared.rugged and len(shared.modes) > 1
            if not remaining or (not self._leap(shared, limits) and is_same and not is_undecided):
                break
            climbed = run_through(climb(self._unbroken, self.kernel, limits.windows))
            self.kernel = climbed.kernel
        return Found(climbed, self._explorers)

    def _leap(self, shared: Explorer, limits: Limits) -> bool:
        """Try the extremes of a block's rugged scans, with the other blocks climbing to suit each.

        A period that a panel shares fits no better than any other until the series' amplitudes suit it.
        """
        chain, blocks = self.runner.chain, list(self.kernel.blocks)
        del blocks[shared.index]
        first = best = chain.position.copy(), chain.log_density + Searching.leap + np.sqrt(chain.target.size)
        for point in [point for line in shared.rugged for point in self._promising(shared, line)]:
            if shared.jump(point):
                run_through(climb(self._unbroken, replace(self.kernel, blocks=tuple(blocks)), limits.windows))
                best = (chain.position.copy(), chain.log_density) if chain.log_density > best[1] else best
        if not np.array_equal(chain.position, best[0]):
            chain.position[:] = best[0]
            find_start(chain, chain.choices, self.runner.rng)
        if best is not first:
            steps = min((mode.steps for mode in shared.modes), key=lambda root: abs(np.linalg.det(root)))
            self.kernel = self.kernel.with_root(shared.index, Searching.narrower * steps)
        return best is not first

    def _promising(self, shared: Explorer, line: Line) -> np.ndarray:
        """The line's extremes, and where the series respond most, whose sum may cancel."""
        chain, block = self.runner.chain, self.kernel.blocks[shared.index]
        if len(block.units) < 2:
            return line.extremes
        points, logliks = along(line.extremes[0], line.axis, line.values), []
        position = chain.position.copy()
        for point in points:
            position[block.coordinates] = point
            output = chain.target.function(position)
            terms = zip(chain.likelihoods, chain.seed_tables, strict=True)
            logliks.append(
                np.concatenate([own.estimator.loglik(own.inputs(output), seeds) for own, seeds in terms])
            )
        chain.reclaim_filters()
        return np.vstack([line.extremes, points[strongest_responses(np.array(logliks))]])

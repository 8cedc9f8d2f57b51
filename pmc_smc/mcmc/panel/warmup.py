"""The warm-up of a large panel. Each stage makes a number of passes that does not grow with the series.

1. Fit the groups' own parameters, and climb in the shared ones with those held.
2. Choose the filters roughly, and climb with the own parameters carried along.
3. Search for other modes: of the shared parameters, and of each group's own.
4. Choose the filters, run the chain in rounds, and adapt the shared parameters' proposal.

A jump between modes of the shared parameters would not keep the series' noises alike. So a posterior that
has several gets the general warm-up and its kernels, whose cost grows faster. So does one that does not split
into groups, or whose groups have modes that only a scan finds.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS, climb
from pmc_smc.mcmc.adaptation.exploring import Explorer
from pmc_smc.mcmc.adaptation.search import Search
from pmc_smc.mcmc.adaptation.stages import Stage, run_through
from pmc_smc.mcmc.adaptation.warmup import Warmup
from pmc_smc.mcmc.kernel.blocks import ALL_SEEDS, Block, Kernel, find_kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.mixing import autocorrelation_time
from pmc_smc.mcmc.panel.chain import PanelChain, PanelKernel
from pmc_smc.mcmc.panel.conditionals import Gaussians
from pmc_smc.mcmc.panel.filter_choice import PanelFilterChooser
from pmc_smc.mcmc.panel.own_fitting import OwnFitter
from pmc_smc.mcmc.panel.partition import find_partition
from pmc_smc.mcmc.panel.proposals import FittedSteps
from pmc_smc.mcmc.panel.shared_fitting import climb_shared
from pmc_smc.mcmc.settings.panel import PanelPlan


class PanelWarmup(Warmup):
    chain: PanelChain

    def plan(self, kernel: Kernel) -> Stage[Kernel]:
        chain = self.chain
        if self.fits_proposals:
            partition = find_partition(chain.target, chain.position)
            if len(partition.shared) <= PanelPlan.most_shared:
                first = self._only(partition.shared, range(len(chain.units)))
                held = replace(first.blocks[0], seeds_refreshed=0)
                chain.load(PanelKernel((held,), first.shared, first.shear, partition=partition))
                self._chooser, self._own = PanelFilterChooser(chain, self.rng), OwnFitter(chain, self.rng)
                root = yield from _quietly(self._find_mode(first))
                if root is not None and (tuned := (yield from _quietly(self._fit_proposals(root)))):
                    return tuned
            chain.load(kernel := find_kernel(chain.target, chain.position, len(chain.units)))
        return (yield from super().plan(kernel))

    def expected_sweeps(self, kernel: Kernel) -> int:
        return sum(PanelPlan.rounds[:3])

    def _only(self, coordinates: np.ndarray, units: range, root: np.ndarray | None = None) -> Kernel:
        """A kernel for the search, which moves these coordinates and holds the others."""
        steps = np.eye(len(coordinates)) if root is None else STEP_IN_SDS * root
        block = Block(coordinates, units, ALL_SEEDS, BlockProposal(steps))
        return Kernel((block,), np.empty(0, np.int64), np.empty((self.chain.target.size, 0)))

    def _find_mode(self, first: Kernel) -> Stage[np.ndarray | None]:
        """A square root of theta's covariance at the mode, where the chain is left. None for several."""
        chain, (block,), root = self.chain, first.blocks, np.empty((0, 0))
        self._own.fit()
        if len(block.coordinates):
            search = Search(self, first)
            search.on_first_rows()
            root = (yield from search.climb()).kernel.blocks[0].proposal.root / STEP_IN_SDS
        for _ in range(PanelPlan.most_searches):
            self._chooser.choose([chain.output.copy()] * PanelPlan.rough_points, final=False)
            chain.load(chain.panel)
            self._own.fit()
            if not len(root := climb_shared(chain, root, self.rng)):
                break
            if (searched := self._search_shared(root)) is None:
                return None
            if searched is root:
                break
            root = searched
        chain.load(chain.panel)
        self._own.fit(explores=True)
        scanned = self.rng.permutation(len(chain.partition.own))[: PanelPlan.groups_scanned]
        if any(map(self._has_unknown_mode, scanned)):
            return None
        chain.load(chain.panel)
        return climb_shared(chain, root, self.rng)

    def _search_shared(self, root: np.ndarray) -> np.ndarray | None:
        """A root of theta's covariance at the mode: `root` itself if that is the known one. None for several.

        Hyperparameters are searched apart, since fresh seeds would only add cost and noise.
        """
        chain, shared, steps, is_same = self.chain, self.chain.partition.shared, 0 * root, True
        inputs = slice(1, chain.target.terms.start)
        outputs = (chain.target.function(chain.placed(chain.theta + axis)) for axis in np.eye(len(root)))
        feeds = np.array([not np.array_equal(output[inputs], chain.output[inputs]) for output in outputs])
        for part, units in ((feeds, range(len(chain.units))), (~feeds, range(0))):
            if part.any():
                before, spread = chain.theta[part], np.linalg.qr(root[part].T, mode="r").T
                found = self._search(self._only(shared[part], units, spread))
                if len(found.modes) > 1 or (found.rugged and chain.partition.own.size):
                    return None
                is_same &= bool(found.modes[0].distances(before) < PanelPlan.same_mode)
                steps[np.ix_(part, part)] = found.modes[0].root
        return root if is_same else steps

    def _search(self, kernel: Kernel) -> Explorer:
        climbed = run_through(climb(self, kernel, PanelPlan.windows_at_the_top))
        return Search(self, kernel).explore(climbed).explorers[0]

    def _has_unknown_mode(self, group: int) -> bool:
        """Whether the general search finds a mode of this group that the joint climbs have missed."""
        kernel, partition = self.chain.panel, self.chain.partition
        assert kernel.conditionals and kernel.leaps
        unit, largest = int(np.argmax(partition.units == group)), kernel.conditionals.reference[group]
        known = np.vstack([largest.means, kernel.leaps.means[group, :-1]])
        modes = self._search(self._only(partition.own[group], range(unit, unit + 1), largest.roots)).modes
        return any(
            mode.log_mass > modes[0].log_mass - PanelPlan.minor
            and mode.distances(known).min() > PanelPlan.same_mode / 2
            for mode in modes
        )

    def _observe(self, sweeps: int) -> Stage[tuple[np.ndarray, list[np.ndarray]]]:
        """Run the chain, and give its position after each sweep, and the target's output after a few."""
        chain, outputs, done = self.chain, list[np.ndarray](), 0
        points = np.empty((sweeps, chain.target.size))
        while done < sweeps:
            for _ in range(min(sweeps - done, (yield sweeps - done))):
                chain.run(1, self.rng)
                points[done] = chain.position[: chain.target.size]
                if (done := done + 1) % (sweeps // PanelPlan.pilot_points) == 0:
                    outputs.append(chain.output.copy())
                self.sweeps_done += 1
        return points, outputs

    def _first_steps(self, root: np.ndarray) -> PanelKernel:
        chain, kernel, rates = self.chain, self.chain.panel, self.chain.target.reparam.rates
        if len(root):
            first = Gaussians.of(chain.theta[None], root[None])
            kernel = replace(
                kernel, shared_steps=FittedSteps.on_two_scales(first, rates[kernel.partition.shared])
            )
        if kernel.conditionals:
            steps = FittedSteps.on_two_scales(kernel.conditionals.reference, rates[kernel.partition.own[0]])
            kernel = replace(kernel, own_steps=steps)
        return kernel

    def _fit_proposals(self, root: np.ndarray) -> Stage[Kernel | None]:
        """None if the groups prove not to be independent."""
        chain, partition = self.chain, self.chain.partition
        self._chooser.choose_for_moves([chain.output.copy()] * PanelPlan.rough_points, root, final=False)
        chain.load(self._first_steps(root))
        watched = partition.own[: PanelPlan.groups_watched].ravel()
        for done, sweeps in enumerate(PanelPlan.rounds):
            points, outputs = yield from self._observe(sweeps)
            if chain.is_entangled:
                return None
            shared, own = _slow_time(points[:, partition.shared]), _slow_time(points[:, watched])
            kernel, (block,) = self._refitted(points, shared, own), chain.panel.blocks
            rates = chain.own_tally.rates[:, : len(partition.own)].sum(axis=0)
            watched = partition.own[np.argsort(rates)[: PanelPlan.groups_watched]].ravel()
            needed = max(
                PanelPlan.times_in_last_round * max(shared, own),
                PanelPlan.moves_per_coordinate * len(root) / block.repeats,
            )
            if done and (sweeps > needed or sweeps == PanelPlan.rounds[-1]):
                break
            repeats = min(round(np.sqrt(block.repeats * shared / own)), PanelPlan.most_repeats) if done else 1
            chain.load(replace(kernel, blocks=(replace(block, repeats=max(repeats, 1)),)))
            if len(root):  # What is fitted from here on must serve the whole posterior.
                natural = kernel.shared_steps[-1]
                centre, root = natural.reparam.leave(natural.fit.means[0], natural.fit.roots[0])
                if np.isfinite((centred := chain.carried(centre)).height):
                    chain.take(centred)
            if not done:
                self._chooser.choose_for_moves(outputs, root, final=True)
            self._own.fit(np.linalg.norm(root, axis=1), explores=done == 1)
        return _thinned(kernel, _slow_time(points[:, partition.shared], PanelPlan.shared_tails), own)

    def _refitted(self, points: np.ndarray, shared_time: float, own_time: float) -> PanelKernel:
        """From a round's positions and their autocorrelation times."""
        chain, kernel, partition = self.chain, self.chain.panel, self.chain.partition
        thetas, ess = points[:, partition.shared[None]], len(points) / shared_time
        pairs = zip(kernel.shared_steps, chain.shared_tally.rates, strict=True)
        shared = tuple(steps.refitted(thetas, ess, rates) for steps, rates in pairs)
        states = points[:: 1 + len(points) // PanelPlan.most_fitted, partition.own]
        ess = min(len(states), len(points) / own_time)
        pairs = zip(kernel.own_steps, chain.own_tally.rates[:, : len(partition.own)], strict=False)
        own = tuple(steps.refitted(states, ess, rates) for steps, rates in pairs)
        return replace(kernel, shared_steps=shared, own_steps=own)


def _thinned(kernel: PanelKernel, shared_time: float, own_time: float) -> PanelKernel:
    """Each kind of move is made as often in a draw as its own autocorrelation time asks."""
    (block,) = kernel.blocks
    of_shared = PanelPlan.thinning * shared_time * block.repeats
    sweeps = round(max(PanelPlan.thinning * own_time, of_shared / PanelPlan.most_repeats))
    sweeps = int(np.clip(sweeps, 1, PanelPlan.most_sweeps))
    repeats = int(np.clip(round(of_shared / sweeps), 1, PanelPlan.most_repeats))
    return replace(kernel, blocks=(replace(block, repeats=repeats),), sweeps_per_draw=sweeps)


def _quietly[Result](stage: Stage[Result]) -> Stage[Result]:
    """A stage with NumPy's warnings off, but not while it pauses. It works with heights of -inf."""
    allowed: Any = None
    try:
        while True:
            with np.errstate(all="ignore"):
                wanted = stage.send(allowed)
            allowed = yield wanted
    except StopIteration as finished:
        return finished.value


def _slow_time(points: np.ndarray, tails: float = 1.0) -> float:
    """An autocorrelation time that few columns exceed, in their values or their distances from the mean.

    The distances' times count `tails` times their length.
    """
    parts = (1.0, points), (tails, np.abs(points - points.mean(axis=0)))
    times = [share * autocorrelation_time(column[:, None]) for share, part in parts for column in part.T]
    return float(np.quantile(times, PanelPlan.most_columns)) if times else 1.0

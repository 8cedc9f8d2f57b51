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
from pmc_smc.mcmc.kernel.blocks import ALL_SEEDS, Block, Kernel, find_kernel, joint_kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation
from pmc_smc.mcmc.mixing import autocorrelation_time
from pmc_smc.mcmc.panel.chain import PanelChain, PanelKernel
from pmc_smc.mcmc.panel.conditionals import natural_scale
from pmc_smc.mcmc.panel.filter_choice import PanelFilterChooser
from pmc_smc.mcmc.panel.own_fitting import OwnFitter
from pmc_smc.mcmc.panel.partition import find_partition
from pmc_smc.mcmc.panel.proposals import SharedProposal
from pmc_smc.mcmc.panel.shared_fitting import climb_shared

_MOST_SHARED = 64  # A quadratic in so many coordinates takes 3,600 passes to fit.
_MOST_SEARCHES, _SAME_MODE = 3, 10.0  # The second is a distance from a peak, in radii of its bulk.
_WINDOWS_AT_THE_TOP = 2
_GROUPS_SCANNED, _MINOR = (
    8,
    3.0,
)  # A scanned group's mode may go unknown if it lies so many nats below another.
_PILOT_POINTS, _ROUGH_POINTS = 16, 6
_ROUNDS, _TIMES_IN_LAST_ROUND = (64, 160, 320, 640, 1280), 25  # Sweeps, and autocorrelation times.
_GROUPS_WATCHED, _MOST_COLUMNS = 16, 0.85  # The second is a quantile: the largest time is mostly chance.
_MOST_REPEATS, _MOST_SWEEPS = 4, 30
_THINNING = 0.7  # In autocorrelation times. With less, one of thousands of R-hats would be high by chance.


class PanelWarmup(Warmup):
    chain: PanelChain

    def plan(self, kernel: Kernel) -> Stage[Kernel]:
        chain = self.chain
        if self.fits_proposals:
            partition = find_partition(chain.target, chain.position)
            first = self._only(partition.shared, range(len(chain.units)))
            if len(partition.shared) <= _MOST_SHARED:
                held = replace(first.blocks[0], seeds_refreshed=0)
                chain.load(PanelKernel((held,), first.shared, first.shear, partition=partition))
                self._chooser, self._own = PanelFilterChooser(chain, self.rng), OwnFitter(chain, self.rng)
                root = yield from _quietly(self._find_mode(first))
                if root is not None and (tuned := (yield from _quietly(self._fit_proposals(root)))):
                    return tuned
            chain.load(kernel := find_kernel(chain.target, chain.position, len(chain.units)))
        return (yield from super().plan(kernel))

    def expected_sweeps(self, kernel: Kernel) -> int:
        return sum(_ROUNDS[:3])

    def _only(self, coordinates: np.ndarray, units: range, root: np.ndarray | None = None) -> Kernel:
        """A kernel for the search, which moves these coordinates and holds the others."""
        steps = np.eye(len(coordinates)) if root is None else STEP_IN_SDS * root
        block = Block(coordinates, units, ALL_SEEDS, BlockProposal(steps))
        return joint_kernel(self.chain.target.size, len(units)).alone(block)

    def _find_mode(self, first: Kernel) -> Stage[np.ndarray | None]:
        """A square root of theta's covariance at the mode, where the chain is left. None for several."""
        chain, (block,), root = self.chain, first.blocks, np.empty((0, 0))
        self._own.fit()
        if len(block.coordinates):
            search = Search(self, first)
            search.on_first_rows()
            root = (yield from search.climb()).kernel.blocks[0].proposal.root / STEP_IN_SDS
        for _ in range(_MOST_SEARCHES):
            self._chooser.choose([chain.output.copy()] * _ROUGH_POINTS, final=False)
            chain.load(chain.panel)
            self._own.fit()
            if not len(root := climb_shared(chain, root, self.rng)):
                break
            theta, found = chain.theta, self._search(self._only(block.coordinates, block.units, root))
            if len(found.modes) > 1 or (found.rugged and chain.partition.own.size):
                return None
            if found.modes[0].distances(theta) < _SAME_MODE:
                break
            root = found.modes[0].root
        chain.load(chain.panel)
        self._own.fit(explores=True)
        scanned = self.rng.permutation(len(chain.partition.own))[:_GROUPS_SCANNED]
        if any(map(self._has_unknown_mode, scanned)):
            return None
        chain.load(chain.panel)
        return climb_shared(chain, root, self.rng)

    def _search(self, kernel: Kernel) -> Explorer:
        climbed = run_through(climb(self, kernel, _WINDOWS_AT_THE_TOP))
        return Search(self, kernel).explore(climbed).explorers[0]

    def _has_unknown_mode(self, group: int) -> bool:
        """Whether the general search finds a mode of this group that the joint climbs have missed."""
        kernel, partition = self.chain.panel, self.chain.partition
        assert kernel.conditionals and kernel.leaps
        unit, largest = int(np.argmax(partition.units == group)), kernel.conditionals.reference[group]
        known = np.vstack([largest.means, kernel.leaps.means[group, :-1]])
        modes = self._search(self._only(partition.own[group], range(unit, unit + 1), largest.roots)).modes
        return any(
            mode.log_mass > modes[0].log_mass - _MINOR and mode.distances(known).min() > _SAME_MODE / 2
            for mode in modes
        )

    def _observe(self, sweeps: int, coordinates: np.ndarray) -> Stage[tuple[np.ndarray, list[np.ndarray]]]:
        """Run the chain, and give these coordinates after each sweep, and the target's output at a few."""
        chain, points, outputs = self.chain, list[np.ndarray](), list[np.ndarray]()
        while len(points) < sweeps:
            for _ in range(min(sweeps - len(points), (yield sweeps - len(points)))):
                chain.run(1, self.rng)
                points.append(chain.position[coordinates])
                if len(points) % (sweeps // _PILOT_POINTS) == 0:
                    outputs.append(chain.output.copy())
                self.sweeps_done += 1
        return np.array(points), outputs

    def _fit_proposals(self, root: np.ndarray) -> Stage[Kernel | None]:
        """None if the groups prove not to be independent."""
        chain, size, (block,) = self.chain, len(root), self.chain.panel.blocks
        # A spread near zero has a long tail in logs, and one with no clear upper bound on its natural scale.
        rates = chain.target.reparam.rates[block.coordinates]
        scales = (Reparameterisation(0 * rates), natural_scale(rates, chain.theta)) if size else ()
        proposals = tuple(SharedProposal.around(chain.theta, root, scale) for scale in scales)
        watched = np.append(block.coordinates, self.rng.permutation(chain.partition.own)[:_GROUPS_WATCHED])
        seen = np.empty((0, size))
        self._chooser.choose_for_moves([chain.output.copy()] * _ROUGH_POINTS, root, final=False)
        for done, sweeps in enumerate(_ROUNDS):
            chain.load(replace(chain.panel, blocks=(block,), proposals=proposals))
            points, outputs = yield from self._observe(sweeps, watched)
            if chain.is_entangled:
                return None
            shared, own = map(_typical_time, np.split(points, [size], axis=1))
            acceptance = chain.blocks[0]["independent_accepted"] / (sweeps * block.repeats)
            seen = np.vstack([seen[-sweeps // 2 :], points[:, :size]])
            proposals = tuple(each.refitted(seen, len(seen) / shared, acceptance) for each in proposals)
            if done and (sweeps > _TIMES_IN_LAST_ROUND * max(shared, own) or sweeps == _ROUNDS[-1]):
                break
            if proposals:  # What is fitted from here on must serve the whole posterior.
                centre, root = proposals[-1].moments
                if np.isfinite((centred := chain.carried(centre)).height):
                    chain.take(centred)
            if done:
                repeats = np.clip(np.sqrt(block.repeats * shared / own).round(), 1, _MOST_REPEATS)
                block = replace(block, repeats=int(repeats))
            else:
                self._chooser.choose_for_moves(outputs, root, final=True)
            self._own.fit(np.linalg.norm(root, axis=1), explores=bool(done))
        sweeps = min(int(np.ceil(_THINNING * max(shared, own))), _MOST_SWEEPS)
        return replace(chain.panel, proposals=proposals, sweeps_per_draw=sweeps)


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


def _typical_time(points: np.ndarray) -> float:
    """An autocorrelation time that few columns exceed, in their values or their distances from the mean."""
    columns = np.hstack([points, np.abs(points - points.mean(axis=0))]).T
    times = [autocorrelation_time(column[:, None]) for column in columns]
    return float(np.quantile(times, _MOST_COLUMNS)) if times else 1.0

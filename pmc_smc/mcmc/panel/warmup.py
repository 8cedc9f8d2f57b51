"""The warm-up of a large panel. Each stage makes a number of passes that does not grow with the series.

1. Fit the groups' own parameters, and climb in the shared ones with those held.
2. Choose the filters roughly, and climb with the own parameters carried along.
3. Search for other modes: of the shared parameters, and of some groups' own.
4. Choose the filters, run the chain in rounds, and refit the shared parameters' proposal.

A jump between modes would not keep the series' noises alike. So a posterior with several modes, like one
that does not split into groups, gets the general warm-up and its kernels, whose cost grows faster.
"""

from dataclasses import replace

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS, climb
from pmc_smc.mcmc.adaptation.exploring import Explorer
from pmc_smc.mcmc.adaptation.fitting import adapted, first_proposal
from pmc_smc.mcmc.adaptation.search import Search
from pmc_smc.mcmc.adaptation.stages import Stage, run_through
from pmc_smc.mcmc.adaptation.trial_fitting import MOST_REGRESSED
from pmc_smc.mcmc.adaptation.warmup import Warmup
from pmc_smc.mcmc.kernel.blocks import ALL_SEEDS, Block, Kernel, find_kernel, joint_kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal, Mixture, fit_mixture, n_coefficients
from pmc_smc.mcmc.mixing import autocorrelation_time
from pmc_smc.mcmc.panel.chain import PanelChain, PanelKernel
from pmc_smc.mcmc.panel.filter_choice import PanelFilterChooser
from pmc_smc.mcmc.panel.fitting import PanelFitter
from pmc_smc.mcmc.panel.partition import find_partition

_MOST_SEARCHES, _SAME_MODE = 3, 10.0  # The second is a distance from a peak, in radii of its bulk.
_GROUPS_SEARCHED, _WINDOWS_AT_THE_TOP = 8, 2
_PILOT_POINTS, _ROUGH_POINTS, _NOISE_POINTS = 16, 6, 3
_ROUNDS, _TIMES_IN_LAST_ROUND = (80, 160, 320, 640, 1280), 25  # Sweeps, and autocorrelation times.
_GROUPS_WATCHED = 16
_STATES_PER_COEFFICIENT = 3  # Effective states that are needed to improve on the fitted quadratic.
_MOST_REPEATS, _MOST_SWEEPS = 4, 30
_THINNING = 0.7  # In autocorrelation times. With less, one of thousands of R-hats would be high by chance.
_SHORTEST_STEP = 0.02


class PanelWarmup(Warmup):
    chain: PanelChain

    def plan(self, kernel: Kernel) -> Stage[Kernel]:
        chain = self.chain
        partition = find_partition(chain.target, chain.position)
        if self.fits_proposals and len(partition.shared) <= MOST_REGRESSED:
            first = self._only(partition.shared, range(len(chain.units)))
            chain.load(PanelKernel(first.blocks, first.shared, first.shear, partition=partition))
            self._chooser = PanelFilterChooser(chain, self.rng)
            self._fitter = PanelFitter(chain, self._chooser, self.rng)
            if (root := (yield from self._find_mode(first))) is not None:
                tuned = yield from self._fit_proposals(root)
                if not chain.is_entangled:
                    return tuned
        if self.fits_proposals:
            chain.load(kernel := find_kernel(chain.target, chain.position, len(chain.units)))
        return (yield from super().plan(kernel))

    def _only(self, coordinates: np.ndarray, units: range, root: np.ndarray | None = None) -> Kernel:
        """A kernel for the search, which moves these coordinates and holds the others."""
        steps = np.eye(len(coordinates)) if root is None else STEP_IN_SDS * root
        block = Block(coordinates, units, ALL_SEEDS, BlockProposal(steps))
        return joint_kernel(self.chain.target.size, len(units)).alone(block)

    @np.errstate(all="ignore")
    def _climb(self, root: np.ndarray) -> np.ndarray:
        self.chain.load(self.chain.panel)
        self._fitter.fit_own()
        return self._fitter.climb_shared(root) if len(root) else root

    def _find_mode(self, first: Kernel) -> Stage[np.ndarray | None]:
        """A square root of theta's covariance at the mode, where the chain is left. None for several."""
        chain, (block,) = self.chain, first.blocks
        root = self._climb(np.empty((0, 0)))
        if len(block.coordinates):
            search = Search(self, first)
            search.on_first_rows()
            root = (yield from search.climb()).kernel.blocks[0].proposal.root / STEP_IN_SDS
        for _ in range(_MOST_SEARCHES):
            self._chooser.choose([chain.output.copy()] * _ROUGH_POINTS, final=False)
            root = self._climb(root)
            if not len(root):
                break
            theta, found = self._fitter.theta, self._search(self._only(block.coordinates, block.units, root))
            if len(found.modes) > 1 or (found.rugged and chain.partition.own.size):
                return None
            if found.modes[0].distances(theta) < _SAME_MODE:
                break
            root = found.modes[0].root
        return None if self._groups_have_modes() else root

    def _search(self, kernel: Kernel) -> Explorer:
        search = Search(self, kernel)
        (explorer,) = search.explore(run_through(climb(self, kernel, _WINDOWS_AT_THE_TOP))).explorers
        return explorer

    def _groups_have_modes(self) -> bool:
        chain, partition = self.chain, self.chain.partition
        for group in self.rng.permutation(len(partition.own))[:_GROUPS_SEARCHED]:
            assert chain.panel.conditionals
            unit, root = (
                int(np.argmax(partition.units == group)),
                chain.panel.conditionals.reference.roots[group],
            )
            if len(self._search(self._only(partition.own[group], range(unit, unit + 1), root)).modes) > 1:
                return True
        return False

    def _observe(self, sweeps: int, coordinates: np.ndarray) -> Stage[tuple[np.ndarray, list[np.ndarray]]]:
        """Run the chain, and give these coordinates after each sweep, and the target's output at a few."""
        chain, points, outputs = self.chain, list[np.ndarray](), list[np.ndarray]()
        while len(points) < sweeps:
            for _ in range(min(sweeps - len(points), (yield sweeps - len(points)))):
                chain.run(1, self.rng)
                points.append(chain.position[coordinates])
                outputs += [chain.output.copy()] * (len(points) % (sweeps // _PILOT_POINTS) == 0)
                self.sweeps_done += 1
        return np.array(points), outputs

    def _fit_proposals(self, root: np.ndarray) -> Stage[Kernel]:
        chain, size = self.chain, len(root)
        root = self._climb(root)
        fit = Mixture.single(self._fitter.theta, root)
        block = replace(
            chain.panel.blocks[0], proposal=first_proposal(fit, 0.8) if size else None, seeds_refreshed=0
        )
        watched = np.append(block.coordinates, self.rng.permutation(chain.partition.own)[:_GROUPS_WATCHED])
        noise, seen = self._quieten(root), list[np.ndarray]()
        for done, sweeps in enumerate(_ROUNDS):
            chain.load(replace(chain.panel, blocks=(block,)))
            points, outputs = yield from self._observe(sweeps, watched)
            shared, own = map(autocorrelation_time, np.split(points, [size], axis=1))
            if size:
                seen = [*seen[-1:], points[:, :size]]
                fit = _refitted(fit, np.concatenate(seen), shared)
                block = replace(
                    block, proposal=adapted(block.proposal, chain.blocks[0], fit, noise, _SHORTEST_STEP)
                )
            if chain.is_entangled or (done and sweeps > _TIMES_IN_LAST_ROUND * max(shared, own)):
                break
            if not done:
                self._chooser.choose(outputs, final=True)
                noise = self._quieten(fit.walk_root if size else root)
            with np.errstate(all="ignore"):
                self._fitter.fit_own(np.linalg.norm(fit.walk_root if size else root, axis=1))
            block = replace(
                block, repeats=int(np.clip(round(block.repeats * shared / own), 1, _MOST_REPEATS))
            )
        sweeps = min(int(np.ceil(_THINNING * max(shared, own))), _MOST_SWEEPS)
        return replace(chain.panel, blocks=(block,), sweeps_per_draw=sweeps)

    @np.errstate(all="ignore")
    def _quieten(self, root: np.ndarray) -> float:
        steps = self.rng.standard_normal((_NOISE_POINTS, len(root))) @ root.T
        return self._chooser.quieten(self._fitter.theta + np.sqrt(2) * steps)


def _refitted(fit: Mixture, points: np.ndarray, autocorrelation: float) -> Mixture:
    ess = len(points) / autocorrelation
    if ess > _STATES_PER_COEFFICIENT * n_coefficients(points.shape[1]):
        return fit_mixture(points, np.ones(len(points)), ess, fit)
    return Mixture.single(points.mean(axis=0), fit.walk_root)

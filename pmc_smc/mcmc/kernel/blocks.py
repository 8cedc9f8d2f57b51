"""Which coordinates move together.

Usually all do, with all seeds. In a panel whose series have parameters of their own, each series moves
alone, with its seed, at the cost of its own filter. The shared parameters then move with every seed held,
so that the series' noises largely cancel, and hyperparameters move with no filter run at all.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.kernel.surrogate import Surrogate
from pmc_smc.mcmc.leapfrog.proposal import Leapfrog
from pmc_smc.mcmc.screening.proposal import Screen
from pmc_smc.mcmc.screening.surface import is_worth_screening
from pmc_smc.mcmc.settings.leapfrog import Leaping
from pmc_smc.mcmc.target import Target

ALL_SEEDS = 2**30
_FEWEST_SERIES_APART = 3  # With fewer, one joint move costs no more.
_MOST_SHARED_REPEATS = 4  # Shared parameters mix slowest.
_FREE_REPEATS = 6  # Moves that run no filter cost next to nothing.
_UNTUNED_STEP = 0.1  # The climb corrects it within a few windows.
_NUDGE = 1e-3  # Far above rounding, so that every input which depends on a coordinate changes.


@dataclass(frozen=True)
class Block:
    coordinates: np.ndarray
    units: range  # The filters that a move runs.
    seeds_refreshed: int  # Of each unit's, in each move.
    proposal: BlockProposal
    repeats: int = 1
    shears: bool = False
    surrogate: Surrogate | None = None  # For delayed acceptance of the independent proposals.
    leapfrog: Leapfrog | None = None  # If set, it makes every proposal.
    screen: Screen | None = None  # Likewise.

    @property
    def has_proposer(self) -> bool:
        return bool(self.leapfrog or self.screen)


@dataclass(frozen=True)
class Kernel:
    """The blocks of a sweep. `shear` is each coordinate's regression on the `shared` ones."""

    blocks: tuple[Block, ...]
    shared: np.ndarray
    shear: np.ndarray
    sweeps_per_draw: int = 1

    def with_proposals(self, proposals: list[BlockProposal]) -> Kernel:
        blocks = (replace(block, proposal=new) for block, new in zip(self.blocks, proposals, strict=True))
        return replace(self, blocks=tuple(blocks))

    def with_root(self, index: int, root: np.ndarray) -> Kernel:
        """With one block's proposal replaced by a walk of these steps."""
        return self.with_proposals(
            [BlockProposal(root) if i == index else b.proposal for i, b in enumerate(self.blocks)]
        )

    def with_block(self, **changes: Any) -> Kernel:
        """For a kernel of one block."""
        return replace(self, blocks=(replace(self.blocks[0], **changes),))

    def alone(self, block: Block) -> Kernel:
        """A kernel that moves only this block, once a sweep, and holds every other coordinate."""
        only = replace(block, repeats=1, shears=False)
        return Kernel((only,), np.empty(0, np.int64), np.empty((len(self.shear), 0)))

    def sheared(self, points: np.ndarray) -> np.ndarray:
        return points - points[:, self.shared] @ self.shear.T


def _block(
    coordinates: np.ndarray, units: range, seeds: int, repeats: int = 1, shears: bool = False
) -> Block:
    return Block(
        coordinates, units, seeds, BlockProposal(np.eye(len(coordinates)), _UNTUNED_STEP), repeats, shears
    )


def joint_kernel(size: int, n_units: int) -> Kernel:
    return Kernel(
        (_block(np.arange(size), range(n_units), ALL_SEEDS),), np.empty(0, np.int64), np.empty((size, 0))
    )


def find_kernel(target: Target, position: np.ndarray, n_units: int) -> Kernel:
    """Blocks from a nudge of each coordinate. A dependence that this misses costs speed, not exactness."""
    if n_units < _FEWEST_SERIES_APART:
        return joint_kernel(target.size, n_units)
    base = position.copy()
    base[: target.size] += _NUDGE * np.cos(
        np.arange(target.size)
    )  # Off zero, where products hide their factors.
    before, reach = target.function(base).copy(), np.zeros((target.size, n_units), bool)
    for coordinate in range(target.size):
        nudged = base.copy()
        nudged[coordinate] += _NUDGE * (1 + abs(base[coordinate]))
        changed = target.function(nudged) != before
        reach[coordinate] = np.concatenate(
            [likelihood.series_in(changed) for likelihood in target.likelihoods]
        )
    counts = reach.sum(axis=1)
    if not np.any(counts == 1):
        return joint_kernel(target.size, n_units)
    blocks = [
        _block(np.flatnonzero(reach[:, u] & (counts == 1)), range(u, u + 1), ALL_SEEDS)
        for u in range(n_units)
    ]
    shared, free = np.flatnonzero(counts > 1), np.flatnonzero(counts == 0)
    blocks += [
        _block(shared, range(n_units), 0, repeats=min(len(shared) + 1, _MOST_SHARED_REPEATS), shears=True)
    ] * bool(len(shared))
    blocks += [_block(free, range(0), 0, repeats=_FREE_REPEATS * len(free))] * bool(len(free))
    return Kernel(tuple(blocks), shared, np.zeros((target.size, len(shared))))


def suits_screening(target: Target, position: np.ndarray, n_units: int) -> bool:
    """Whether filter runs are so costly that proposals should come from the moment filter."""
    return is_worth_screening(target) and len(find_kernel(target, position, n_units).blocks) == 1


def suits_leapfrog(target: Target, position: np.ndarray, n_units: int) -> bool:
    """Whether proposals can follow a gradient. To find out may take a second of compiling."""
    if target.is_large_panel or suits_screening(target, position, n_units):
        return False
    return len(find_kernel(target, position, n_units).blocks) == 1 and target.has_gradient


def starts_with_leapfrog(target: Target, position: np.ndarray, n_units: int) -> bool:
    return target.size >= Leaping.fewest_coordinates and suits_leapfrog(target, position, n_units)

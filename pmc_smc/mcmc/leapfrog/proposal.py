"""Propose the end of a Hamiltonian trajectory on the approximate posterior.

The particle estimate then decides, so the posterior is exact however poor the approximation is.

Where the steps are too long, as in the neck of a funnel, the energy swings widely along the way. The
trajectory is then run again with shorter steps. To keep the balance, its end is proposed only if the longer
steps would fail on the way back too.

With several modes, each has a metric of its own, and some moves jump to the like place in another mode.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmc_smc.machine.products import ENTRY_COST
from pmc_smc.mcmc.leapfrog.skew import Skew
from pmc_smc.mcmc.leapfrog.surface import State, Surface
from pmc_smc.mcmc.leapfrog.trajectory import Integrator, Trajectory
from pmc_smc.mcmc.settings.leapfrog import Leaping
from pmc_smc.mcmc.target import Target


@dataclass(frozen=True, eq=False)
class Basin:
    """How to move within one mode, in the coordinates of a `Surface`."""

    centre: np.ndarray
    root: np.ndarray  # Of the metric, which is about the posterior's covariance.
    step: float
    length: float  # Of a trajectory, on average.
    correction: np.ndarray  # The slope of the true log-likelihood less the approximate one.
    walk: np.ndarray  # A random walk's steps, one a column.
    walk_share: float
    held: np.ndarray  # The coordinates that only walks move.
    share: float = 1.0  # In proportion to which jumps aim here.

    @cached_property
    def whitening(self) -> np.ndarray:
        return np.linalg.inv(self.root)

    @property
    def moving_root(self) -> np.ndarray:
        """Of the metric, given the `held` coordinates."""
        axes = np.linalg.qr(self.root[self.held].T).Q
        return self.root - self.root @ axes @ axes.T

    @cached_property
    def log_volume(self) -> float:
        return float(np.linalg.slogdet(self.root)[1])


@dataclass(frozen=True)
class Leapfrog:
    basins: tuple[Basin, ...]
    precisions: np.ndarray  # With `skew`, for the `Surface`.
    skew: Skew


class Tried(NamedTuple):
    """A move, for warm-up to learn from. The rest is as in its `Trajectory`, if it had one."""

    start: State
    end: State
    log_ratio: float = math.nan
    swing: float = math.nan
    split: int = 0  # Steps in place of one.


class Proposer:
    """Makes the proposals of a `Leapfrog`, for a block that holds every moved coordinate."""

    def __init__(self, settings: Leapfrog, target: Target, position: np.ndarray) -> None:
        self.basins = settings.basins
        self.surface = surface = Surface(target, position, settings.precisions, settings.skew)
        if len(self.basins) == 1 and not target.context:  # Else no one path is near all the chain's.
            surface.at(self.basins[0].centre)
            surface.approximate.anchor()
        surface.at(self.basins[0].centre + self.basins[0].root.sum(axis=1))
        self._step_cost = surface.approximate.cost + 2 * ENTRY_COST * self.basins[0].root.size
        self._integrators = [Integrator(surface, each.moving_root, each.correction) for each in self.basins]
        self.tried = deque[Tried](maxlen=Leaping.longest_round)
        self._shares = np.array([basin.share for basin in self.basins])
        self._known: dict[bytes, State] = {}  # The last move's start and end, by position.

    @property
    def cost(self) -> float:
        """Rough nanoseconds for a proposal's steps."""
        basin = self.basins[0]
        steps = basin.length / basin.step + 0.5 - Leaping.stretch
        return (basin.walk_share + (1 - basin.walk_share) * steps) * self._step_cost

    @np.errstate(all="ignore")
    def propose(self, position: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """A position, and the log of the proposal ratio."""
        start = self._known.get(key := position.tobytes()) or self.surface.at_position(position)
        aim = home = self._nearest(start.point)
        basin, is_jump = self.basins[home], len(self.basins) > 1 and rng.random() < Leaping.jump_share
        if not is_jump and rng.random() >= basin.walk_share:
            tried, log_ratio = self._travel(home, start, rng)
        else:
            if is_jump:
                aim, point, log_ratio = self._jump(home, start.point, rng)
            else:
                count = basin.walk.shape[1]
                scale = Leaping.walk_scale / math.sqrt(count) / Leaping.walk_range ** rng.random()
                point, log_ratio = start.point + scale * basin.walk @ rng.standard_normal(count), 0.0
            tried = Tried(start, self.surface.at_position(self.surface.position(point)))
        self.tried.append(tried)
        end = self.surface.approximate.position.copy()  # For the variables that are held.
        end[: len(point := tried.end.point)] = tried.end.position
        self._known = {key: start, end.tobytes(): tried.end}
        log_ratio += tried.end.log_jacobian - start.log_jacobian
        return end, log_ratio if self._nearest(point) == aim else -math.inf

    def _nearest(self, point: np.ndarray) -> int:
        """The basin whose Gaussian is highest at a point."""
        if len(self.basins) == 1:
            return 0
        whites = np.array([basin.whitening @ (point - basin.centre) for basin in self.basins])
        return int(np.argmin((whites**2).sum(axis=1) / 2 + [basin.log_volume for basin in self.basins]))

    def _jump(self, home: int, point: np.ndarray, rng: np.random.Generator) -> tuple[int, np.ndarray, float]:
        shares, whole = self._shares, self._shares.sum()
        others = np.where(np.arange(len(shares)) == home, 0, shares)
        aim = int(rng.choice(len(shares), p=others / others.sum()))
        old, new = self.basins[home], self.basins[aim]
        odds = old.share * (whole - old.share) / (new.share * (whole - new.share))
        landed = new.centre + new.root @ (old.whitening @ (point - old.centre))
        return aim, landed, math.log(odds) + new.log_volume - old.log_volume

    def _travel(self, home: int, start: State, rng: np.random.Generator) -> tuple[Tried, float]:
        basin, integrate = self.basins[home], self._integrators[home]
        length = basin.length * (1 + Leaping.length_jitter * (2 * rng.random() - 1))
        count = math.ceil(length / basin.step - Leaping.stretch)

        def run(state: State, momentum: np.ndarray, split: int) -> Trajectory:
            limit = Leaping.widest_swing if split < Leaping.refinements[-1] else math.inf
            return integrate(state, momentum, length / (count * split), count * split, limit)

        momentum, failed = rng.standard_normal(len(basin.centre)), list[int]()
        for split in Leaping.refinements:
            end, last, log_ratio, swing = run(start, momentum, split)
            if swing <= Leaping.widest_swing or split == Leaping.refinements[-1]:
                break
            failed.append(split)
        is_reversible = all(run(end, -last, split).swing > Leaping.widest_swing for split in failed)
        return Tried(start, end, log_ratio, swing, split), log_ratio if is_reversible else -math.inf

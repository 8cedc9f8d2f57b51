"""Propose the end of a Hamiltonian trajectory on the approximate posterior.

With momentum p ~ N(0, I), a leapfrog step of size e under the metric R R' is

    p += e f / 2,   w += e R p,   p += e f / 2,     f = R' gradient(w).

That keeps volume and can be run backwards for any deterministic f, so the proposal ratio is that of the two
momenta's densities (Neal 2011, MCMC using Hamiltonian dynamics). The particle estimate then decides, and the
posterior is exact however poor the approximation is.

Where the steps are too long, as in the neck of a funnel, e^2 |f|^2 / 8 swings widely along the way: on a
Gaussian it is the error in the energy. The trajectory is then run again with shorter steps. To keep the
balance, its end is proposed only if the longer steps would fail on the way back too.

With several modes, each has a metric of its own, and some moves jump to the like place in another mode.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmc_smc.mcmc.leapfrog.skew import Skew
from pmc_smc.mcmc.leapfrog.surface import Surface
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
    share: float = 1.0  # In proportion to which jumps aim here.

    @cached_property
    def whitening(self) -> np.ndarray:
        return np.linalg.inv(self.root)

    @cached_property
    def log_volume(self) -> float:
        return float(np.linalg.slogdet(self.root)[1])


@dataclass(frozen=True)
class Leapfrog:
    basins: tuple[Basin, ...]
    precisions: np.ndarray  # With `skew`, for the `Surface`.
    skew: Skew


class State(NamedTuple):
    point: np.ndarray
    gradient: np.ndarray
    log_density: float
    position: np.ndarray
    log_jacobian: float


class Trajectory(NamedTuple):
    end: State
    momentum: np.ndarray
    log_ratio: float  # Of the last momentum's density to the first's.
    swing: float


class Tried(NamedTuple):
    """What warm-up learns from a move. The rest is NaN unless it ran one trajectory, with the usual step."""

    start: State
    end: np.ndarray
    loglik: float = math.nan  # The approximate one, at the end.
    energy_error: float = math.nan
    swing: float = math.nan


def state_of(surface: Surface, position: np.ndarray) -> State:
    point = surface.enter(position)
    return State(point, surface.gradient(point), surface.log_density, position, surface.log_jacobian)


def state_at(surface: Surface, point: np.ndarray) -> State:
    """By way of the position, so that a chain which is resumed there rounds the point alike."""
    return state_of(surface, surface.position(point))


def integrate(
    surface: Surface, basin: Basin, start: State, momentum: np.ndarray, step: float, count: int, limit: float
) -> Trajectory:
    """Take `count` leapfrog steps, unless the swing passes `limit`. A force that is not finite is dropped."""
    root, point, gradient, first = basin.root, start.point, start.gradient, momentum @ momentum
    least, most = math.inf, 0.0
    for done in range(count + 1):
        if done:
            point = point + step * (root @ momentum)
            gradient = surface.gradient(point) if done < count else (end := state_at(surface, point)).gradient
        force = (gradient + basin.correction) @ root
        if (square := force @ force) < math.inf:
            least, most = min(least, square), max(most, square)
            momentum = momentum + (step if 0 < done < count else step / 2) * force
        else:
            least, most = 0.0, math.inf
        if (swing := (most - least) * step * step / 8) > limit:
            return Trajectory(start, momentum, -math.inf, swing)
    return Trajectory(end, momentum, 0.5 * (first - momentum @ momentum), swing)


class Proposer:
    """Makes the proposals of a `Leapfrog`, for a block that holds every moved coordinate."""

    @np.errstate(all="ignore")
    def __init__(self, settings: Leapfrog, target: Target, position: np.ndarray) -> None:
        self.basins = settings.basins
        self.surface = Surface(target, position, settings.precisions, settings.skew)
        if len(self.basins) == 1 and not target.context:  # Else no one path is near all the chain's.
            self.surface.gradient(self.basins[0].centre)
            self.surface.approximate.anchor()
            self.surface.gradient(self.basins[0].centre + self.basins[0].root.sum(axis=1))  # For `cost`.
        self.tried = deque[Tried](maxlen=Leaping.longest_round)
        self._shares = np.array([basin.share for basin in self.basins])
        self._known: dict[bytes, State] = {}  # The last move's start and end, by position.

    @property
    def cost(self) -> float:
        """Rough nanoseconds for a proposal."""
        basin = self.basins[0]
        return math.ceil(basin.length / basin.step) * (self.surface.approximate.cost + basin.root.size / 2)

    @np.errstate(all="ignore")
    def propose(self, position: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """A position, and the log of the proposal ratio."""
        start = self._known.get(key := position.tobytes()) or state_of(self.surface, position.copy())
        aim = home = self._nearest(start.point)
        if Leaping.walk_share <= (pick := rng.random()) < 1 - Leaping.jump_share * (len(self.basins) > 1):
            end, log_ratio, tried = self._travel(self.basins[home], start, rng)
        else:
            if pick < Leaping.walk_share:
                walk = self.basins[home].root @ rng.standard_normal(len(start.point))
                point, log_ratio = start.point + Leaping.walk_scale / math.sqrt(len(walk)) * walk, 0.0
            else:
                aim, point, log_ratio = self._jump(home, start.point, rng)
            end, tried = state_at(self.surface, point), Tried(start, point)
        self.tried.append(tried)
        self._known = {key: start, end.position.tobytes(): end}
        log_ratio += end.log_jacobian - start.log_jacobian
        return end.position, log_ratio if self._nearest(end.point) == aim else -math.inf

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

    def _travel(self, basin: Basin, start: State, rng: np.random.Generator) -> tuple[State, float, Tried]:
        step = basin.step * (1 + Leaping.step_jitter * (2 * rng.random() - 1))
        count = math.ceil(basin.length * (1 + Leaping.length_jitter * (2 * rng.random() - 1)) / step - 0.5)

        def run(state: State, momentum: np.ndarray, split: int) -> Trajectory:
            limit = Leaping.widest_swing if split < Leaping.refinements[-1] else math.inf
            return integrate(self.surface, basin, state, momentum, step / split, count * split, limit)

        momentum, failed = rng.standard_normal(len(start.point)), list[int]()
        for split in Leaping.refinements:
            end, last, log_ratio, swing = run(start, momentum, split)
            if swing <= Leaping.widest_swing or split == Leaping.refinements[-1]:
                break
            failed.append(split)
        gain = end.log_density - start.log_density + basin.correction @ (end.point - start.point)
        # A failure counts as a large error, which shortens the step if there are many.
        errors = (Leaping.widest_swing, Leaping.widest_swing) if failed else (abs(gain + log_ratio), swing)
        tried = Tried(start, end.point, self.surface.approximate.loglik, *errors)
        is_reversible = all(run(end, -last, split).swing > Leaping.widest_swing for split in failed)
        return end, log_ratio if is_reversible else -math.inf, tried

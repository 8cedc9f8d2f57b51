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

from pmc_smc.mcmc.leapfrog.surface import Surface
from pmc_smc.mcmc.target import Target

LONGEST_ROUND = 1_600  # Moves that are remembered, for warm-up.
_WIDEST_SWING = 4.0  # Nats. A tuned trajectory swings by about one, and with this many it is rarely accepted.
_REFINEMENTS = (1, 3, 9)  # Steps in place of one. A wall makes every level fail, so there are few.
_STEP_JITTER, _LENGTH_JITTER = 0.15, 0.4  # Either way, so that no trajectory keeps returning to its start.
_WALK_SHARE = 0.02  # Moves that ignore the gradient, and so can leave a place where it misleads.
_WALK_SCALE = 1.0  # Over the root of the dimension. It is short of the best, to suit a narrow place.
_JUMP_SHARE = 0.35  # With several modes.


@dataclass(frozen=True, eq=False)
class Basin:
    """How to move within one mode, in the coordinates of a `Surface`."""

    centre: np.ndarray
    root: np.ndarray  # Of the metric, which is about the posterior's covariance.
    step: float
    length: float  # Of a trajectory. A quarter turn on a Gaussian, pi / 2, gives an independent draw.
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
    precisions: np.ndarray  # For the `Surface`.


class State(NamedTuple):
    point: np.ndarray
    gradient: np.ndarray
    log_density: float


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


def state_at(surface: Surface, point: np.ndarray) -> State:
    return State(point, surface.gradient(point), surface.log_density)


def integrate(
    surface: Surface, basin: Basin, start: State, momentum: np.ndarray, step: float, count: int, limit: float
) -> Trajectory:
    """Take `count` leapfrog steps, unless the swing passes `limit`. A force that is not finite is dropped."""
    root, point, gradient, first = basin.root, start.point, start.gradient, momentum @ momentum
    least, most = math.inf, 0.0
    for done in range(count + 1):
        if done:
            point = point + step * (root @ momentum)
            gradient = surface.gradient(point)
        force = (gradient + basin.correction) @ root
        if (square := force @ force) < math.inf:
            least, most = min(least, square), max(most, square)
            momentum = momentum + (step if 0 < done < count else step / 2) * force
        else:
            least, most = 0.0, math.inf
        if (swing := (most - least) * step * step / 8) > limit:
            return Trajectory(start, momentum, -math.inf, swing)
    end = State(point, gradient, surface.log_density)
    return Trajectory(end, momentum, 0.5 * (first - momentum @ momentum), swing)


class Proposer:
    """Makes the proposals of a `Leapfrog`, for a block that holds every moved coordinate."""

    @np.errstate(all="ignore")
    def __init__(self, settings: Leapfrog, target: Target, position: np.ndarray) -> None:
        self.basins, self.surface = settings.basins, Surface(target, position, settings.precisions)
        if len(self.basins) == 1 and not target.context:  # Else no one path is near all the chain's.
            self.surface.gradient(self.basins[0].centre)
            self.surface.approximate.anchor()
            self.surface.gradient(self.basins[0].centre + self.basins[0].root.sum(axis=1))  # For `cost`.
        self.tried = deque[Tried](maxlen=LONGEST_ROUND)
        self._shares = np.array([basin.share for basin in self.basins])
        self._known: dict[bytes, tuple[State, float]] = {}  # The last move's start and end, by position.

    @property
    def cost(self) -> float:
        """Rough nanoseconds for a proposal."""
        basin = self.basins[0]
        return math.ceil(basin.length / basin.step) * (self.surface.approximate.cost + basin.root.size / 2)

    @np.errstate(all="ignore")
    def propose(self, position: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """A position, and the log of the proposal ratio."""
        if (key := position.tobytes()) not in self._known:
            point, log_jacobian = self.surface.enter(position)
            self._known[key] = state_at(self.surface, point), log_jacobian
        start, log_jacobian = self._known[key]
        self._known, home, pick = {key: self._known[key]}, self._nearest(start.point), rng.random()
        if len(self.basins) > 1 and pick > 1 - _JUMP_SHARE:
            aim, point, log_ratio = self._jump(home, start.point, rng)
            end, tried = None, Tried(start, point)
        elif pick < _WALK_SHARE:
            walk = self.basins[home].root @ rng.standard_normal(len(start.point))
            aim, point, log_ratio = home, start.point + _WALK_SCALE / math.sqrt(len(walk)) * walk, 0.0
            end, tried = None, Tried(start, point)
        else:
            end, log_ratio, tried = self._travel(self.basins[home], start, rng)
            aim, point = home, end.point
        self.tried.append(tried)
        proposal, new_log_jacobian = self.surface.leave(point)
        if end and not len(self.surface.precisions):  # Else `enter` would round it differently.
            self._known[proposal.tobytes()] = end, new_log_jacobian
        return proposal, log_ratio + new_log_jacobian - log_jacobian if self._nearest(
            point
        ) == aim else -math.inf

    def _nearest(self, point: np.ndarray) -> int:
        """The basin whose Gaussian is highest at a point."""
        if len(self.basins) == 1:
            return 0
        whites = (basin.whitening @ (point - basin.centre) for basin in self.basins)
        return int(
            np.argmin([z @ z / 2 + basin.log_volume for z, basin in zip(whites, self.basins, strict=True)])
        )

    def _jump(self, home: int, point: np.ndarray, rng: np.random.Generator) -> tuple[int, np.ndarray, float]:
        shares, whole = self._shares, self._shares.sum()
        others = np.where(np.arange(len(shares)) == home, 0, shares)
        aim = int(rng.choice(len(shares), p=others / others.sum()))
        old, new = self.basins[home], self.basins[aim]
        odds = old.share * (whole - old.share) / (new.share * (whole - new.share))
        landed = new.centre + new.root @ (old.whitening @ (point - old.centre))
        return aim, landed, math.log(odds) + new.log_volume - old.log_volume

    def _travel(self, basin: Basin, start: State, rng: np.random.Generator) -> tuple[State, float, Tried]:
        step = basin.step * (1 + _STEP_JITTER * (2 * rng.random() - 1))
        count = math.ceil(basin.length * (1 + _LENGTH_JITTER * (2 * rng.random() - 1)) / step - 0.5)

        def run(state: State, momentum: np.ndarray, split: int) -> Trajectory:
            limit = _WIDEST_SWING if split < _REFINEMENTS[-1] else math.inf
            return integrate(self.surface, basin, state, momentum, step / split, count * split, limit)

        momentum, failed = rng.standard_normal(len(start.point)), list[int]()
        for split in _REFINEMENTS:
            end, last, log_ratio, swing = run(start, momentum, split)
            if swing <= _WIDEST_SWING or split == _REFINEMENTS[-1]:
                break
            failed.append(split)
        gain = end.log_density - start.log_density + basin.correction @ (end.point - start.point)
        # A failure counts as a large error, which shortens the step if there are many.
        errors = (_WIDEST_SWING, _WIDEST_SWING) if failed else (abs(gain + log_ratio), swing)
        tried = Tried(start, end.point, self.surface.approximate.loglik, *errors)
        is_reversible = all(run(end, -last, split).swing > _WIDEST_SWING for split in failed)
        return end, log_ratio if is_reversible else -math.inf, tried

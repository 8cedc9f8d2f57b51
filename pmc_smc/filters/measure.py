"""The one measure of a filter: the spread of its log-likelihood estimates, and their height.

An unbiased estimate exceeds the truth k-fold with probability at most 1/k, so a height that any filter
reaches twice running is a floor under the truth. With normal noise of variance v, the mean log estimate lies
v/2 below the truth. A filter that lies further below the floor has its likelihood in runs too rare to be
seen, and counts as that noisy however quiet it looks:

    noise = max(spread, 2 (floor - mean log estimate)).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.spec import Inputs

CORRELATED_ALLOWANCE = 12.0  # How much noisier than its changes a correlated estimate may be.
_LARGEST_GAP = 5.0  # Rare, hopeless runs are simply rejected, so they count no more than this.
_LUCK = 0.5  # The highest of several repeated claims may lie this far above the truth.
_LARGEST_SHORTFALL = 300.0  # That of a run which gives -inf, beside one that does not.
_CHEAP_RUN = 1e6  # Nanoseconds.
# So many points end a measurement if their mean gap is hopeless, or if they are one point and hardly differ.
_ENOUGH_TO_TELL, _HOPELESS_GAP, _NEGLIGIBLE_GAP = 4, 3.5, 0.3


@dataclass(frozen=True)
class Measurement:
    choices: list[Choice]
    spread: np.ndarray  # For each series, the variance that would enter an acceptance ratio.
    heights: np.ndarray  # (point, series): the higher of two estimates, at as many points as were run.


class Gauge:
    """Runs one state-space variable's filters at `points`, and keeps the floor that they give.

    `load` is how many series' noises add up in one acceptance ratio, this variable's own included.
    With `seeds_refreshed`, spread is that of the change between two points when only so many seeds are new.
    """

    def __init__(
        self,
        estimator: Estimator,
        points: Sequence[Inputs],
        rng: np.random.Generator,
        load: float = 1.0,
        seeds_refreshed: int | None = None,
    ) -> None:
        self.estimator, self.points, self.rng = estimator, points, rng
        self.load, self.seeds_refreshed = load, seeds_refreshed
        self._floor = np.full((len(points), estimator.n_series), -np.inf)

    def cost(self, choice: Choice, series: int = 0) -> float:
        """Rough nanoseconds for a run."""
        return self.estimator.filter(choice.method, self.points[0]).cost(choice.n_particles, series)

    @property
    def _allowance(self) -> float:
        """In a panel each series also moves alone, and must bear its whole noise then."""
        if self.seeds_refreshed is None:
            return 1.0
        return CORRELATED_ALLOWANCE if self.seeds_refreshed else self.load

    def measure(self, choices: list[Choice], n_points: int | None = None) -> Measurement:
        """Two runs at each of the first `n_points` points, by default all."""
        shape, pairs, gaps, changes = (2, self.estimator.n_series, self.estimator.n_blocks), [], [], []
        # Where particles come cheap, insure against the worst corner of the posterior.
        cost = self.cost(choices[0])
        power = 1 + 3 / (1 + cost / _CHEAP_RUN)
        with np.errstate(invalid="ignore"):
            for inputs, other in zip(self.points, [*self.points[1:], self.points[0]], strict=True):
                seeds = self.rng.random(shape)
                pairs.append(here := self.estimator.estimates(inputs, choices, seeds))
                gaps.append((here[0] - here[1]) / np.sqrt(self._allowance))
                if self.seeds_refreshed is not None:
                    renewed = self.rng.permutation(shape[2] - 1)[: self.seeds_refreshed]
                    seeds[..., renewed] = self.rng.random((*shape[:2], len(renewed)))
                    change = self.estimator.estimates(other, choices, seeds) - here
                    changes.append((change[0] - change[1]) / np.sqrt(2))
                if len(gaps) == n_points or (len(gaps) == _ENOUGH_TO_TELL and self._is_plain(_clipped(gaps))):
                    break
        floor = self._floor[: len(pairs)]
        np.maximum(floor, np.min(pairs, axis=1), out=floor)
        spread = np.max([_variance(each, power) for each in (gaps, changes) if each], axis=0)
        return Measurement(choices, spread, np.max(pairs, axis=1))

    def _is_plain(self, gaps: np.ndarray) -> bool:
        is_one_point = all(point is self.points[0] for point in self.points)
        return gaps.mean() > _HOPELESS_GAP or (is_one_point and gaps.max() * self.load**0.5 < _NEGLIGIBLE_GAP)

    def shortfall(self, measured: Measurement) -> np.ndarray:
        """For each series, the variance that would explain how far the filter lies below the floor."""
        with np.errstate(invalid="ignore"):
            below = np.nan_to_num(self._floor[: len(measured.heights)] - measured.heights - _LUCK)
        # One point far out, where every filter struggles, must not decide the matter.
        typical = np.maximum(np.median(below, axis=0), np.clip(below, 0, _LARGEST_GAP).mean(axis=0))
        return 2 * np.minimum(typical, _LARGEST_SHORTFALL) / self._allowance

    def noise(self, choices: list[Choice]) -> np.ndarray:
        """Each series' noise, as a variance of the log-likelihood estimate."""
        measured = self.measure(choices)
        return np.maximum(measured.spread, self.shortfall(measured))


def _clipped(gaps: Sequence[np.ndarray]) -> np.ndarray:
    return np.fmin(np.abs(gaps), _LARGEST_GAP)


def _variance(gaps: Sequence[np.ndarray], power: float) -> np.ndarray:
    """From a moment of the gaps between two runs. The higher it is, the more the noisiest points count."""
    if_standard = 2**power * math.gamma((power + 1) / 2) / math.sqrt(math.pi)
    return (np.mean(_clipped(gaps) ** power, axis=0) / if_standard) ** (2 / power)

"""The objective as the climbers see it: over all the coordinates, or where one quantity has a given value."""

from collections.abc import Callable

import numpy as np

from pmc_smc.optimize.coordinates import slopes
from pmc_smc.optimize.objective import Objective

_MOST_STEPS, _LONGEST_STEP = 60, 2.0  # Of Newton's method, on a transformed scale.
_MET, _ROUNDING = 1e-9, 1e-15  # Gaps: beside the size of the quantity, and absolute.


class ObjectiveSurface:
    """`widths` are distances over which each coordinate may change the model thoroughly."""

    def __init__(self, objective: Objective, widths: np.ndarray, kept: np.ndarray | slice = np.s_[:]) -> None:
        own = objective.coordinates
        self.objective, self.rng, self.widths = objective, objective.rng, widths[kept]
        self.initial, self.is_transformed = own.initial[kept], own.is_transformed[kept]

    def whole(self, position: np.ndarray) -> np.ndarray:
        """All the model's coordinates."""
        return position

    def heights(self, points: np.ndarray) -> np.ndarray:
        return np.array([self.objective.height(self.whole(point)) for point in points])

    def approximate(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        return self.objective.approximate(position)


class Section(ObjectiveSurface):
    """Where `quantity` equals `value`. The coordinate `axis` is left out, and solved for from `guess`."""

    def __init__(
        self,
        full: ObjectiveSurface,
        quantity: Callable[[np.ndarray], float],
        value: float,
        axis: int,
        guess: np.ndarray,
    ) -> None:
        self.kept = np.arange(len(guess)) != axis
        super().__init__(full.objective, full.widths, self.kept)
        self._quantity, self._value, self._axis, self._guess = quantity, value, axis, guess.copy()
        self._tolerance = _MET * (abs(value) or abs(quantity(guess))) + _ROUNDING
        self._longest = _LONGEST_STEP if full.is_transformed[axis] else np.inf
        if np.isfinite(solved := self.whole(guess[self.kept])).all():
            self._guess = solved

    def whole(self, position: np.ndarray) -> np.ndarray:
        """NaN if the value cannot be reached."""
        point = self._guess.copy()
        point[self.kept] = position

        def gap(coordinate: np.ndarray) -> np.ndarray:
            return np.array([self._quantity(np.where(self.kept, point, coordinate)) - self._value])

        for _ in range(_MOST_STEPS):
            if abs(missed := gap(point[[self._axis]]).item()) <= self._tolerance:
                return point
            step = missed / slopes(gap, point[[self._axis]])[0, 0]
            point[self._axis] -= np.clip(step, -self._longest, self._longest)
        return point * np.nan

    def approximate(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        height, gradient = self.objective.approximate(point := self.whole(position))
        normal = slopes(self._quantity, point)
        return height, np.nan_to_num(gradient - gradient[self._axis] * normal / normal[self._axis])[self.kept]

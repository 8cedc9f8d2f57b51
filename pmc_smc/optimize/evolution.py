"""Climb a noisy function from afar by CMA-ES (Hansen 2016, "The CMA evolution strategy: a tutorial").

Each generation draws points from N(mean, step^2 C). The mean moves to the better half, C stretches towards
them and shrinks away from the others, and the step grows while successive moves line up. Only ranks are
used, so a filter that fails, or falls short by thousands, does no harm. The constants are the tutorial's.
"""

import numpy as np

from pmc_smc.optimize.finishing import narrowed
from pmc_smc.optimize.surface import ObjectiveSurface

_LARGER_BROOD = 1.5  # Than the tutorial's, to average over noise.
# It has stalled if so many generations, or one for each coordinate, gain less than this on as many before.
_PATIENCE, _LEAST_RISE = 8, 1.0
_MOST_GENERATIONS = 1_000
_WIDEST_STEP = 1.0  # On a transformed scale.


class Evolution:
    def __init__(self, surface: ObjectiveSurface, position: np.ndarray, root: np.ndarray) -> None:
        self.surface, self.position = surface, position
        self._axes = narrowed(root, _WIDEST_STEP * surface.widths)
        size = len(position)
        self._shape, self._step, self.levels = np.eye(size), 1.0, list[float]()
        self._step_path, self._shape_path = np.zeros((2, size))
        self.brood = int(_LARGER_BROOD * (4 + 3 * np.log(size)))
        weights = np.log((self.brood + 1) / 2) - np.log(np.arange(1, self.brood + 1))
        self._better, worse = np.maximum(weights, 0), np.maximum(-weights, 0)
        self._better /= self._better.sum()
        self._mass = mass = 1 / np.sum(self._better**2)
        self._step_rate = (mass + 2) / (size + mass + 5)
        self._path_rate = (4 + mass / size) / (size + 4 + 2 * mass / size)
        self._rank_one = one = 2 / ((size + 1.3) ** 2 + mass)
        self._rank_many = many = min(1 - one, 2 * (mass - 1.75 + 1 / mass) / ((size + 2) ** 2 + mass))
        self._worse = worse / worse.sum() * min(1 + one / many, (1 - one - many) / (size * many))

    @property
    def root(self) -> np.ndarray:
        return self._step * self._axes @ np.linalg.cholesky(self._shape)

    @property
    def height(self) -> float:
        return float(np.mean(self.levels[-2:]))

    @property
    def has_stalled(self) -> bool:
        window = 2 * max(_PATIENCE, len(self.position))
        if len(self.levels) < window:
            return False
        before, now = np.median(np.reshape(self.levels[-window:], (2, -1)), axis=1)
        return not now > before + _LEAST_RISE or len(self.levels) > _MOST_GENERATIONS

    def advance(self) -> None:
        """One generation."""
        size, rng = len(self.position), self.surface.rng
        sizes, directions = np.linalg.eigh(self._shape)
        draws = rng.standard_normal((self.brood, size))
        moves = draws @ (directions * np.sqrt(np.abs(sizes)) @ directions.T)
        heights = self.surface.heights(self.position + self._step * moves @ self._axes.T)
        order = np.argsort(-heights)
        self.levels.append(heights[order[self.brood // 4]])
        if heights.max() == -np.inf:
            self._step /= 2
            return
        draws, moves = draws[order], moves[order]
        better = self._better * np.isfinite(heights[order])
        self.position = self.position + self._step * self._axes @ (better @ moves / better.sum())

        def followed(path: np.ndarray, rate: float, move: np.ndarray) -> np.ndarray:
            return (1 - rate) * path + np.sqrt(rate * (2 - rate) * self._mass) * move

        self._step_path = followed(self._step_path, self._step_rate, better @ draws)
        self._shape_path = followed(self._shape_path, self._path_rate, better @ moves)
        weights = self._better - self._worse * size / np.sum(draws**2, axis=1)
        self._shape *= 1 - self._rank_one - self._rank_many * (1 - self._worse.sum())
        self._shape += self._rank_one * np.outer(self._shape_path, self._shape_path)
        self._shape += self._rank_many * (moves.T * weights) @ moves
        excess = np.linalg.norm(self._step_path) / (np.sqrt(size) * (1 - 1 / (4 * size))) - 1
        self._step *= np.exp(excess * self._step_rate / (1 + self._step_rate))
        spreads = np.linalg.norm(self.root, axis=1) * self.surface.is_transformed
        self._step /= max(1, spreads.max() / _WIDEST_STEP)

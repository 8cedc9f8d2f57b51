"""Find the peaks of the likelihood along each axis through a mode.

A scan starts with a few points, and halves its intervals only where peaks are too close to be told apart,
or where a peak is too sharp for its height to be known. So a smooth axis costs next to nothing, and the axis
of a period gets a whole periodogram, whose highest peak no sample from the prior would have hit.
"""

from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.adaptation.starts import Axes, Heights

_LEAST_TURN = 0.5  # Nats. The likelihood must turn back by this much, beyond its noise, to make a peak.
_NOISE_MARGIN = 3.0  # Times the mean gap between two estimates. Noise alone seldom turns by so much.
_NOISE_WINDOW = 5  # Neighbouring points whose gaps are averaged.
_NOISELESS = 0.05  # If no gap is larger, one estimate serves for two.
_RESOLVED = 3  # Points from a peak to the next valley.
_REFINED_AROUND = 6  # Points on each side of an unresolved peak, so that chance does not end the refinement.
_SHARP = 10.0  # Nats from a peak down to a neighbouring point.
_MOST_HALVINGS = 30
_FLOOR = -1e300  # In place of -inf, so that differences are numbers.


@dataclass
class Scanner:
    loglik: Heights
    spare: int  # How many points may still be added to the first ones, over all scans.

    def peaks(self, axes: Axes, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """For each axis that has several peaks, the points at which they lie. It starts with `count`."""
        size = len(axes.centre)
        centres = [[axes.level_of_centre(axis)] for axis in range(size)]
        levels = np.sort(np.hstack([(np.arange(count) + rng.random((size, 1))) / count, centres]))
        heights = self._estimates(np.vstack([axes.points(axis, levels[axis]) for axis in range(size)]))
        return [
            axes.points(axis, self._refined(axes, axis, levels[axis], own))
            for axis, own in enumerate(heights.reshape(levels.shape))
            if len(_peaks(own, _turns(own, np.full(len(own), _LEAST_TURN)))) > 1
        ]

    def _estimates(self, points: np.ndarray) -> np.ndarray:
        return np.fmax(self.loglik(points), _FLOOR)

    def _refined(self, axes: Axes, axis: int, levels: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """The levels of the peaks, from the heights at the first levels."""
        pairs = np.column_stack([heights, self._estimates(axes.points(axis, levels))])
        for remaining in reversed(range(_MOST_HALVINGS)):
            gaps = np.abs(pairs[:, 0] - pairs[:, 1]) * (pairs.min(axis=1) > _FLOOR)
            noise, heights = (
                np.convolve(gaps, np.ones(_NOISE_WINDOW), "same") / _NOISE_WINDOW,
                pairs.max(axis=1),
            )
            margins = _LEAST_TURN + _NOISE_MARGIN * noise
            peaks = _peaks(heights, turns := _turns(heights, margins))
            others = peaks[levels[peaks] != axes.level_of_centre(axis)]
            ends = np.concatenate([[0], levels, [1]])
            new = ((ends[1:] + ends[:-1]) / 2)[
                _crowded(turns, len(levels)) | _sharp(others, heights, margins)
            ]
            if not (remaining and 0 < len(new) <= self.spare):
                break
            first = self._estimates(points := axes.points(axis, new))
            second = first if noise.max() < _NOISELESS else self._estimates(points)
            order, self.spare = np.argsort(levels := np.append(levels, new)), self.spare - len(new)
            levels, pairs = levels[order], np.vstack([pairs, np.column_stack([first, second])])[order]
        return levels[others]


def _crowded(turns: np.ndarray, count: int) -> np.ndarray:
    """For each interval around `count` points, whether it is near two turns that are too close."""
    unresolved = np.zeros(count + 1)
    unresolved[turns[1:][np.diff(turns) < _RESOLVED]] = 1
    return np.convolve(unresolved, np.ones(2 * _REFINED_AROUND + 1))[_REFINED_AROUND:-_REFINED_AROUND] > 0


def _sharp(peaks: np.ndarray, heights: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """For each interval, whether it is beside a peak that falls so steeply that it may hide a rival."""
    padded = np.concatenate([heights[:1], heights, heights[-1:]])
    falls = heights[peaks] - np.minimum(padded[peaks], padded[peaks + 2])
    hiding = peaks[(falls > _SHARP + margins[peaks]) & (heights[peaks] + falls > heights.max())]
    beside = np.zeros(len(heights) + 1, bool)
    beside[hiding] = beside[hiding + 1] = True
    return beside


def _peaks(heights: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The highest point between each two valleys, or a valley and an end."""
    valleys = turns[heights[turns] < heights[turns - 1]]
    starts = np.append(0, valleys)
    return starts + [np.argmax(stretch) for stretch in np.split(heights, valleys)]


def _turns(heights: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """The peaks and valleys of a sequence, from which it goes back by more than a margin on both sides."""
    values, least = heights.tolist(), margins.tolist()
    turns, direction, lowest, highest = [], 0, 0, 0
    for index, value in enumerate(values):
        lowest = index if value < values[lowest] else lowest
        highest = index if value > values[highest] else highest
        if direction >= 0 and values[highest] - value > max(least[highest], least[index]):
            turns += [highest] * bool(direction)
            direction, lowest = -1, index
        elif direction <= 0 and value - values[lowest] > max(least[lowest], least[index]):
            turns += [lowest] * bool(direction)
            direction, highest = 1, index
    return np.array(turns, dtype=int)

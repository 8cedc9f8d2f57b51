"""Find the peaks of the likelihood along each axis through a mode.

A scan starts with a few points, and halves its intervals only where peaks are too close to be told apart,
or where a peak is too sharp for its height to be known. So a smooth axis costs next to nothing, and the axis
of a period gets a whole periodogram, whose highest peak no sample from the prior would have hit.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter

from pmc_smc.mcmc.adaptation.starts import Axes, Heights, along
from pmc_smc.mcmc.settings.search import Exploring, Scanning

_FLOOR = -1e300  # In place of -inf, so that differences are numbers.


@dataclass(frozen=True)
class Line:
    """A scan that has several peaks."""

    axis: int
    values: np.ndarray  # Of the coordinate, in order.
    peaks: np.ndarray  # As points, without the centre.
    # If it is rugged, the points where the likelihood is most extreme. The data respond most there, so a
    # trough is often a peak once a sign or a phase is changed.
    extremes: np.ndarray

    def steps(self, points: np.ndarray, sds: np.ndarray) -> list[np.ndarray]:
        """For a climb from each point: `sds`, but along this axis the scan's own spacing there."""
        spacings = np.interp(points[:, self.axis], self.values, np.gradient(self.values))
        return list(map(np.diag, along(sds, self.axis, spacings + np.finfo(float).tiny ** 0.25)))

    def respaced(self, count: int) -> np.ndarray:
        """So many values, which are dense where this scan had to be."""
        return np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(self.values)), self.values)


@dataclass
class Scanner:
    loglik: Heights
    rng: np.random.Generator
    spare: int  # How many points may still be added to the first ones, over all scans.

    @classmethod
    def within_budget(cls, loglik: Heights, rng: np.random.Generator, n_rows: int, cost: float) -> Scanner:
        """With the points that a periodogram of `n_rows` needs, if a height's nanoseconds allow."""
        affordable = max(Exploring.scan_effort / cost, Exploring.least_refined)
        return cls(loglik, rng, int(min(Exploring.refined_per_row * n_rows, affordable)))

    def lines(self, axes: Axes, count: int, known: Mapping[int, np.ndarray]) -> list[Line]:
        """Scan each axis, starting with `count` points and with its values that are `known` to matter."""
        grids = {axis: self._grid(axes, axis, count) for axis in range(len(axes.centre))}
        for axis, values in known.items():
            grids[axis] = np.union1d(grids[axis], axes.levels_of(axis, values))
            self.spare -= len(values)
        lines, heights = self._scan(axes, grids)

        # A mode at which a term is switched off, such as a cycle of no amplitude, is flat along that term's
        # other parameters. They are scanned again with every coordinate pushed out until the data resist.
        drops = {axis: own.max() - own for axis, own in heights.items()}
        flat = {axis for axis, own in drops.items() if np.mean(own < Scanning.push) > Scanning.flat_share}
        flat -= {line.axis for line in lines if len(line.extremes)}
        if not flat:
            return lines
        misses = {axis: np.abs(np.log((1 + own) / Scanning.push)) for axis, own in drops.items()}
        pushed = [axes.quantiles(axis, grids[axis][np.argmin(own)]) for axis, own in misses.items()]
        grids = {axis: self._grid(axes, axis, Scanning.points_if_flat) for axis in sorted(flat)}
        for line in self._scan(replace(axes, centre=np.array(pushed)), grids)[0]:
            if len(line.extremes):
                lines.append(replace(line, peaks=along(axes.centre, line.axis, line.peaks[:, line.axis])))
        return lines

    def _grid(self, axes: Axes, axis: int, count: int) -> np.ndarray:
        return np.union1d((np.arange(count) + self.rng.random()) / count, axes.level_of_centre(axis))

    def _scan(self, axes: Axes, grids: dict[int, np.ndarray]) -> tuple[list[Line], dict[int, np.ndarray]]:
        """Also gives the log-likelihood on each axis' first grid."""
        estimates = self._estimates(np.vstack([axes.points(*each) for each in grids.items()]))
        heights = dict(
            zip(grids, np.split(estimates, np.cumsum(list(map(len, grids.values())))), strict=False)
        )
        lines = [
            self._refined(axes, axis, grids[axis], own)
            for axis, own in heights.items()
            if len(_valleys(own, _turns(own, np.full(len(own), Scanning.least_turn))))
        ]
        return lines, heights

    def _estimates(self, points: np.ndarray) -> np.ndarray:
        return np.fmax(self.loglik(points), _FLOOR)

    def _refined(self, axes: Axes, axis: int, levels: np.ndarray, heights: np.ndarray) -> Line:
        pairs = np.column_stack([heights, self._estimates(axes.points(axis, levels))])
        for remaining in reversed(range(Scanning.most_halvings)):
            gaps = np.abs(pairs[:, 0] - pairs[:, 1])
            noise, heights = (
                np.convolve(gaps, np.ones(Scanning.noise_window), "same") / Scanning.noise_window,
                pairs.max(axis=1),
            )
            margins = np.where(
                noise < Scanning.hopeless, Scanning.least_turn + Scanning.noise_margin * noise, np.inf
            )
            peaks = _peaks(heights, turns := _turns(heights, margins))
            others = peaks[levels[peaks] != axes.level_of_centre(axis)]
            ends = np.concatenate([[0], levels, [1]])
            new = ((ends[1:] + ends[:-1]) / 2)[
                _crowded(turns, len(levels)) | _sharp(others, heights, margins)
            ]
            if not (remaining and 0 < len(new) <= self.spare):
                break
            first = self._estimates(points := axes.points(axis, new))
            second = first if noise.max() < Scanning.noiseless else self._estimates(points)
            order, self.spare = np.argsort(levels := np.append(levels, new)), self.spare - len(new)
            levels, pairs = levels[order], np.vstack([pairs, np.column_stack([first, second])])[order]
        points, valleys = axes.points(axis, levels), _valleys(heights, turns)
        valleys = valleys[heights[valleys] > _FLOOR]
        extremes = points[:0]
        if len(valleys) >= Scanning.rugged:
            highest, lowest = others[np.argsort(-heights[others])], valleys[np.argsort(heights[valleys])]
            extremes = points[np.append(lowest[: Scanning.extremes], highest[: Scanning.extremes])]
        return Line(axis, points[:, axis], points[others], extremes)


def strongest_responses(logliks: np.ndarray) -> np.ndarray:
    """The points of a scan, as rows of (point, series), where the series depart most from their neighbours.

    A series whose amplitude has the wrong sign shows a trough where the others show a peak. So each one's
    departure is squared, in its own units: the score test for amplitudes that may differ freely.
    """
    window = Scanning.baseline_window, 1
    possible = np.flatnonzero(np.isfinite(logliks).all(axis=1))
    if not len(logliks := logliks[possible]):
        return possible
    departures = np.abs(logliks - median_filter(logliks, window, mode="mirror"))
    usual = median_filter(departures, window, mode="mirror") + departures.mean(axis=0) + np.finfo(float).tiny
    responses = np.sum((departures / usual) ** 2, axis=1)
    peaks = np.flatnonzero(responses == maximum_filter1d(responses, 2 * Scanning.refined_around + 1))
    return possible[peaks[np.argsort(-responses[peaks])[: Scanning.extremes]]]


def _crowded(turns: np.ndarray, count: int) -> np.ndarray:
    """For each interval around `count` points, whether it is near two turns that are too close."""
    unresolved = np.zeros(count + 1)
    unresolved[turns[1:][np.diff(turns) < Scanning.resolved]] = 1
    return (
        np.convolve(unresolved, np.ones(2 * Scanning.refined_around + 1))[
            Scanning.refined_around : -Scanning.refined_around
        ]
        > 0
    )


def _sharp(peaks: np.ndarray, heights: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """For each interval, whether it is beside a peak that falls so steeply that it may hide a rival."""
    padded = np.concatenate([heights[:1], heights, heights[-1:]])
    falls = heights[peaks] - np.minimum(padded[peaks], padded[peaks + 2])
    hiding = peaks[(falls > Scanning.sharp + margins[peaks]) & (heights[peaks] + falls > heights.max())]
    beside = np.zeros(len(heights) + 1, bool)
    beside[hiding] = beside[hiding + 1] = True
    return beside


def _valleys(heights: np.ndarray, turns: np.ndarray) -> np.ndarray:
    return turns[heights[turns] < heights[turns - 1]]


def _peaks(heights: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The highest point between each two valleys, or a valley and an end."""
    valleys = _valleys(heights, turns)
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

"""Reach the top of a noisy log-likelihood from nearby, and measure its curvature.

Each round runs the filters at opposite pairs of points around the present one, regresses a quadratic on
those and on earlier runs nearby, and takes Newton's step. The points are spread like the estimate's own
sampling distribution, times a radius that shrinks with the noise: wide enough for the curvature to show,
and narrow enough for the quadratic to hold.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.mcmc.kernel.shrunk_quadratic import ShrunkQuadratic, fit_shrunk_quadratic
from pmc_smc.optimize.surface import ObjectiveSurface

_RADII = (0.01, 1.0)  # In standard errors.
_WIDEST_SPREAD = 0.5  # Of the points, in a coordinate's `width`.
_PAIRS_PER_COORDINATE = 3
_PAIRS, _ROUND_COST = (
    (12, 80),
    5e8,
)  # The fewest in a round, and more to average noise, for so many nanoseconds.
_POOLED_ROUNDS, _MOST_ROUNDS = 4, 24
_MOST_CONFIRMING = 2  # Further rounds that must find no slope.
_FLATTEST = 0.25  # So the spread at most doubles in a round.
_CLOSE_ENOUGH = 1e-4  # A gain in log-likelihood.
_UNSEEN = 0.1  # A gain of this share of the noise is less than the error of the height that is reported.
_SURE_CURVATURE = 0.02  # Its relative error. A standard error's is half of that.
_SETTLED_SHAPE = 1.5  # The largest factor by which a round may still change the spread.
_TOO_DEEP, _MOST_PAIRS = (
    6.0,
    0.75,
)  # This share of the pairs must fall by less than so many times what is expected.
_MOST_CUTS, _CUT = 12, 3.0
_STRIDES = np.array([0, 0.25, 0.5, 1, 2, 4])  # Of a step that promises a gain well above the noise.


@dataclass(frozen=True)
class Peak:
    position: np.ndarray
    root: np.ndarray  # Of the inverse of minus the Hessian. It has no column for a direction that is held.
    shortfall: float = 0.0  # How far the noise is expected to have left `position` below the top.
    is_settled: bool = True


def radius_for(noise: float) -> float:
    """The curvature's error is then about the same at any noise, and the cubic terms' bias falls with it."""
    return float(np.clip(2 * np.sqrt(noise), *_RADII))


def finish(surface: ObjectiveSurface, peak: Peak, noise: float, rough: bool = False) -> Peak:
    """`noise` is the sd of a height. If `rough`, the curvature need not be known well."""
    position, size, radius = peak.position, peak.root.shape[1], radius_for(noise)
    if not size:
        return peak
    widest, reach = _WIDEST_SPREAD * surface.widths / radius, radius * (np.sqrt(size) + 3)
    affordable = int(np.clip(_ROUND_COST / (2 * surface.objective.cost()), *_PAIRS))
    is_precise = noise > _CLOSE_ENOUGH and not rough
    root = narrowed(peak.root, widest)
    n_pairs = max(_PAIRS_PER_COORDINATE * size, affordable if is_precise else _PAIRS[0])
    points, heights = np.empty((0, len(position))), np.empty(0)
    n_level = 0
    for _ in range(_MOST_ROUNDS):
        offsets = radius * _design(n_pairs, size, surface.rng) @ root.T
        fresh = position + np.vstack([offsets, -offsets])
        found = surface.heights(fresh)
        top = np.median(surface.heights(np.tile(position, (3, 1))))
        falls = top - found.reshape(2, -1).mean(axis=0)
        if not np.mean(falls < _TOO_DEEP * (size * radius**2 / 2 + noise)) > _MOST_PAIRS:
            root = _shortened(surface, position, root, top, radius, noise)
            continue
        whitening = np.linalg.pinv(root / surface.widths[:, None], rtol=0) / surface.widths
        near = np.linalg.norm((points - position) @ whitening.T, axis=1) < reach
        points = np.vstack([points[near], fresh])[-_POOLED_ROUNDS * len(fresh) :]
        heights = np.append(heights[near], found)[-len(points) :]
        fit = fit_shrunk_quadratic((points - position) @ whitening.T, heights)

        sizes, directions = np.linalg.eigh(fit.curvature)
        root = narrowed(root @ directions / np.sqrt(np.maximum(sizes, _FLATTEST)), widest)
        change = whitening @ root
        step = change.T @ fit.slope  # In the new coordinates, where the curvature is I.
        gain, by_chance = step @ step / 2, fit.slope_error**2 * np.sum(change**2) / 2
        step = root @ step * min(1, reach / np.sqrt(2 * gain + 1e-300))
        if gain > _CLOSE_ENOUGH + 4 * noise:
            step *= _STRIDES[np.argmax(surface.heights(position + _STRIDES[:, None] * step))]
        position = position + step
        peak = Peak(position, root, by_chance * min(1, noise / fit.scatter) ** 2)
        is_level = gain < _CLOSE_ENOUGH + _UNSEEN * noise + by_chance * (1 + 3 * np.sqrt(2 / size))
        n_level = n_level + 1 if is_level else 0
        # Noise hides a gentle ridge until the points have spread along it, which takes some rounds.
        if n_level > min(2 * noise, _MOST_CONFIRMING) and (
            rough or _knows_curvature(fit, change, len(points) / len(fresh))
        ):
            return peak
    return replace(peak, is_settled=False)


def _shortened(
    surface: ObjectiveSurface, position: np.ndarray, root: np.ndarray, top: float, radius: float, noise: float
) -> np.ndarray:
    """With the columns cut along which the height falls too far, or all of them if there is no such one."""
    steps = 2 * radius * root.T
    for step in steps:
        for _ in range(_MOST_CUTS):
            if top - surface.heights(position + np.outer([1, -1], step)).mean() < _CUT * (
                2 * radius**2 + noise
            ):
                break
            step /= _CUT
    return root / _CUT if np.array_equal(steps, 2 * radius * root.T) else steps.T / (2 * radius)


def _knows_curvature(fit: ShrunkQuadratic, change: np.ndarray, rounds: float) -> bool:
    by_chance = np.sqrt(len(change)) * fit.curvature_error
    is_steady = np.abs(np.log(np.linalg.svdvals(change))).max() < np.log(_SETTLED_SHAPE) + by_chance
    return is_steady and (fit.curvature_error < _SURE_CURVATURE or rounds > _POOLED_ROUNDS - 1)


def _design(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Normal draws, adjusted to have exactly the covariance I."""
    return np.linalg.qr(rng.standard_normal((count, size)))[0] * np.sqrt(count)


def narrowed(root: np.ndarray, widest: np.ndarray) -> np.ndarray:
    """The root, narrowed in the directions in which it exceeds `widest`."""
    directions, sizes, _ = np.linalg.svd(root / widest[:, None], full_matrices=False)
    return widest[:, None] * directions * np.minimum(sizes, 1)

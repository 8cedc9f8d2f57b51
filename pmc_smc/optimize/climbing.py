"""Climb a smooth, deterministic function by BFGS (Nocedal and Wright 2006, chapter 6).

It differs from SciPy's in what a likelihood needs: a height may be -inf, parameters differ in scale by any
factor, and a log scale has a plateau towards zero, on which a long step would be stranded.
"""

from collections.abc import Callable

import numpy as np

from pmc_smc.optimize.surface import ObjectiveSurface

type Function = Callable[[np.ndarray], float]

_ENOUGH = 1e-7  # The gain that a further step promises.
_MOST_STEPS, _MOST_RESTARTS = 400, 4
_SHORTER, _MOST_CUTS, _SUFFICIENT = 0.3, 10, 1e-4  # A step is cut until it gains this share of its promise.
_WIDEST_SCALE = 0.5  # In widths.
_LONGEST_STEP = 2.0  # On a transformed scale.
_WORTH_A_RESTART = 1e-3
_FAR_OUT, _RETREATS = 3.0, np.linspace(0.1, 1, 10)  # Distance from the initial point, and shares of it.
_MOST_RESCALINGS = 12  # Each changes a scale tenfold at most.
_NUDGE = 1e-2  # In scales, for differences of the gradient.
_FLATTEST = 1e-8  # A curvature, beside those along the axes, that differences can tell from zero.


def axis_scales(function: Function, position: np.ndarray, widest: np.ndarray) -> np.ndarray:
    """Along each axis, the distance over which the function bends by a half: a conditional sd."""
    height, scales = function(position), np.minimum(0.1 * (1 + np.abs(position)), widest)
    for axis, unit in enumerate(np.eye(len(position))):
        for _ in range(_MOST_RESCALINGS):
            step = scales[axis] * unit
            bend = abs(2 * height - function(position + step) - function(position - step))
            factor = np.clip((bend + 1e-300) ** -0.5, 0.1, 10)
            scales[axis] = min(factor * scales[axis], widest[axis])
            if 0.5 < factor < 2 or scales[axis] == widest[axis]:
                break
    return scales


def climb(surface: ObjectiveSurface, position: np.ndarray) -> tuple[np.ndarray, float]:
    """The top of the approximation that lies uphill of `position`, and its height."""
    height = surface.approximate(position)[0]
    for _ in range(_MOST_RESTARTS if np.isfinite(height) and len(position) else 0):
        before = height
        position, height, has_arrived = _bfgs(surface, position)
        retreated, higher = _retreat(surface, position, height)
        if higher < (height if has_arrived else before) + _WORTH_A_RESTART:
            break
        position, height = retreated, higher
    return position, height


def _scales(surface: ObjectiveSurface, position: np.ndarray) -> np.ndarray:
    return axis_scales(lambda point: surface.approximate(point)[0], position, _WIDEST_SCALE * surface.widths)


def _bfgs(surface: ObjectiveSurface, position: np.ndarray) -> tuple[np.ndarray, float, bool]:
    """The last result is whether no slope is left."""
    covariance, (height, slope) = np.diag(_scales(surface, position) ** 2), surface.approximate(position)
    for _ in range(_MOST_STEPS):
        step = covariance @ slope
        if not step @ slope > _ENOUGH:
            return position, height, True
        step /= max(1, np.abs(step * surface.is_transformed).max() / _LONGEST_STEP)
        for _ in range(_MOST_CUTS):
            reached, after = surface.approximate(position + step)
            if reached > height + _SUFFICIENT * (step @ slope):
                break
            step *= _SHORTER
        else:
            break
        position, height, before, slope = position + step, reached, slope, after
        if (bend := step @ (before - slope)) > 0:
            moved = covariance @ (before - slope) / bend
            covariance += np.outer(step, step) * (1 + moved @ (before - slope)) / bend
            covariance -= np.outer(moved, step) + np.outer(step, moved)
        else:  # The function is convex here, so longer steps are safe.
            covariance += 2 * np.outer(step, step) / (step @ before)
    return position, height, False


def _retreat(surface: ObjectiveSurface, position: np.ndarray, height: float) -> tuple[np.ndarray, float]:
    """Bring back each coordinate that has run far out, if that is higher."""
    gaps = (surface.initial - position) * surface.is_transformed
    for way in np.diag(gaps)[np.abs(gaps) > _FAR_OUT]:
        points = position + _RETREATS[:, None] * way
        heights = [surface.approximate(point)[0] for point in points]
        if max(heights) > height:
            position, height = points[np.argmax(heights)], max(heights)
    return position, height


def covariance_root(surface: ObjectiveSurface, position: np.ndarray) -> np.ndarray:
    """A square root of the inverse of minus the approximation's Hessian, with flat directions kept finite."""
    scales = _scales(surface, position)
    changes = [
        surface.approximate(position - step)[1] - surface.approximate(position + step)[1]
        for step in np.diag(_NUDGE * scales)
    ]
    curvature = np.reshape(changes, (len(scales),) * 2) * scales / (2 * _NUDGE)
    sizes, directions = np.linalg.eigh((curvature + curvature.T) / 2)
    return scales[:, None] * directions / np.sqrt(np.maximum(np.abs(sizes), _FLATTEST))

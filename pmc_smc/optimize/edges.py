"""Find where a maximum is no ordinary peak: on a boundary, or on a flat ridge.

A boundary lies at infinity on the unconstrained scale, so a parameter is on one if pushing it far out costs
nothing. A ridge may be curved, so it is tested by stepping along it and climbing back across it.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space

from pmc_smc.optimize.finishing import Peak, radius_for
from pmc_smc.optimize.surface import ObjectiveSurface

_FAR, _FURTHER = 12.0, 4.0  # Widths from the initial point, and at the least from the peak.
_LOOSE = 0.3  # A conditional sd, in widths. With a smaller one a parameter is surely not at its boundary.
BY_CHANCE = 2.0  # Standard errors.
_NO_LOSS, _HIDDEN_LOSS = (
    1e-3,
    0.2,
)  # In log-likelihood: what counts as none, and the most that noise may hide.
_REPEATS, _MOST_REPEATS = 8, 64
_PROBE = 3.0  # In radii. An ordinary peak then falls by many times the noise.
_FLAT_SHARE = 0.25  # Of that fall.
_INFLATED = 2.0  # An sd over the conditional sds. Along a ridge it is far larger.
_NEWTON_STEPS, _MOST_IN_VAIN = 3, 2


@dataclass(frozen=True)
class Edges:
    peak: Peak  # Pushed out to the boundaries, with all these directions held.
    boundaries: list[np.ndarray]
    flats: list[np.ndarray]  # Directions in which nothing changes.


def find_edges(surface: ObjectiveSurface, peak: Peak, directions: np.ndarray, noise: float) -> Edges:
    """Those of `directions` that are open. None are found if the `noise` could hide a real loss."""
    position, root = peak.position, peak.root
    boundaries, flats, widths = list[np.ndarray](), list[np.ndarray](), surface.widths

    repeats = max(_REPEATS, int(2 * (BY_CHANCE * noise / _HIDDEN_LOSS) ** 2))
    if repeats > _MOST_REPEATS:
        return Edges(peak, [], [])

    def height(point: np.ndarray, repeats: int = repeats) -> float:
        return surface.heights(np.tile(point, (repeats, 1))).mean()

    top = height(position)
    for way in directions:
        way = way / np.abs(way / widths).max()
        free = _complement([*boundaries, *flats], widths)
        is_held = np.linalg.norm(free.T @ (way / widths**2)) < 0.1
        if is_held or np.linalg.norm(np.linalg.lstsq(root, way)[0]) * _LOOSE > 1:
            continue
        out = ((position - surface.initial) / widths) @ (way / widths) / np.sum((way / widths) ** 2)
        ends = [position + sign * max(_FAR - sign * out, _FURTHER) * way for sign in (1, -1)]
        lowest = top - _NO_LOSS - BY_CHANCE * noise * np.sqrt(2 / repeats)
        opened = [
            end for end in ends if height(end, 1) > lowest - 2 * BY_CHANCE * noise and height(end) > lowest
        ]
        if len(opened) == 2:
            flats.append(way)
        elif opened:
            boundaries.append(way)
            position, top = opened[0], height(opened[0])
    if not boundaries and not flats:
        return Edges(peak, [], [])
    free = _complement([*boundaries, *flats], widths)
    root = free @ np.linalg.inv(np.linalg.qr(np.linalg.lstsq(root, free, rcond=0)[0], mode="r"))
    return Edges(replace(peak, position=position, root=root), boundaries, flats)


def _complement(held: list[np.ndarray], widths: np.ndarray) -> np.ndarray:
    return widths[:, None] * null_space(np.reshape(held, (-1, len(widths))) / widths)


def split_ridges(surface: ObjectiveSurface, peak: Peak, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """The columns of a root of the covariance: those that the data determine, and those along ridges."""
    if not peak.root.size:
        return peak.root, peak.root
    precisions = np.linalg.norm(np.linalg.pinv(peak.root, rtol=0), axis=0)
    _, inflations, turn = np.linalg.svd(precisions[:, None] * peak.root, full_matrices=False)
    root, is_flat = peak.root @ turn.T, np.zeros(len(inflations), bool)
    for column in np.flatnonzero(inflations > _INFLATED).tolist():
        is_flat[column] = _is_flat(surface, peak.position, root, column, noise)
        if column + 1 - is_flat.sum() == _MOST_IN_VAIN:
            break
    return root[:, ~is_flat], root[:, is_flat]


def _is_flat(
    surface: ObjectiveSurface, position: np.ndarray, root: np.ndarray, column: int, noise: float
) -> bool:
    radius, others = radius_for(noise), np.delete(root, column, axis=1).T
    fall = (_PROBE * radius) ** 2 / 2
    ends = position + _PROBE * radius * np.outer([1, -1], root[:, column])
    # Steps on slopes that are mostly noise would only lose height.
    is_quiet = len(others) * (noise / radius) ** 2 / 4 < _FLAT_SHARE * fall
    for end in ends:
        for _ in range(_NEWTON_STEPS * is_quiet):
            above, below = (surface.heights(end + sign * radius * others) for sign in (1, -1))
            end += np.nan_to_num((above - below) / (2 * radius), posinf=0, neginf=0) @ others
    heights = surface.heights(np.repeat([position, *ends], _REPEATS, axis=0))
    return heights[:_REPEATS].mean() - heights[_REPEATS:].mean() < _FLAT_SHARE * fall

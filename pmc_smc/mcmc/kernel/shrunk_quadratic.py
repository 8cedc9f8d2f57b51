"""Regress a quadratic on noisy heights, in coordinates z where it is expected to be -|z|^2 / 2:

    height = level + slope'z - z'(I + D)z / 2 + noise.

D has a normal prior about zero, whose scale and the noise's are estimated by restricted maximum likelihood.
So a few points correct the slope alone, and many correct the curvature too. The algebra is on the points'
kernel, whose size does not grow with the number of coefficients.
"""

from dataclasses import dataclass

import numpy as np

_RATIOS = np.logspace(-12, 4, 33)  # Of the noise's variance to that of D's entries.
_FEATURES_SHARE, _FLAT = 3.0, 1e-6  # Their prior variance beside D's, unless their squares sum to this.
_FAR_BELOW = 5.0  # Interquartile ranges. A lower height is raised to this, so that no square overflows.
_OUTLYING, _ROBUST_PASSES = 3.0, 4  # Residuals count up to so many sds: a filter's failures have no limit.


@dataclass(frozen=True)
class ShrunkQuadratic:
    level: float
    slope: np.ndarray
    curvature: np.ndarray  # I + D
    scatter: float  # The sd of the residuals: noise and misfit together.
    slope_error: float  # Standard errors of a typical entry.
    curvature_error: float
    loadings: np.ndarray  # Of the further features.


def fit_shrunk_quadratic(
    z: np.ndarray, heights: np.ndarray, features: np.ndarray | None = None
) -> ShrunkQuadratic:
    """`z` is (point, coordinate), with more points than coordinates. A few heights may be -inf.

    Further `features`, as (point, feature), get coefficients that are shrunk like D's entries.
    """
    (count, size), excess = z.shape, heights + (z**2).sum(axis=1) / 2
    low, offset, high = np.quantile(excess, [0.25, 0.5, 0.75], method="higher")
    excess = np.maximum(excess, low - _FAR_BELOW * (high - low))
    linear, kernel = np.column_stack([np.ones(count), z]), (z @ z.T) ** 2 / 4
    basis, inverse = np.linalg.qr(linear, mode="complete")[0][:, size + 1 :], np.linalg.pinv(linear)
    features = np.zeros((count, 0)) if features is None else features
    scale = _FEATURES_SHARE * np.trace(basis.T @ kernel @ basis) / (np.sum((basis.T @ features) ** 2) + _FLAT)
    kernel = kernel + scale * features @ features.T
    sizes, modes = np.linalg.eigh(basis.T @ kernel @ basis)
    sizes, modes, values = np.maximum(sizes, 0), basis @ modes, excess - offset
    totals = sizes + sizes.mean() * _RATIOS[:, None]
    for _ in range(_ROBUST_PASSES):
        parts = modes.T @ values
        scales = np.mean(parts**2 / totals, axis=1) + 1e-300
        best = np.argmin(np.log(scales) + np.log(totals).mean(axis=1))
        weights, ridge = modes @ (parts / totals[best]), sizes.mean() * _RATIOS[best]
        scatter, fitted = np.sqrt(scales[best] * ridge), values - ridge * weights
        coefficients = inverse @ (values - kernel @ weights)
        values = fitted + np.clip(excess - offset - fitted, -_OUTLYING * scatter, _OUTLYING * scatter)
    n_entries = size * (size + 1) / 2
    unknown = max(n_entries - np.sum(sizes / totals[best]), 0) / n_entries
    return ShrunkQuadratic(
        offset + coefficients[0],
        coefficients[1:],
        np.eye(size) - (z.T * weights) @ z / 2,
        scatter,
        scatter * np.sqrt(np.sum(inverse[1:] ** 2) / size),
        np.sqrt(scales[best] * unknown / 2),
        scale * weights @ features,
    )

"""Refit a basin's metric, step, length and correction to a round of the chain's own moves."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from pmc_smc.mcmc.leapfrog.proposal import Basin, Tried

QUARTER_TURN = np.pi / 2
_MOVES_PER_DIRECTION = 8  # With fewer, a covariance is mostly noise.
_PRIOR_MOVES = 3.0  # Imaginary ones that agree with the old metric.
_LONGEST = 4.0  # In quarter turns. A direction that is wider still waits for the next metric.
_STEP_CHANGES = np.geomspace(0.4, 2.0, 25)  # After one round.
_LONGEST_STEP = 0.9  # Past this, the error in the energy grows much faster than its square.
_MOST_STEPS = 128  # In a trajectory.
# An error that the swing does not show comes from kinks, which shorter steps mend, or from a rough gradient,
# which they do not. So it counts only up to this many swings, which lets it cut the step to about a third.
_MOST_UNEXPLAINED = 6.0
_TYPICAL_ERROR = 0.8, 1.28  # A quantile of the errors' sizes, and its value for a standard normal.
_RIDGES = np.geomspace(1e-3, 1e2, 11)  # Times the number of moves.
_OUTLYING = 5.0  # Median deviations, at which the estimate's gap from the approximation is clipped.


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T


def refit_metric(basin: Basin, tried: Sequence[Tried]) -> Basin:
    """The metric M with M Cov(gradient) M = Cov(point), which is exact for a Gaussian from any few states.

    Under the right metric a Gaussian's whitened gradient is minus its whitened point. So the metric changes
    only in the directions where they differ most, and in no more of them than the states can show.
    """
    states = np.array([move.start[:2] for move in tried if np.isfinite(move.start.gradient).all()])
    if len(states) < _MOVES_PER_DIRECTION:
        return basin
    mean, slope = states.mean(axis=0)
    points, slopes = (states[:, 0] - mean) @ basin.whitening.T, (states[:, 1] - slope) @ basin.root
    axes = np.linalg.svd(points + slopes, full_matrices=False)[2][: len(states) // _MOVES_PER_DIRECTION]
    spread, bend = (
        (each.T @ each + _PRIOR_MOVES * np.eye(len(axes))) for each in (points @ axes.T, slopes @ axes.T)
    )
    half = _power(bend, 0.5)
    metric = np.linalg.solve(half, np.linalg.solve(half, _power(half @ spread @ half, 0.5)).T)
    root = basin.root + basin.root @ axes.T @ (_power(metric, 0.5) - np.eye(len(axes))) @ axes
    # A triangular root matches like coordinates when a jump maps one basin onto another.
    root = np.linalg.qr(root.T, mode="r").T
    root *= np.sign(root.diagonal())
    # The widest coordinate needs a quarter turn. The largest of many sds is too large by chance.
    widths = states[:, 0].std(axis=0) / np.linalg.norm(root, axis=1)
    widths /= 1 + np.sqrt(np.log(len(root)) / len(states))
    length = QUARTER_TURN * float(np.clip(widths.max(), 1, _LONGEST))
    centre = mean + root @ ((slope + basin.correction) @ root)
    return replace(basin, centre=centre, root=root, length=length)


def refit_step(basin: Basin, tried: Sequence[Tried], gradient_share: float) -> Basin:
    """The step that makes an effective draw cheapest, where gradients were this share of a move's cost.

    The error in the energy has an sd s that goes as the step's square, and 2 Phi(-s / 2) of moves pass it.
    """
    errors, swings = np.array([(move.energy_error, move.swing) for move in tried if move.swing >= 0]).T
    level, if_normal = _TYPICAL_ERROR
    sd = np.quantile(np.fmin(errors, _MOST_UNEXPLAINED * swings), level) / if_normal
    accepted = 2 * ndtr(-sd * _STEP_CHANGES**2 / 2)
    costs = gradient_share / _STEP_CHANGES + 1 - gradient_share
    step = basin.step * _STEP_CHANGES[np.argmax(accepted / (2 - accepted) / costs)]
    return replace(basin, step=float(np.clip(step, basin.length / _MOST_STEPS, _LONGEST_STEP)))


def refit_correction(basin: Basin, tried: Sequence[Tried], estimates: np.ndarray) -> Basin:
    """Regress the filter's `estimates`, less the approximation, on the points that the moves proposed.

    The ridge is the one that best predicts each move from the others. It may be infinite.
    """
    gaps = estimates - [move.loglik for move in tried]
    if (is_known := np.isfinite(gaps)).sum() < _MOVES_PER_DIRECTION:
        return basin
    points = np.array([move.end for move in tried])[is_known]
    gaps = gaps[is_known] - np.median(gaps[is_known])
    bound = _OUTLYING * np.median(np.abs(gaps))
    gaps = np.clip(gaps, -bound, bound)
    gaps -= gaps.mean()
    left, sizes, right = np.linalg.svd(
        (points - points.mean(axis=0)) @ basin.whitening.T, full_matrices=False
    )
    ridges = np.append(len(gaps) * _RIDGES, np.inf)[:, None]
    kept, along = sizes**2 / (sizes**2 + ridges), gaps @ left
    left_out = (gaps - (kept * along) @ left.T) / (1 - 1 / len(gaps) - kept @ (left**2).T)
    ridge = ridges[np.argmin((left_out**2).sum(axis=1))]
    return replace(basin, correction=(sizes / (sizes**2 + ridge) * along) @ right @ basin.whitening)

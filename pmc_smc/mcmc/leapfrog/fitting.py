"""Refit a basin's metric, step, length and correction to a round of the chain's own moves."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from pmc_smc.mcmc.leapfrog.proposal import Basin, Tried
from pmc_smc.mcmc.settings.leapfrog import Leaping, Refitting


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.abs(values) ** exponent @ vectors.T


def refit_metric(basin: Basin, visited: np.ndarray, gradients: np.ndarray) -> Basin:
    """The metric M with M Cov(gradient) M = Cov(point), which is exact for a Gaussian from any few states.

    Under the right metric a Gaussian's whitened gradient is minus its whitened point. So the metric changes
    only in the directions where they differ most, and in no more of them than the states can show.
    """
    mean, slope = visited.mean(axis=0), gradients.mean(axis=0)
    points, slopes = (visited - mean) @ basin.whitening.T, (gradients - slope) @ basin.root
    slopes = np.clip(slopes, -Refitting.steepest, Refitting.steepest)
    axes = np.linalg.svd(points + slopes, full_matrices=False)[2][
        : len(points) // Refitting.moves_per_direction
    ]
    spread, bend = (
        (each.T @ each + Refitting.prior_moves * np.eye(len(axes)))
        for each in (points @ axes.T, slopes @ axes.T)
    )
    half = _power(bend, 0.5)
    metric = np.linalg.solve(half, np.linalg.solve(half, _power(half @ spread @ half, 0.5)).T)
    root = basin.root + basin.root @ axes.T @ (_power(metric, 0.5) - np.eye(len(axes))) @ axes
    centre = mean + root @ ((slope + basin.correction) @ root)
    root, width = _widened(root, visited - mean, gradients - slope)
    # A triangular root matches like coordinates when a jump maps one basin onto another.
    root = np.linalg.qr(root.T, mode="r").T
    root *= np.sign(root.diagonal())
    return replace(basin, centre=centre, root=root, length=Refitting.usual_length * width)


def _widened(root: np.ndarray, points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, float]:
    """Stretch the metric along coordinates that are wider than it, as those with heavy tails are.

    Also gives the factor by which one is wider still. The points and the gradients are centred.
    """
    variances = (root**2).sum(axis=1)
    # By Stein's identity the mean of a pull is the metric's variance. It shares the noise of the points'
    # own, so that no coordinate looks wide by chance.
    pulls = np.maximum(-(points * (gradients @ root @ root.T)).mean(axis=0), Refitting.least_pull * variances)
    widths = np.sqrt(points.var(axis=0) / pulls)
    for i in np.flatnonzero(widths > Refitting.stretches[0]):
        axis = root[i] / (sd := np.linalg.norm(root[i]))
        wanted = min(widths[i], Refitting.stretches[1]) * np.sqrt(variances[i])
        root = root + max(wanted / sd - 1, 0) * np.outer(root @ axis, axis)
    return root, float(np.clip(widths.max() / Refitting.stretches[1], 1, Refitting.longest))


def _errors(basin: Basin, move: Tried) -> tuple[float, float]:
    """The error in the energy, and the swing. Where the usual step failed, both count as large."""
    if move.split > 1:
        return Leaping.widest_swing, Leaping.widest_swing
    gain = move.end.log_density - move.start.log_density
    return abs(gain + basin.correction @ (move.end.point - move.start.point) + move.log_ratio), move.swing


def refit_step(basin: Basin, tried: Sequence[Tried], gradient_share: float) -> Basin:
    """The step that makes an effective draw cheapest, where gradients were this share of a move's cost.

    The error in the energy has an sd s that goes as the step's square, and 2 Phi(-s / 2) of moves pass it.
    """
    if not (travelled := [move for move in tried if move.split]):
        return basin
    errors, swings = np.array([_errors(basin, move) for move in travelled]).T
    level, if_normal = Refitting.typical_error
    sd = np.quantile(np.fmin(errors, Refitting.most_unexplained * swings), level) / if_normal
    accepted = 2 * ndtr(-sd * Refitting.step_changes**2 / 2)
    correlations = 1 - accepted * (1 - Refitting.correlation)
    costs = gradient_share / Refitting.step_changes + 1 - gradient_share
    step = basin.step * Refitting.step_changes[np.argmax((1 - correlations) / (1 + correlations) / costs)]
    return replace(
        basin, step=float(np.clip(step, basin.length / Refitting.most_steps, Refitting.longest_step))
    )


def refit_correction(basin: Basin, tried: Sequence[Tried], estimates: np.ndarray) -> Basin:
    """Regress the filter's `estimates`, less the approximation, on the points that the moves proposed.

    The ridge is the one that best predicts each move from the others. It may be infinite.
    """
    gaps = estimates - [move.end.loglik for move in tried]
    if (is_known := np.isfinite(gaps)).sum() < Refitting.moves_per_direction:
        return basin
    points = np.array([move.end.point for move in tried])[is_known]
    gaps = gaps[is_known] - np.median(gaps[is_known])
    bound = Refitting.outlying * np.median(np.abs(gaps))
    gaps = np.clip(gaps, -bound, bound)
    gaps -= gaps.mean()
    left, sizes, right = np.linalg.svd(
        (points - points.mean(axis=0)) @ basin.whitening.T, full_matrices=False
    )
    ridges = np.append(len(gaps) * Refitting.ridges, np.inf)[:, None]
    kept, along = sizes**2 / (sizes**2 + ridges), gaps @ left
    left_out = (gaps - (kept * along) @ left.T) / (1 - 1 / len(gaps) - kept @ (left**2).T)
    ridge = ridges[np.argmin((left_out**2).sum(axis=1))]
    return replace(basin, correction=(sizes / (sizes**2 + ridge) * along) @ right @ basin.whitening)

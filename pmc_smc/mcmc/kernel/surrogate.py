"""Regress a polynomial on the log-likelihood estimates of warm-up. `loop/delayed_acceptance.py` evaluates it.

Each estimate tells the height of the density, not only that a point was visited, so this needs far fewer
filter runs than a sample covariance does. Each coordinate is first warped by (exp(rate x) - 1) / rate,
which straightens the ridge and the flat tail that a scale near zero has on the log scale.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.mcmc.kernel.proposals import n_coefficients
from pmc_smc.mcmc.loop.delayed_acceptance import LARGEST_EXPONENT
from pmc_smc.mcmc.settings.fitting import Regressing


@dataclass(frozen=True)
class Surrogate:
    centre: np.ndarray
    rates: np.ndarray
    shift: np.ndarray
    whitening: np.ndarray
    parents: np.ndarray  # Each term is an earlier one times the whitened coordinate in `factors`.
    factors: np.ndarray
    coefficients: np.ndarray
    radius: float  # Of the ball, in whitened coordinates, where the polynomial is trusted.
    lowest: float = -1.5  # The bounds on log s - log q.
    highest: float = 2.5

    def lowered(self, amount: float) -> Surrogate:
        return replace(self, coefficients=np.append(self.coefficients[0] - amount, self.coefficients[1:]))


@functools.cache
def _monomials(size: int, degree: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parent, factor and degree of each term, in order of degree."""
    terms = [(0, 0, 0)]
    for parent, (_, first, below) in enumerate(terms):
        terms += [(parent, factor, below + 1) for factor in range(first, size) if below < degree]
    parents, factors, degrees = np.array(terms).T.copy()
    return parents, factors, degrees


def _design(white: np.ndarray, degree: int) -> np.ndarray:
    """(term, point), from (coordinate, point)."""
    parents, factors, _ = _monomials(len(white), degree)
    design, first = np.ones((len(parents), white.shape[1])), 1
    for power in range(1, degree + 1):
        level = slice(first, first := math.comb(len(white) + power, power))
        design[level] = design[parents[level]] * white[factors[level]]
    return design


def _warped(centred: np.ndarray, rates: np.ndarray) -> np.ndarray:
    return np.expm1(np.minimum(rates[:, None] * centred, LARGEST_EXPONENT)) / rates[:, None]


def _whitener(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean of (coordinate, point), and the inverse of a root of the covariance."""
    mean = values @ weights / weights.sum()
    centred = values - mean[:, None]
    covariance = (centred * weights) @ centred.T / weights.sum()
    return mean, np.linalg.inv(np.linalg.cholesky(covariance + np.diag(1e-10 * covariance.diagonal())))


def _least_squares(
    design: np.ndarray, weights: np.ndarray, values: np.ndarray, ridge: np.ndarray
) -> np.ndarray:
    weighted = design * weights
    return np.linalg.solve(weighted @ design.T + np.diag(ridge), weighted @ values)


def _fit_warps(standard: np.ndarray, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Gauss-Newton steps on the rates, towards those under which a quadratic fits best."""
    size, least = len(standard), np.inf
    best = rates = np.full(size, Regressing.weakest_warp)
    parents, factors, _ = _monomials(size, 2)
    for remaining in range(Regressing.warp_passes, -1, -1):
        warped = _warped(standard, rates)
        mean, whitening = _whitener(warped, weights)
        white = whitening @ (warped - mean[:, None])
        design, ridge = _design(white, 2), np.full(len(parents), 1e-6)
        coefficients = _least_squares(design, weights, values, ridge)
        residuals = values - coefficients @ design
        if not (misfit := weights @ residuals**2) < least:
            rates = _bounded((rates + best) / 2)
            continue
        settled, best, least = misfit > Regressing.settled_warp * least, rates, misfit
        if settled or not remaining:
            break
        half = np.zeros((size, size))
        half[parents[1 + size :] - 1, factors[1 + size :]] = coefficients[1 + size :]
        slopes = whitening.T @ (coefficients[1 : 1 + size, None] + (half + half.T) @ white)
        bends = slopes * (standard * (1 + rates[:, None] * warped) - warped) / rates[:, None]
        ridge = np.append(ridge, np.full(size, 1e-6 + 4 * misfit / weights.sum()))
        step = _least_squares(np.vstack([design, bends]), weights, residuals, ridge)[-size:]
        rates = _bounded(rates + np.clip(step, -Regressing.longest_warp_step, Regressing.longest_warp_step))
    return best


def _bounded(rates: np.ndarray) -> np.ndarray:
    return np.copysign(np.clip(np.abs(rates), Regressing.weakest_warp, Regressing.strongest_warp), rates)


def _fit_polynomial(
    white: np.ndarray, weights: np.ndarray, values: np.ndarray, degree: int
) -> tuple[np.ndarray, np.ndarray]:
    """Ridge regression, shrinking the terms past the quadratic as far as the evidence asks.
    Gives the coefficients, and each point's fitted value when that point is left out.

    It fits the mean of exp(value), which is the likelihood itself. That also makes a point above the
    surrogate, where a chain would stick, count for more than one below it.
    """
    design, degrees = _design(white, degree), _monomials(len(white), degree)[2]
    weighted, higher = design * weights, degrees > 2
    gram, spreads = weighted @ design.T, np.where(higher, Regressing.decay ** (degrees - 3.0), 1e3)
    working, noise, scale = values, Regressing.first_guess, Regressing.first_guess
    for _ in range(Regressing.scoring_passes):
        inverse = np.linalg.inv(gram + np.diag(noise / (np.where(higher, scale, 1) * spreads) ** 2))
        coefficients = inverse @ (weighted @ working)
        fitted, used = coefficients @ design, (inverse * gram).sum(axis=1)
        freedom = max(weights.sum() - used.sum(), Regressing.least_freedom * weights.sum())
        noise = 1e-4 + weights @ (values - fitted) ** 2 / freedom
        scale = np.sqrt((1e-3 + np.sum((coefficients / spreads)[higher] ** 2)) / (1 + used[higher].sum()))
        # Under much noise the mean of exp(value) would rest on a point or two.
        sharpness = min(1.0, Regressing.sharpest / np.sqrt(noise))
        working = (
            fitted
            + np.expm1(np.minimum(sharpness * (values - fitted), Regressing.highest_excess)) / sharpness
        )
    leverages = np.minimum(((inverse @ design) * weighted).sum(axis=0), Regressing.most_leverage)
    return coefficients, fitted - (working - fitted) * leverages / (1 - leverages)


def fit_surrogate(
    points: np.ndarray, log_densities: np.ndarray, values: np.ndarray, masses: np.ndarray
) -> tuple[Surrogate, np.ndarray] | None:
    """Fit `values`, the part of the log densities that is not known, given the posterior's `masses`.

    Also gives the fitted log density at each point when that point is left out.
    None if too few points lie near the top.
    """
    size, likely = points.shape[1], masses > 0
    top = np.average(log_densities[likely], weights=masses[likely]) + size / 2
    depth = size / 2 + 2 * np.sqrt(size) + 2  # Down to here lies 99.7% of a Gaussian.
    drops = np.maximum(top - log_densities, 0) / depth
    kept = drops < Regressing.deepest
    if (weights := 1 / (1 + drops[kept] ** 2) ** 2).sum() < 2 * n_coefficients(size):
        return None
    centre, base = weights @ points[kept] / weights.sum(), np.median(values[kept])
    sds = np.sqrt(weights @ (points[kept] - centre) ** 2 / weights.sum())
    standard, values = ((points - centre) / sds).T, values - base
    affordable = min(Regressing.most_terms, Regressing.terms_per_point * weights.sum())
    degree = 2 + sum(math.comb(size + d, d) <= affordable for d in range(3, Regressing.highest_degree + 1))

    rates = _fit_warps(standard[:, kept], weights, values[kept])
    warped = _warped(standard, rates)
    shift, whitening = _whitener(warped[:, kept], weights)
    white, radius = whitening @ (warped - shift[:, None]), np.sqrt(size) + Regressing.reach
    reaches = np.linalg.norm(white, axis=0) / radius
    weights /= 1 + np.minimum(reaches[kept], 1e3) ** Regressing.edge_power
    coefficients, unseen = _fit_polynomial(white[:, kept], weights, values[kept], degree)
    beyond = np.maximum(reaches, 1)
    fitted = coefficients[0] + beyond**2 * (coefficients[1:] @ _design(white / beyond, degree)[1:])
    fitted[kept] = np.where(reaches[kept] < 1, unseen, fitted[kept])
    fitted += np.subtract(log_densities, values, where=np.isfinite(values), out=np.full(len(kept), -np.inf))
    coefficients[0] += base
    warp = centre, rates / sds, shift * sds, whitening / sds
    return Surrogate(*warp, *_monomials(size, degree)[:2], coefficients, radius), fitted

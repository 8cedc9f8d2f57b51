"""The exact filters as programs for the filter loop, which PMH and SMC2 run.

One particle holds the whole filtering distribution: a mean and the lower triangle of a covariance, or a
probability for each state. It needs no noise, and its weight is the exact predictive density.

After a diffuse start it also holds how the mean responds to the flat entries b of x_0, and the triangle
[R, z] of the regression for b, as in `exact/diffuse.py`. A value that fills an empty row of R is used up.
"""

from typing import NamedTuple

import numpy as np

from pmc_smc.exact.diffuse_span import CANCELLED
from pmc_smc.filters.programs.plain import assemble, moving
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.maths import rarely
from pmc_smc.model.description import Description, leaves, observed_leaves
from pmc_smc.model.structure import FiniteSystem, LinearSystem
from pmc_smc.symbolic.expr import ZERO, Expr, Source, as_expr, exp, fold, log, sqrt, total, where
from pmc_smc.symbolic.matrices import (
    as_array,
    cholesky,
    dot,
    elementwise,
    factorise,
    identity,
    inverse,
    normal_logpdf,
    product,
    solve_triangular,
    symmetric,
    without_missing,
)

_FAINT = 50.0  # A gap in log density. Up to here, scaling by the higher one wastes little of a float's range.


class Update(NamedTuple):
    """A belief at the start, and one step of it from the `STATE` leaves."""

    start: np.ndarray
    moved: np.ndarray
    log_weight: Expr
    innovations: (
        np.ndarray
    )  # Of a proper Gaussian: independent ones, in rows of value, variance and whether seen.


class _Reading(NamedTuple):
    """`value` = C x + N(0, R), in the components that are `seen`."""

    C: np.ndarray
    R: np.ndarray
    value: np.ndarray
    seen: np.ndarray

    def part(self, components: np.ndarray) -> _Reading:
        C, R, value, seen = (each[components] for each in self)
        return _Reading(C, R[:, components], value, seen)


def exact_program(model: Description, system: LinearSystem | FiniteSystem) -> Program:
    update = exact_update(model, system)
    return assemble(model, {"start": moving(update.start), "move": moving(update.moved, update.log_weight)})


def exact_update(model: Description, system: LinearSystem | FiniteSystem, may_pool: bool = False) -> Update:
    """If it `may_pool` the readings of a scalar state, none of their variances may turn out zero."""
    if isinstance(system, FiniteSystem):
        return Update(system.p0, *_forward_step(system), np.empty((0, 3)))
    if model.diffuse:
        start = _diffuse_start(system, model.diffuse)
        return Update(start, *_diffuse_step(system, len(model.diffuse)), np.empty((0, 3)))
    (mean, covariance), readings, log_weight = _predicted(system), [_reading(system)], ZERO
    n_observed, size = system.C.shape
    # Components with independent errors come one at a time, so the cost is linear in their number.
    if all(entry is ZERO for entry in system.R[np.tril_indices(n_observed, -1)]):
        if may_pool and size == 1 < n_observed and ZERO not in list(system.R.diagonal()):
            readings[0], log_weight = _pooled(readings[0])
        readings = [readings[0].part(np.array([i])) for i in range(len(readings[0].seen))]
    innovations = list[tuple]()
    for reading in readings:
        mean, covariance, residual, spread, _ = _updated(mean, covariance, reading)
        log_weight = log_weight + normal_logpdf(residual, spread, reading.seen)
        lower, variances, _ = factorise(without_missing(spread, reading.seen))
        innovations += zip(solve_triangular(lower, residual), variances, reading.seen, strict=True)
    start = _packed(system.m0, system.P0)
    return Update(start, _packed(mean, covariance), log_weight, as_array(innovations))


def _reading(system: LinearSystem) -> _Reading:
    observed, seen = observed_leaves(len(system.C))
    return _Reading(system.C, system.R, observed - system.d, seen)


def _pooled(reading: _Reading) -> tuple[_Reading, Expr]:
    """The least-squares estimate of a scalar state as one reading, and the log density of the rest."""
    slopes, R, value, seen = reading.C[:, 0], *reading[1:]
    weights = elementwise(where, seen, slopes / R.diagonal(), 0)
    precision = dot(weights, slopes)
    variance = where(precision > 0, 1 / precision, 0)
    estimate = dot(weights, value) * variance
    rest = normal_logpdf(value - slopes * estimate, R, seen)
    pooled = _Reading(identity(1), as_array([[variance]]), as_array([estimate]), as_array([precision > 0]))
    return pooled, rest + where(precision > 0, 0.5 * log(2 * np.pi * variance), 0)


def unpack_gaussian(flat: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance that lie along the last axis of `flat`."""
    places = np.zeros((size, size), int)
    places[np.tril_indices(size)] = np.arange(size, _packed_size(size))
    return flat[..., :size], flat[..., symmetric(places)]


def unpack_regression(flat: np.ndarray, size: int, n_flat: int) -> tuple[np.ndarray, np.ndarray]:
    """The responses, as (entry of b, state), and the triangle [R, z], which follow the Gaussian in `flat`."""
    responses, packed = np.split(flat[..., _packed_size(size) :], [n_flat * size], axis=-1)
    triangle = np.zeros_like(packed, shape=(*flat.shape[:-1], n_flat, n_flat + 1))
    triangle[..., *np.triu_indices(n_flat, m=n_flat + 1)] = packed
    return responses.reshape(*flat.shape[:-1], n_flat, size), triangle


def _packed_size(size: int) -> int:
    return size * (size + 3) // 2


def _packed(mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return np.concatenate([mean, covariance[np.tril_indices(len(mean))]])


def _predicted(system: LinearSystem) -> tuple[np.ndarray, np.ndarray]:
    A, size = system.A, len(system.m0)
    mean, covariance = unpack_gaussian(leaves(Source.STATE, _packed_size(size)), size)
    return product(A, mean) + system.c, symmetric(product(product(A, covariance), A.T) + system.Q)


def _updated(mean: np.ndarray, covariance: np.ndarray, reading: _Reading) -> tuple[np.ndarray, ...]:
    """The mean and covariance given a reading; then its innovation, that one's covariance, and the gain."""
    C, R, value, seen = reading
    residual = elementwise(where, seen, value - product(C, mean), 0)
    cross = product(covariance, C.T)
    spread = symmetric(product(C, cross) + R)
    gain = product(elementwise(where, seen, cross, 0), inverse(without_missing(spread, seen)))
    # Joseph's form, (I - K C) P (I - K C)' + K R K', which keeps its digits after a diffuse start.
    shrunk = covariance - product(gain, cross.T)
    covariance = shrunk - product(product(shrunk, C.T) - product(gain, R), gain.T)
    return mean + product(gain, residual), symmetric(covariance), residual, spread, gain


def _diffuse_start(system: LinearSystem, flat: tuple[int, ...]) -> np.ndarray:
    # Flat plus anything is flat. This keeps an innovation random where only b would make it so.
    noises, covariance = (*system.Q.diagonal(), *system.R.diagonal()), system.P0.copy()
    covariance[flat, flat] = total(noise for noise in noises if noise.sources <= {Source.PARAMETER})
    responses, triangle = identity(len(covariance))[list(flat)], np.zeros(_packed_size(len(flat)))
    return as_array([*_packed(system.m0, covariance), *responses.flat, *triangle])


def _diffuse_step(system: LinearSystem, n_flat: int) -> tuple[np.ndarray, Expr]:
    n_observed, size = system.C.shape
    *moved, residual, spread, gain = _updated(*_predicted(system), _reading(system))
    held = leaves(Source.STATE, _packed_size(size) + n_flat * size + _packed_size(n_flat))
    (responses, triangle), seen = unpack_regression(held, size, n_flat), observed_leaves(n_observed)[1]
    responses = _sums(system.A[None] * responses[:, None])
    slopes = elementwise(where, seen, -_sums(system.C[None] * responses[:, None]), 0)
    responses = _sums(np.concatenate([responses[..., None], gain[None] * slopes[:, None]], axis=2))
    # Each innovation given those before it, scaled to unit variance, is one line of the regression.
    root, lines, log_weights = cholesky(without_missing(spread, seen)), list[np.ndarray](), []
    for i, line in enumerate(np.column_stack([slopes.T, residual])):
        earlier = (-root[i, j] * other for j, other in enumerate(lines))
        lines.append(_sums(np.column_stack([line, *earlier])) / root[i, i])
        log_density = _rotate_in(triangle, lines[-1].copy(), root[i, i])
        log_weights.append(where(seen[i], log_density, 0))
    packed = triangle[np.triu_indices(n_flat, m=n_flat + 1)]
    return as_array([*_packed(*moved), *responses.flat, *packed]), total(log_weights)


def _rotate_in(triangle: np.ndarray, line: np.ndarray, sd: Expr) -> Expr:
    """Add a line by Givens rotations. Gives its value's log density, or zero if the value is used up."""
    shrinkage = as_expr(1)
    for k, row in enumerate(triangle):
        length = sqrt(row[k] * row[k] + line[k] * line[k])
        cos, sin = where(length > 0, row[k] / length, 1), where(length > 0, line[k] / length, 0)
        rotated = cos * row[k:] + sin * line[k:]
        line[k:], row[k:] = _sums(np.column_stack([cos * line[k:], -sin * row[k:]])), rotated
        shrinkage = shrinkage * cos
    return where(shrinkage > 0, log(shrinkage / (np.sqrt(2 * np.pi) * sd)) - 0.5 * line[-1] * line[-1], 0)


def _sums(terms: np.ndarray) -> np.ndarray:
    """Along the last axis, with exact zeros where the terms cancel, since zeros decide what is used up."""
    sums = np.empty(terms.shape[:-1], object)
    for index in np.ndindex(sums.shape):
        parts = [term for term in as_array(terms[index]) if term is not ZERO]
        sums[index] = whole = total(parts)
        if len(parts) > 1:
            sums[index] = where(abs(whole) <= CANCELLED * total(map(abs, parts)), 0, whole)
    return sums


def _forward_step(system: FiniteSystem) -> tuple[np.ndarray, Expr]:
    predicted = product(leaves(Source.STATE, len(system.p0)), system.P)
    heights = [
        where(p > 0, height, -np.inf) for p, height in zip(predicted, system.log_emission, strict=True)
    ]
    # The highest density is the same in all lanes, so to scale by it is cheap. But it may be out of reach.
    highest, reachable = fold("maximum", system.log_emission, 0), fold("maximum", heights, 0)
    is_faint = reachable < highest - _FAINT
    joint = [
        p * rarely(is_faint, exp(height - reachable), exp(emission - highest))
        for p, height, emission in zip(predicted, heights, system.log_emission, strict=True)
    ]
    peak = where(is_faint, reachable, highest)
    mass = total(joint)
    return as_array([share * (1 / mass) for share in joint]), peak + log(mass)

"""The exact filters as programs for the filter loop, which PMH and SMC2 run.

One particle holds the whole filtering distribution: a mean and the lower triangle of a covariance, or a
probability for each state. It needs no noise, and its weight is the exact predictive density.

After a diffuse start it also holds how the mean responds to the flat entries b of x_0, and the triangle
[R, z] of the regression for b, as in `exact/diffuse.py`. A value that fills an empty row of R is used up.
"""

import numpy as np

from pmc_smc.exact.diffuse_span import CANCELLED
from pmc_smc.filters.programs.plain import assemble, moving
from pmc_smc.machine.program import Program
from pmc_smc.model.description import Description, leaves, observed_leaves
from pmc_smc.model.structure import FiniteSystem, LinearSystem
from pmc_smc.symbolic.expr import ZERO, Expr, Source, as_expr, exp, fold, log, sqrt, total, where
from pmc_smc.symbolic.matrices import (
    as_array,
    cholesky,
    elementwise,
    identity,
    inverse,
    normal_logpdf,
    product,
    symmetric,
    without_missing,
)


def exact_program(model: Description, system: LinearSystem | FiniteSystem) -> Program:
    start, *step = exact_step(model, system)
    return assemble(model, {"start": moving(start), "move": moving(*step)})


def exact_step(
    model: Description, system: LinearSystem | FiniteSystem
) -> tuple[np.ndarray, np.ndarray, Expr]:
    """The belief at the start, its update from the `STATE` leaves, and the log predictive density."""
    if isinstance(system, FiniteSystem):
        return system.p0, *_forward_step(system)
    if model.diffuse:
        return _diffuse_start(system, model.diffuse), *_diffuse_step(system, len(model.diffuse))
    (mean, covariance), seen, log_weights = _predicted(system), observed_leaves(len(system.C))[1], []
    # Components with independent errors come one at a time, so the cost is linear in their number.
    everything = np.arange(len(seen))
    are_independent = all(entry is ZERO for entry in system.R[np.tril_indices(len(seen), -1)])
    for block in everything[:, None] if are_independent else [everything]:
        mean, covariance, residual, spread, _ = _updated(system, mean, covariance, block)
        log_weights.append(normal_logpdf(residual, spread, seen[block]))
    return _packed(system.m0, system.P0), _packed(mean, covariance), total(log_weights)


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


def _updated(
    system: LinearSystem, mean: np.ndarray, covariance: np.ndarray, components: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The mean and covariance given some components; then their innovation, its covariance and the gain."""
    C, R = system.C[components], system.R[np.ix_(components, components)]
    observed, seen = (each[components] for each in observed_leaves(len(system.C)))
    residual = elementwise(where, seen, observed - product(C, mean) - system.d[components], 0)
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
    *moved, residual, spread, gain = _updated(system, *_predicted(system), np.arange(n_observed))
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
    peak = fold("maximum", heights, 0)
    joint = [p * exp(height - peak) for p, height in zip(predicted, heights, strict=True)]
    mass = total(joint)
    return as_array([share * (1 / mass) for share in joint]), peak + log(mass)

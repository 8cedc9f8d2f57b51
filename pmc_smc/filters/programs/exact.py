"""The exact filters as programs for the filter loop, for learners that stop and resume them.

One particle holds the whole filtering distribution: a mean and the lower triangle of a covariance, or a
probability for each state. It needs no noise, and its weight is the exact predictive density.
"""

import numpy as np

from pmc_smc.filters.programs.plain import assemble, moving
from pmc_smc.machine.program import Program
from pmc_smc.model.description import Description, leaves, observed_leaves
from pmc_smc.model.structure import FiniteSystem, LinearSystem
from pmc_smc.symbolic.expr import Expr, Source, exp, fold, log, total, where
from pmc_smc.symbolic.matrices import (
    as_array,
    elementwise,
    inverse,
    normal_logpdf,
    product,
    symmetric,
    without_missing,
)


def exact_program(model: Description, system: LinearSystem | FiniteSystem) -> Program:
    if isinstance(system, FiniteSystem):
        start, step = system.p0, _forward_step(system)
    else:
        start, step = _packed(system.m0, system.P0), _kalman_step(system)
    return assemble(model, {"start": moving(start), "move": moving(*step)})


def unpack_gaussian(flat: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance that lie along the last axis of `flat`."""
    places = np.zeros((size, size), int)
    places[np.tril_indices(size)] = np.arange(size, flat.shape[-1])
    return flat[..., :size], flat[..., symmetric(places)]


def _packed(mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return np.concatenate([mean, covariance[np.tril_indices(len(mean))]])


def _kalman_step(system: LinearSystem) -> tuple[np.ndarray, Expr]:
    A, C, R, size = system.A, system.C, system.R, len(system.m0)
    mean, covariance = unpack_gaussian(leaves(Source.STATE, size * (size + 3) // 2), size)
    mean, covariance = product(A, mean) + system.c, symmetric(product(product(A, covariance), A.T) + system.Q)
    observed, seen = observed_leaves(len(C))
    residual = elementwise(where, seen, observed - product(C, mean) - system.d, 0)
    cross = product(covariance, C.T)
    spread = symmetric(product(C, cross) + R)
    gain = product(elementwise(where, seen, cross, 0), inverse(without_missing(spread, seen)))
    # Joseph's form, (I - K C) P (I - K C)' + K R K', which keeps its digits after a diffuse start.
    shrunk = covariance - product(gain, cross.T)
    covariance = shrunk - product(product(shrunk, C.T) - product(gain, R), gain.T)
    return _packed(mean + product(gain, residual), covariance), normal_logpdf(residual, spread, seen)


def _forward_step(system: FiniteSystem) -> tuple[np.ndarray, Expr]:
    predicted = product(leaves(Source.STATE, len(system.p0)), system.P)
    heights = [
        where(p > 0, height, -np.inf) for p, height in zip(predicted, system.log_emission, strict=True)
    ]
    peak = fold("maximum", heights, 0)
    joint = [p * exp(height - peak) for p, height in zip(predicted, heights, strict=True)]
    mass = total(joint)
    return as_array([share / mass for share in joint]), peak + log(mass)

"""One evaluation of an `ApproximateTarget` in compiled code: its inputs, its solvers, and the way back."""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from pmc_smc.machine.callbacks import make_call
from pmc_smc.machine.jit import helper
from pmc_smc.machine.memory import fields
from pmc_smc.machine.simd.intrinsics import call, floats, integers, record_at


class Depth(IntEnum):
    """How much to work out. Each includes those before it."""

    NOTHING = 0
    PRIOR = 1
    LIKELIHOOD = 2
    GRADIENT = 3


# One likelihood. Its input i lies at `places[i]` in the target's output, and goes to the address `slots[i]`.
# `logliks` holds the address of each series' log-likelihood.
TERM = np.dtype(
    fields("solve jobs n_series shares_covariates n_inputs")
    + fields("places slots logliks", points_to="i8")
    + fields("slopes", points_to=float)
)
FUNCTION, PULLBACK, EXACT = range(3)  # An evaluation's `calls`.
# `exact` is the log-likelihood that needs no approximation, followed by its gradient.
EVALUATION = np.dtype(
    fields("size n_terms n_outputs")
    + fields("calls", points_to="i8")
    + fields("output weights gradient exact", points_to=float)
    + fields("terms terms_with_slopes", points_to=TERM)
    + fields("prior_weight log_prior loglik log_density", float)
)
_term_at, evaluation_at, _TERM_BYTES = record_at(TERM), record_at(EVALUATION), TERM.itemsize


@helper
def _solve(record: Any, with_slopes: bool) -> float:
    """Gives the approximate log-likelihood, and leaves its slope by each output in `weights`."""
    output, weights, loglik = floats(record.output), floats(record.weights), 0.0
    for i in range(1, record.n_outputs if with_slopes else 0):
        weights[i] = 0.0
    for index in range(record.n_terms):
        term = _term_at((record.terms_with_slopes if with_slopes else record.terms) + index * _TERM_BYTES)
        places = integers(term.places)
        for i in range(term.n_inputs):
            floats(integers(term.slots)[i])[0] = output[places[i]]
        call(term.solve, term.jobs, term.n_series, term.shares_covariates)
        for series in range(term.n_series):
            loglik += floats(integers(term.logliks)[series])[0]
        for i in range(term.n_inputs if with_slopes else 0):
            weights[places[i]] += floats(term.slopes)[i]
    return loglik


def evaluate(address: int, depth: int, _: int) -> None:
    """Outside the prior's support the log density is -inf, and the gradient NaN."""
    record = evaluation_at(address)
    make_call(record.calls, FUNCTION)
    log_prior, exact, gradient = floats(record.output)[0], floats(record.exact), floats(record.gradient)
    if not abs(log_prior) < math.inf:
        record.log_prior, record.loglik, record.log_density = -math.inf, 0.0, -math.inf
        for i in range(record.size):
            gradient[i] = math.nan
        return
    record.log_prior, record.loglik = log_prior, 0.0
    if depth >= Depth.LIKELIHOOD.value:
        make_call(record.calls, EXACT)
        record.loglik = exact[0] + _solve(record, depth == Depth.GRADIENT.value)
    record.log_density = record.prior_weight * log_prior + record.loglik
    if depth == Depth.GRADIENT.value:
        make_call(record.calls, PULLBACK)
        for i in range(record.size):
            gradient[i] += exact[1 + i]

"""One evaluation of an `ApproximateTarget` in compiled code: its inputs, its solvers, and the way back."""

import numpy as np

from pmc_smc.machine.memory import fields
from pmc_smc.machine.simd.intrinsics import call, floats, integers, record_at

# One likelihood. Its input i lies at `places[i]` in the target's output, and goes to the address `slots[i]`.
TERM = np.dtype(
    fields("solve jobs n_series shares_covariates n_inputs")
    + fields("places slots", points_to="i8")
    + fields("slopes", points_to=float)
)
# A function whose address is 0 is left to Python. With no `weights`, no gradient is taken.
EVALUATION = np.dtype(
    fields("function pullback n_terms n_outputs")
    + fields("function_frame pullback_frame", points_to="i8")
    + fields("output weights", points_to=float)
    + fields("terms", points_to=TERM)
)
_term_at, _evaluation_at, _TERM_BYTES = record_at(TERM), record_at(EVALUATION), TERM.itemsize


def evaluate(address: int, with_filters: int, _: int) -> None:
    record = _evaluation_at(address)
    output, weights = floats(record.output), floats(record.weights)
    if record.function:
        call(record.function, record.function_frame, 0, 1)
    for i in range(1, record.n_outputs if record.weights else 0):
        weights[i] = 0.0
    for index in range(record.n_terms if with_filters else 0):
        term = _term_at(record.terms + index * _TERM_BYTES)
        places = integers(term.places)
        for i in range(term.n_inputs):
            floats(integers(term.slots)[i])[0] = output[places[i]]
        call(term.solve, term.jobs, term.n_series, term.shares_covariates)
        for i in range(term.n_inputs if record.weights else 0):
            weights[places[i]] += floats(term.slopes)[i]
    if record.pullback:
        call(record.pullback, record.pullback_frame, 0, 1)

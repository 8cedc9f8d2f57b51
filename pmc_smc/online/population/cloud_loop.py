"""Loops over a cloud of parameter values, each with a filter of its own for every series.

A filter at rest is one row of numbers: its states, its log weights, the settled part of its log-likelihood
and the whole of it. One job is loaded with each row in turn and advanced by the one filter loop.
"""

import math
from typing import Any

import numpy as np

from pmc_smc.machine.jit import inlined, kernel
from pmc_smc.machine.particles.job import job_at
from pmc_smc.machine.particles.noise import derive
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset
from pmc_smc.symbolic.expr import Source

_PARAMETER, _DATA, _COVARIATE, _TWIST, _STATE, _WEIGHT, _OTHER = (
    2 * Source[name] for name in ("PARAMETER", "DATA", "COVARIATE", "TWIST", "STATE", "WEIGHT", "OTHER")
)
MARGINS = 3 * WIDTH  # Zeros for lagged reads and spare lanes: a block before a table's steps, two after.


@inlined
def _point(frame: Any, source: int, table: np.ndarray, series: int, origin: int) -> None:
    """Have routines read a table of (series or 1, column, step), whose steps count from `origin`."""
    frame[source] = table.ctypes.data + min(series, len(table) - 1) * table.strides[0] + 8 * (WIDTH - origin)
    frame[source + 1] = table.shape[2]


@inlined
def _row(filters: np.ndarray, member: int, series: int) -> Any:
    return floats(filters.ctypes.data + member * filters.strides[0] + series * filters.strides[1])


@inlined
def _copy(target: Any, source: Any, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@inlined
def _wake(job: Any, frame: Any, saved: Any) -> None:
    """Spare lanes get a valid state and no weight."""
    n, width, log_weights = job.n_particles, job.width, floats(frame[_WEIGHT])
    for row in range(job.n_states):
        states = offset(floats(frame[_STATE]), row * width)
        _copy(states, offset(saved, row * n), n)
        for i in range(n, width):
            states[i] = states[0]
    tail = offset(saved, job.n_states * n)
    _copy(log_weights, tail, n)
    for i in range(n, width):
        log_weights[i] = -math.inf
    job.settled_loglik, job.failed_step = tail[n], -1 if tail[n + 1] > -math.inf else 0


@inlined
def _rest(job: Any, frame: Any, saved: Any) -> None:
    n = job.n_particles
    for row in range(job.n_states):
        _copy(offset(saved, row * n), offset(floats(frame[_STATE]), row * job.width), n)
    tail = offset(saved, job.n_states * n)
    _copy(tail, floats(frame[_WEIGHT]), n)
    tail[n], tail[n + 1] = job.settled_loglik, job.loglik


@kernel
def tabulate(routine: int, frame: np.ndarray, data: np.ndarray) -> None:
    """Fill the columns that a program derives from the data."""
    for series in range(len(data)):
        _point(frame, _DATA, data, series, 0)
        call(routine, frame.ctypes.data, 0, data.shape[2] - MARGINS)


@kernel
def advance_filters(
    address: int,
    advance: int,
    data: np.ndarray,
    covariates: np.ndarray,
    twist: np.ndarray,
    origin: int,
    steps: np.ndarray,
    key: int,
    first_member: int,
    parameters: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    logliks: np.ndarray,
) -> None:
    """Run each filter from `steps[0]`, adding its log-likelihood at each later entry of `steps` to `logliks`.

    `parameters`, `before` and `after` are (member, series, column). A run from step 0 does not read `before`.
    """
    job, frame = job_at(address), integers(address)
    job.n_steps = steps[-1]
    _point(frame, _TWIST, twist, 0, 0)
    for member in range(len(parameters)):
        for series in range(len(data)):
            _point(frame, _DATA, data, series, origin)
            _point(frame, _COVARIATE, covariates, series, origin)
            integers(job.seeds)[0] = derive(derive(key, first_member + member), series)
            for i in range(parameters.shape[2]):
                floats(frame[_PARAMETER])[i] = parameters[member, series, i]
            if steps[0]:
                call(job.setup, address, 0, 1)
                _wake(job, frame, _row(before, member, series))
            for stop in range(1, len(steps)):
                call(advance, address, steps[stop - 1], steps[stop])
                logliks[member, stop - 1] += job.loglik
            _rest(job, frame, _row(after, member, series))


@kernel
def map_rows(routine: int, frame: np.ndarray, arguments: np.ndarray, results: np.ndarray) -> None:
    """Call a routine from parameters to results, once for each row."""
    for row in range(len(arguments)):
        frame[_PARAMETER] = arguments.ctypes.data + row * arguments.strides[0]
        frame[_OTHER] = results.ctypes.data + row * results.strides[0]
        call(routine, frame.ctypes.data, 0, 1)

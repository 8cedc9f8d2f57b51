"""Loops over a cloud of parameter values, each with a filter of its own for every series.

A filter at rest is one row of numbers: its states, its log weights, the settled part of its log-likelihood
and the whole of it. One job is loaded with each row in turn and advanced by the one filter loop.
"""

import math

import numpy as np

from pmc_smc.kernels.jit import kernel
from pmc_smc.kernels.job import job_at
from pmc_smc.kernels.noise import derive
from pmc_smc.kernels.simd.expr import Source
from pmc_smc.kernels.simd.intrinsics import call, floats, integers

_PARAMETER, _DATA, _COVARIATE, _STATE, _WEIGHT, _OTHER = (
    2 * Source[name] for name in ("PARAMETER", "DATA", "COVARIATE", "STATE", "WEIGHT", "OTHER")
)


@kernel
def advance_filters(
    address: int,
    advance: int,
    tables: np.ndarray,
    steps: np.ndarray,
    key: int,
    first_member: int,
    parameters: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    logliks: np.ndarray,
) -> None:
    """Run each filter from `steps[0]`, adding its log-likelihood at each later entry of `steps` to `logliks`.

    `tables` holds each series' addresses of step 0 in the data and the covariates. `parameters`, `before`
    and `after` are (member, series, column). A run from step 0 does not read `before`.
    """
    job, frame = job_at(address), integers(address)
    n, width, n_states = job.n_particles, job.width, job.n_states
    constants, states, log_weights = floats(frame[_PARAMETER]), floats(frame[_STATE]), floats(frame[_WEIGHT])
    for member in range(len(parameters)):
        for series in range(len(tables)):
            frame[_DATA], frame[_COVARIATE] = tables[series, 0], tables[series, 1]
            integers(job.seeds)[0] = derive(derive(key, first_member + member), series)
            for i in range(parameters.shape[2]):
                constants[i] = parameters[member, series, i]
            if steps[0]:
                call(job.setup, address, 0, 1)
                for row in range(n_states):
                    for i in range(width):
                        states[row * width + i] = before[member, series, row * n + min(i, n - 1)]
                for i in range(width):
                    log_weights[i] = before[member, series, n_states * n + i] if i < n else -math.inf
                job.settled_loglik = before[member, series, -2]
                job.failed_step = -1 if before[member, series, -1] > -math.inf else 0
            for stop in range(1, len(steps)):
                call(advance, address, steps[stop - 1], steps[stop])
                logliks[member, stop - 1] += job.loglik
            for row in range(n_states):
                for i in range(n):
                    after[member, series, row * n + i] = states[row * width + i]
            for i in range(n):
                after[member, series, n_states * n + i] = log_weights[i]
            after[member, series, -2], after[member, series, -1] = job.settled_loglik, job.loglik


@kernel
def map_rows(routine: int, frame: np.ndarray, arguments: np.ndarray, results: np.ndarray) -> None:
    """Call a routine from parameters to results, once for each row."""
    for row in range(len(arguments)):
        frame[_PARAMETER] = arguments.ctypes.data + row * arguments.strides[0]
        frame[_OTHER] = results.ctypes.data + row * results.strides[0]
        call(routine, frame.ctypes.data, 0, 1)

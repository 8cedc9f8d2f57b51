"""Run the routines of Laplace's approximation, which `filters/programs/laplace.py` explains and writes."""

import math
from functools import cached_property

import numpy as np

from pmc_smc.machine.jit import native
from pmc_smc.machine.memory import row_addresses
from pmc_smc.machine.particles.particle_filter import Tables
from pmc_smc.machine.particles.twist_solver import MERIT_COLUMN, column_sum, find_path, take_step
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE, call, floats, integers, offset, record_at
from pmc_smc.machine.simd.routine import FRAME_LENGTH, Loop, run_routine
from pmc_smc.symbolic.expr import Source

VALUE_COLUMN = MERIT_COLUMN  # The solver has done with it by then.
_TWIST = 2 * Source.TWIST
_SERIAL = 5.0  # How much more an operation costs in a recursion than in lanes.
_NEWTON = ("expand", "backward", "forward")
_ONCE = ("guess", "value", "covary", "sources", "adjoint", "respond", "slopes")
_JOB = np.dtype(
    [("frame", "i8", FRAME_LENGTH)]
    + [(name, "i8") for name in ("setup", *_NEWTON, *_ONCE, "n_steps", "first_slope")]
    + [(name, "i8") for name in ("by_parameters", "n_parameters", "by_covariates", "n_covariates", "stride")]
    + [(name, "i8") for name in ("anchor", "anchor_size", "is_anchored")]
    + [(name, "f8") for name in ("tolerance", "loglik", "passes")]
)
_JOB_BYTES, _job_at = _JOB.itemsize, record_at(_JOB)


def _approximate(first: int, n_series: int, shares_covariates: int) -> None:
    for series in range(n_series):
        address = first + series * _JOB_BYTES
        job, frame = _job_at(address), integers(address)
        count = job.n_steps
        call(job.setup, address, 0, 1)
        table, anchor = floats(frame[_TWIST]), floats(job.anchor)
        if job.is_anchored:
            for i in range(job.anchor_size):
                table[i] = anchor[i]
            take_step(job, address, 0.0)
        else:
            call(job.guess, address, 0, count)
        passes, has_converged = find_path(job, address, job.tolerance)
        if not has_converged:  # Go back to the best path, about which psi was fitted.
            take_step(job, address, 0.0)
            call(job.expand, address, 0, count)
            call(job.backward, address, 0, count)
        if job.anchor_size and not job.is_anchored:
            for i in range(job.anchor_size):
                anchor[i] = table[i]
            job.is_anchored = 1
        call(job.value, address, 0, count)
        loglik = column_sum(frame, VALUE_COLUMN, count)
        job.loglik, job.passes = loglik if loglik < math.inf else -math.inf, passes
        if not job.slopes:
            continue
        for routine in (job.covary, job.sources, job.adjoint, job.respond, job.slopes):
            if routine:
                call(routine, address, 0, count)
        for i in range(job.n_parameters):
            floats(job.by_parameters)[i] = column_sum(frame, job.first_slope + i, count)
        for i in range(job.n_covariates):
            slopes = offset(table, (job.first_slope + job.n_parameters + i) * frame[_TWIST + 1])
            sums = offset(floats(job.by_covariates), i * job.stride)
            for step in range(job.stride):
                earlier = sums[step] if shares_covariates and series else 0.0
                sums[step] = earlier + (slopes[step] if step < count else 0.0)


class LaplaceSolver(Tables):
    """Write into `parameters` and `covariates`, call `run`, and read `logliks` and the slopes.

    `slopes` holds `by_parameters` and then `by_covariates`, which are shaped like those inputs. One that
    the program does not differentiate by is empty.
    """

    def __init__(
        self, program: Program, by: tuple[Source, ...], data: np.ndarray, covariates: np.ndarray
    ) -> None:
        super().__init__(_JOB, program, data, covariates)
        jobs, (n_tables, n_covariates, _) = self.jobs, covariates.shape
        n_parameters = program.n_parameters * (Source.PARAMETER in by)
        n_covariates *= Source.COVARIATE in by
        split = self.n_series * n_parameters
        self.slopes = np.zeros(split + n_tables * n_covariates * self.n_steps)
        self.by_parameters = self.slopes[:split].reshape(self.n_series, n_parameters)
        self.by_covariates = self.slopes[split:].reshape(n_tables, n_covariates, self.n_steps)
        for name in ("setup", *_NEWTON, *_ONCE):
            jobs[name] = program.addresses.get(name, 0)
        jobs["by_parameters"], jobs["n_parameters"] = row_addresses(self.by_parameters), n_parameters
        jobs["by_covariates"], jobs["n_covariates"] = row_addresses(self.by_covariates), n_covariates
        jobs["first_slope"] = program.columns(Source.TWIST) - n_parameters - n_covariates
        jobs["n_steps"] = jobs["stride"] = self.n_steps
        self._step_length = np.zeros((1, 1, 1))
        self._point(Source.OTHER, self._step_length)
        self.logliks = jobs["loglik"]
        solve = native(_approximate, CALL_SIGNATURE).address
        # The address and the arguments with which compiled code can `run`.
        self.call = {"solve": solve, "jobs": jobs.ctypes.data, "n_series": self.n_series}
        self.call["shares_covariates"] = int(n_tables == 1)

    def run(self) -> None:
        run_routine(*self.call.values())

    def anchor(self) -> None:
        """Solve at the present inputs, and start every later run from that path, which saves passes."""
        size = self.program.columns(Source.TWIST, "forward") * self.frames[0, Source.TWIST, 1] - WIDTH
        self._anchors = np.zeros((self.n_series, size))
        self.jobs["anchor"], self.jobs["anchor_size"] = row_addresses(self._anchors), size
        self.jobs["is_anchored"] = 0
        self.run()

    def release(self) -> None:
        """Start from the model's own guess again."""
        self.jobs["anchor_size"] = self.jobs["is_anchored"] = 0

    @property
    def cost(self) -> float:
        """Rough nanoseconds for the latest run."""
        once, each_pass = self._costs_per_step
        return float(self.jobs["n_steps"] @ (once + self.jobs["passes"] * each_pass))

    @cached_property
    def _costs_per_step(self) -> list[float]:
        program = self.program
        costs = {
            name: program.cost(name) * (1 if routine.loop is Loop.STEPS else _SERIAL)
            for name, routine in program.routines.items()
        }
        return [sum(costs.get(name, 0) for name in names) for names in (_ONCE, _NEWTON)]

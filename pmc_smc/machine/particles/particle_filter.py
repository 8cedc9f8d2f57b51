"""The Python side of the filter loop: it owns the memory that jobs point to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmc_smc.machine.jit import native
from pmc_smc.machine.limits import MAX_PARTICLES, require_memory
from pmc_smc.machine.memory import Records, fenced, row_addresses
from pmc_smc.machine.moments.solver import solver_address, solver_record, step_cost
from pmc_smc.machine.particles.crew import CREW, SHORTEST_SLICE
from pmc_smc.machine.particles.filter_loop import advance
from pmc_smc.machine.particles.job import FILTER_ROUTINES, JOB, TWIST_ROUTINES, Noise, Scheme
from pmc_smc.machine.particles.lattice import lattice_steps
from pmc_smc.machine.particles.noise import NOISE_BATCH
from pmc_smc.machine.particles.twist_solver import solve_twist
from pmc_smc.machine.program import Program, Steering
from pmc_smc.machine.simd.emit import WIDTH, padded
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE
from pmc_smc.machine.simd.routine import run_routine
from pmc_smc.symbolic.expr import Source

# Compiled code does not see Ctrl-C, so long work returns to Python about this often.
NANOSECONDS_PER_CALL = 1e8


@dataclass(frozen=True)
class LoopSettings:
    noise: Noise = Noise.INDEPENDENT
    scheme: Scheme = Scheme.SYSTEMATIC
    ess_threshold: float = 1.0
    check_every: int = 1  # Steps between chances to resample.


@dataclass(frozen=True)
class Recording:
    """Consecutive steps of a run. Where the run failed, `loglik` is -inf and the particles are NaN."""

    first_step: int
    loglik: np.ndarray  # (step,): the estimate from step 0 up to here.
    ess: np.ndarray  # (step,): of the weights after the step.
    resampled: np.ndarray  # (step,): whether resampling came before the step.
    states: np.ndarray  # (step, state, particle)
    log_weights: np.ndarray  # (step, particle): unnormalised, for the filtering distribution.
    ancestors: np.ndarray  # (step, particle): each particle's parent in the step before.


def _table(n_series: int, n_columns: int, n_steps: int) -> np.ndarray:
    """Columns over time, with a block of zeros on each side for lagged reads and spare lanes."""
    shape = (n_series, max(n_columns, 1), padded(n_steps) + 2 * WIDTH)
    require_memory(8 * math.prod(shape), f"A table of {n_steps:,} time steps")
    return fenced(np.zeros(shape))[..., WIDTH:]


class Tables:
    """A job for each series, whose frame points to the columns that a program reads over time.

    `data` is (series, column, step) and `covariates` (series or 1, column, step), with step 0 for x_0.
    """

    def __init__(self, job: np.dtype, program: Program, data: np.ndarray, covariates: np.ndarray) -> None:
        self.program, (self.n_series, _, self.n_steps) = program, data.shape
        self.records = Records(job, self.n_series)
        self.jobs = self.records.table
        self.frames = self.jobs["frame"].reshape(self.n_series, len(Source), 2)
        self.addresses = row_addresses(self.jobs)
        self._constants = np.zeros(
            (self.n_series, max(program.n_parameters, program.columns(Source.PARAMETER)))
        )
        self.parameters = self._constants[:, : program.n_parameters]
        self._data = _table(self.n_series, max(program.n_data, program.columns(Source.DATA)), self.n_steps)
        self._data[:, : program.n_data, : self.n_steps] = data
        self._covariates = _table(*covariates.shape)
        self.covariates = self._covariates[:, : covariates.shape[1], : self.n_steps]
        self.covariates[:] = covariates
        self._twist = _table(1, program.columns(Source.TWIST), self.n_steps)
        self._point(Source.PARAMETER, self._constants[..., None])
        self._point(Source.DATA, self._data)
        self._point(Source.COVARIATE, self._covariates)
        self._point(Source.TWIST, self._twist)
        for address in self.addresses:
            run_routine(program.addresses["tabulate"], address, 0, self.n_steps)

    def _point(self, source: Source, columns: np.ndarray) -> None:
        self.frames[:, source, 0] = row_addresses(columns)
        self.frames[:, source, 1] = columns.strides[1] // 8


class ParticleFilter(Tables):
    """One program on the data of one or more series. Series run in turn and share their workspace.

    Write into `parameters` and `seeds`, a row a series, then call `run`.
    """

    def __init__(
        self,
        program: Program,
        settings: LoopSettings,
        data: np.ndarray,
        covariates: np.ndarray,
        n_seeds: int = 1,
    ) -> None:
        super().__init__(JOB, program, data, covariates)
        self.settings, jobs = settings, self.jobs
        self.advance = native(advance, CALL_SIGNATURE)
        self.seeds = fenced(np.zeros((self.n_series, n_seeds)))
        for name in (*FILTER_ROUTINES, *TWIST_ROUTINES):
            jobs[name] = program.addresses.get(name, 0)
        if "guess" in program.routines:
            jobs["solve_twist"] = native(solve_twist, CALL_SIGNATURE).address
        if program.moments:
            self.records.store(
                solve_twist=solver_address(), moments=solver_record(program.moments, program.addresses)
            )
        for prefix, routine in (("start_", "start"), ("", "move")):
            jobs[f"{prefix}normals"] = program.columns(Source.NORMAL, routine)
            jobs[f"{prefix}uniforms"] = program.columns(Source.UNIFORM, routine)
        for name, value in vars(settings).items():
            jobs[name] = value
        jobs["n_states"], jobs["look_range"] = program.n_states, program.look_range
        jobs["steering"] = program.steering
        jobs["n_steps"], jobs["last_step"] = self.n_steps, self.n_steps - 1
        jobs["n_seeds"] = n_seeds
        self.records.store_rows(seeds=self.seeds)

        self._noise_rows = max(int(jobs[0][f"{p}normals"] + jobs[0][f"{p}uniforms"]) for p in ("start_", ""))
        self._capacity = 0
        self._cost_per_step, self._cost_per_particle = self._cost_model()
        self.records.store(crew=CREW, fewest_in_slice=math.ceil(SHORTEST_SLICE / (1 + program.cost("move"))))

    def set_particles(self, n_particles: int | np.ndarray) -> None:
        """Set the particle count, for all series or for each."""
        jobs, counts = self.jobs, np.broadcast_to(n_particles, self.n_series)
        if np.array_equal(counts, jobs["n_particles"]):
            return
        if padded(counts.max()) > self._capacity:
            self._allocate(int(counts.max()))
        jobs["n_particles"], jobs["width"] = counts, (counts + WIDTH - 1) // WIDTH * WIDTH
        self.frames[:, Source.STATE :, 1] = jobs["width"][:, None]
        if self.settings.noise is Noise.LATTICE:
            jobs["lattice_steps"] = [lattice_steps(int(count), self._noise_rows) for count in counts]

    def _allocate(self, n_particles: int) -> None:
        n_states, noise = self.program.n_states, self._noise_rows
        rows = {Source.STATE: n_states, Source.WEIGHT: 1, Source.OTHER: 1}
        named = {"spare_states": n_states, "weights": 1, "ancestors": 1, "order": 1, "scratch": max(2, noise)}
        named |= {"normal_buffer": noise, "uniform_buffer": noise}
        lengths = [count * padded(n_particles) for count in (*rows.values(), *named.values())]
        sizes = [max(length, NOISE_BATCH) + 3 * WIDTH for length in lengths]
        require_memory(8 * sum(sizes), f"A filter of {n_particles:,} particles", n_particles, MAX_PARTICLES)
        self._capacity, memory = padded(n_particles), np.zeros(sum(sizes) + WIDTH)
        aligned = memory[-memory.ctypes.data // 8 % WIDTH :]
        self.workspace = list(map(fenced, np.split(aligned, np.cumsum(sizes))[:-1]))
        self.frames[:, list(rows), 0] = [part.ctypes.data for part in self.workspace[: len(rows)]]
        parts = dict(zip(named, self.workspace[len(rows) :], strict=True))
        self.records.store(**parts | {name: parts[name].view(np.int64) for name in ("ancestors", "order")})

    def _cost_model(self) -> tuple[float, float]:
        program, settings = self.program, self.settings
        check = (
            1.5 + program.cost("look") + 5.0 * (program.steering is not Steering.DIRECT)
        ) / settings.check_every
        selection = (
            1.5 + 0.7 * program.n_states + 4.5 * (settings.noise is Noise.LATTICE)
        ) / settings.check_every
        noise = 3.2 * program.columns(Source.NORMAL, "move") + 1.0 * program.columns(Source.UNIFORM, "move")
        noise *= 0.5 if settings.noise is Noise.ANTITHETIC else 1
        serial = 2 * program.cost("guess") + 3 * (program.cost("backward") + program.cost("forward"))
        twist = 3 * (program.cost("expand") + serial + program.cost("spread")) + program.cost("widen")
        twist += step_cost(program, settings.check_every)
        # Blocks of particles overlap in the processor, which hides about half of a move.
        per_particle = 0.5 * program.cost("move") + noise + check + selection * settings.ess_threshold**2
        per_check = 150 if settings.noise is Noise.LATTICE else 55
        return (15 + per_check) / settings.check_every + twist, per_particle

    def cost(self, n_particles: Any, series: int = 0) -> Any:
        """Rough nanoseconds for a run of a series, from operation counts."""
        per_step = self._cost_per_step + self._cost_per_particle * padded(n_particles)
        return self.jobs["last_step"][series] * per_step

    def _pieces(self, series: int, stop: int, longest: int) -> Iterator[tuple[int, int]]:
        per_step = self._cost_per_step + self._cost_per_particle * self.jobs["width"][series]
        length = max(1, min(longest, int(NANOSECONDS_PER_CALL / per_step)))
        return ((first, min(first + length, stop)) for first in range(0, stop, length))

    def run(self, series: int) -> float:
        """The log of an unbiased estimate of one series' likelihood."""
        stop = int(self.jobs["last_step"][series]) + 1
        for first, last in self._pieces(series, stop, stop):
            self.advance.ctypes(int(self.addresses[series]), first, last)
        return float(self.jobs["loglik"][series])

    def approximate(self, series: int) -> np.ndarray:
        """What each step adds to the moment filter's log-likelihood, if the program has that filter."""
        assert self.program.moments
        job = self.jobs[series]
        run_routine(int(job["solve_twist"]), self.addresses[series], 1, 0)
        return self._twist[0, self.program.moments.columns.loglik, : job["last_step"] + 1]

    def record(self, series: int, steps_at_once: int | None = None) -> Iterator[Recording]:
        """Run one series through all its steps, and give what happened, `steps_at_once` steps at a time."""
        job, n_states = self.jobs[series], self.program.n_states
        n, width, length = int(job["n_particles"]), int(job["width"]), steps_at_once or self.n_steps
        require_memory(8 * length * (n_states + 2) * width, f"Storing {n:,} particles over {length:,} steps")
        for origin in range(0, self.n_steps, length):
            count = min(length, self.n_steps - origin)
            summary = np.tile([-np.inf, 0.0, 0.0], (count, 1))
            history = fenced(np.empty((count, n_states + 2, width)))
            self.records.store(series, summary=summary, history=history, history_origin=origin)
            try:
                for first, last in self._pieces(series, count, count):
                    self.advance.ctypes(int(self.addresses[series]), origin + first, origin + last)
            finally:
                self.records.store(series, summary=0, history=0)
            loglik, ess, resampled = summary.T
            failed = loglik == -np.inf
            history[failed, :n_states], history[failed, n_states], history[failed, -1] = np.nan, -np.inf, 0
            states = history[:, :n_states, :n]
            for component in self.program.logged_states:
                np.exp(states[:, component], out=states[:, component])
            parents = history[:, -1, :n].astype(np.intp)
            yield Recording(origin, loglik, ess, resampled > 0, states, history[:, n_states, :n], parents)

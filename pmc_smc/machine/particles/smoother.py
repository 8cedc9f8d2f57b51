"""Draw one path from a finished run of a particle filter.

The last state is drawn by its weight. Going back, the state at t is drawn from the particles in
proportion to w_t f(x_{t+1} | x_t), where the move has a density f, and is the ancestor of x_{t+1} where it
has none. Either way the path, weighted by the run's likelihood estimate, follows p(x | y) exactly.
So does a path from a conditional run, if its reference did: see `pinning.py`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pmc_smc.machine.jit import helper, native
from pmc_smc.machine.limits import require_memory
from pmc_smc.machine.memory import fenced
from pmc_smc.machine.particles.filter_loop import weigh
from pmc_smc.machine.particles.job import job_at
from pmc_smc.machine.particles.noise import derive, hashed, to_unit
from pmc_smc.machine.particles.particle_filter import LoopSettings, ParticleFilter
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.intrinsics import address_of, call, floats, integers, offset
from pmc_smc.machine.simd.routine import run_routine
from pmc_smc.symbolic.expr import Source

_STATE, _WEIGHT, _LOOK = (2 * source for source in (Source.STATE, Source.WEIGHT, Source.OTHER))
_PARTICLE_STEPS_PER_CALL = 2**22


@helper
def _pick(job: Any, log_weights: Any, key: int) -> int:
    target, weights = to_unit(key) * weigh(job, log_weights)[1], floats(job.weights)
    chosen, cumulative = 0, 0.0
    for i in range(job.n_particles - 1):
        cumulative += weights[i]
        chosen += cumulative <= target
    while chosen > 0 and weights[chosen] == 0:
        chosen -= 1
    return chosen


@helper
def _write(job: Any, states: Any, chosen: int, step: int) -> bool:
    """Put a particle on the path. Gives whether it differs from what was there."""
    path, differs = offset(floats(job.reference), step), False
    for row in range(job.n_states):
        differs |= path[row * job.reference_stride] != states[row * job.width + chosen]
        path[row * job.reference_stride] = states[row * job.width + chosen]
    return differs


def trace_back(address: int, seed: int, chosen: int, first: int, stop: int) -> int:
    """Fill steps `stop` - 1 down to `first` of the path. `chosen` is its particle at `stop`."""
    job, frame = job_at(address), integers(address)
    width, look = job.width, floats(frame[_LOOK])
    size, key = job.n_states * width, hashed(seed)
    path_gains = offset(floats(job.reference), job.n_states * job.reference_stride)
    if stop == job.n_steps:
        call(job.setup, address, 0, 1)
    for step in range(stop - 1, first - 1, -1):
        states = offset(floats(job.history), step * (size + 2 * width))
        log_weights = offset(states, size)
        if step == job.n_steps - 1:
            chosen = _pick(job, log_weights, derive(key, step))
        else:
            chosen = int(log_weights[size + 3 * width + chosen])  # Its ancestor, in the next step's record.
        _write(job, states, chosen, step)
        if job.look and step < job.n_steps - 1:
            frame[_STATE], frame[_WEIGHT] = address_of(states), address_of(log_weights)
            call(job.look, address, step + 1, width)
            # A move that has no finite density from its own ancestor is degenerate: a scale is zero.
            if look[chosen] > -math.inf:
                chosen = _pick(job, look, derive(key, step))
                if _write(job, states, chosen, step):
                    path_gains[step + 1] = math.nan  # The run never made this move.
        if job.gains:
            path_gains[step] = floats(job.gains)[step * width + chosen]
    return chosen


def pick_last(address: int, seed: int, out: int) -> None:
    """Write to `out` one particle of a finished run, drawn by its weight."""
    job, frame = job_at(address), integers(address)
    chosen = _pick(job, floats(frame[_WEIGHT]), hashed(seed))
    for row in range(job.n_states):
        floats(out)[row] = floats(frame[_STATE])[row * job.width + chosen]


def _run_to_the_end(loaded: ParticleFilter, series: int) -> float:
    """Run through any missing rows at the end too. Gives the estimate without them, as PMH holds it."""
    loglik, last_step = loaded.run(series), loaded.jobs["last_step"][series]
    if last_step < loaded.n_steps - 1:
        loaded.jobs["last_step"][series] = loaded.n_steps - 1
        loglik = loglik if loaded.run(series) > -np.inf else -np.inf
        loaded.jobs["last_step"][series] = last_step
    return loglik


def _on_natural_scale(states: np.ndarray, program: Program) -> np.ndarray:
    for component in program.logged_states:
        states[component] = np.exp(states[component])
    return states


def draw_last_states(loaded: ParticleFilter, series: int, seeds: range) -> tuple[np.ndarray, float]:
    """Run a filter with no history. Gives a last state for each seed, as (seed, state), and the estimate."""
    states = np.full((len(seeds), loaded.program.n_states), np.nan)
    if (loglik := _run_to_the_end(loaded, series)) == -np.inf:
        return states, loglik
    for seed, state in zip(seeds, states, strict=True):
        native(pick_last, "void(i8, i8, i8)").ctypes(int(loaded.addresses[series]), seed, state.ctypes.data)
    return _on_natural_scale(states.T, loaded.program).T, loglik


class Smoother:
    """Paths from runs on these tables. `program` is the `backward` one of the filter that runs.

    A path is (state, step), and is valid until the next call.
    """

    def __init__(self, program: Program, data: np.ndarray, covariates: np.ndarray) -> None:
        self._first = covariates.shape[1]  # The path and its gains are the columns from here on.
        extended = np.zeros((len(data), self._first + program.n_states + 1, data.shape[2]))
        self._tables = tables = ParticleFilter(program, LoopSettings(), data, extended)
        tables.records.store_rows(reference=tables.covariates[:, self._first :])
        tables.jobs["reference_stride"] = tables.covariates.strides[1] // 8
        self._history = np.empty(0)
        self._trace_back = native(trace_back, "i8(i8, i8, i8, i8, i8)").ctypes

    def draw_path(self, loaded: ParticleFilter, series: int, seed: int) -> tuple[np.ndarray, float]:
        """Run a filter on its seed. Gives a path, unless the run fails, and the run's estimate."""
        with self._recording(loaded, series, keeps_gains=False):
            if (loglik := _run_to_the_end(loaded, series)) > -np.inf:
                self._go_back(series, seed, "look")
        return self._path(series), loglik

    def sweep(
        self, loaded: ParticleFilter, series: int, n_sweeps: int, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Draw a path from a new run, and move it by conditional runs. None if the first run fails."""
        tables, job = self._tables, loaded.jobs[series]
        own, routines = tables.jobs[series], tables.program.addresses
        tables.frames[series, Source.TWIST] = loaded.frames[series, Source.TWIST]
        job["last_step"] = loaded.n_steps - 1
        with self._recording(loaded, series, keeps_gains=True):
            for left in range(n_sweeps, -1, -1):
                loaded.seeds[series], job["pinned"] = rng.random(), 0
                if loaded.run(series) == -np.inf:
                    return None
                # A move that the run never made can be pinned in the next only if it can be scored.
                may_leave_lineage = "look" in routines and ("score" in routines or not left)
                self._go_back(series, int(rng.integers(2**62)), "look" if may_leave_lineage else "tie")
                if left and "score" in routines:
                    run_routine(routines["score"], tables.addresses[series], 0, tables.n_steps)
                job["reference"], job["reference_stride"] = own["reference"], own["reference_stride"]
        return self._path(series)

    def _path(self, series: int) -> np.ndarray:
        return _on_natural_scale(self._tables.covariates[series, self._first : -1], self._tables.program)

    def _go_back(self, series: int, seed: int, routine: str) -> None:
        tables, chosen = self._tables, 0
        tables.jobs["look"][series] = tables.program.addresses.get(routine, 0)
        address = int(tables.addresses[series])
        for stop in range(tables.n_steps, 0, -self._steps_per_call):
            chosen = self._trace_back(address, seed, chosen, max(0, stop - self._steps_per_call), stop)

    @contextmanager
    def _recording(self, loaded: ParticleFilter, series: int, keeps_gains: bool) -> Iterator[None]:
        """Within this, runs of a series keep their particles here."""
        tables, job = self._tables, loaded.jobs[series]
        if job["n_particles"] != tables.jobs["n_particles"][series]:
            self._make_room(loaded, keeps_gains)
        tables.parameters[series] = loaded.parameters[series]
        tables.covariates[series, : self._first] = loaded.covariates[series]
        own = tables.jobs[series]
        job["history"], job["gains"], job["history_origin"] = own["history"], own["gains"], 0
        try:
            yield
        finally:
            job["history"] = job["gains"] = job["reference"] = 0

    def _make_room(self, loaded: ParticleFilter, keeps_gains: bool) -> None:
        """For all series at once, since this costs as much for one."""
        tables, n_states = self._tables, self._tables.program.n_states
        n_particles, width = (int(loaded.jobs[name].max()) for name in ("n_particles", "width"))
        column = tables.n_steps * width
        if (size := (n_states + 2 + keeps_gains) * column) > self._history.size:
            require_memory(8 * size, f"Storing {n_particles:,} particles over {tables.n_steps:,} steps")
            self._history = fenced(np.empty(size))
        tables.set_particles(loaded.jobs["n_particles"])
        tables.records.store(
            history=self._history, gains=self._history[size - column :] if keeps_gains else 0
        )
        self._steps_per_call = max(1, _PARTICLE_STEPS_PER_CALL // (width * n_states))

"""Draw one path from a finished run of a particle filter.

The last state is drawn by its weight. Going back, the state at t is drawn from the particles in
proportion to w_t f(x_{t+1} | x_t), where the move has a density f, and is the ancestor of x_{t+1} where it
has none. Either way the path, weighted by the run's likelihood estimate, follows p(x | y) exactly.
"""

import math
from typing import Any

import numpy as np

from pmc_smc.machine.jit import helper, native
from pmc_smc.machine.limits import require_memory
from pmc_smc.machine.particles.filter_loop import weigh
from pmc_smc.machine.particles.job import job_at
from pmc_smc.machine.particles.noise import derive, hashed, to_unit
from pmc_smc.machine.particles.particle_filter import LoopSettings, ParticleFilter
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.intrinsics import address_of, call, floats, integers, offset
from pmc_smc.symbolic.expr import Source

_STATE, _WEIGHT, _LOOK, _PATH = (
    2 * source for source in (Source.STATE, Source.WEIGHT, Source.OTHER, Source.TWIST)
)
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


def trace_back(address: int, seed: int, chosen: int, first: int, stop: int) -> int:
    """Fill steps `stop` - 1 down to `first` of the path. `chosen` is its particle at `stop`."""
    job, frame = job_at(address), integers(address)
    width, path, look = job.width, floats(frame[_PATH]), floats(frame[_LOOK])
    size, key = job.n_states * width, hashed(seed)
    if stop == job.n_steps:
        call(job.setup, address, 0, 1)
    for step in range(stop - 1, first - 1, -1):
        states = offset(floats(job.history), step * (size + 2 * width))
        log_weights = offset(states, size)
        if step == job.n_steps - 1:
            chosen = _pick(job, log_weights, derive(key, step))
        else:
            chosen = int(log_weights[size + 3 * width + chosen])  # Its ancestor, in the next step's record.
            if job.look:
                frame[_STATE], frame[_WEIGHT] = address_of(states), address_of(log_weights)
                call(job.look, address, step + 1, width)
                # A move that has no finite density from its own ancestor is degenerate: a scale is zero.
                if look[chosen] > -math.inf:
                    chosen = _pick(job, look, derive(key, step))
        for row in range(job.n_states):
            path[row * job.n_steps + step] = states[row * width + chosen]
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
        np.exp(states[component], out=states[component])
    return states


def draw_last_state(loaded: ParticleFilter, series: int, seed: int) -> tuple[np.ndarray, float]:
    """Run a filter, storing no history. Gives its path's end, as (state, 1), and its estimate."""
    state = np.full((loaded.program.n_states, 1), np.nan)
    if (loglik := _run_to_the_end(loaded, series)) == -np.inf:
        return state, loglik
    native(pick_last, "void(i8, i8, i8)").ctypes(int(loaded.addresses[series]), seed, state.ctypes.data)
    return _on_natural_scale(state, loaded.program), loglik


class Smoother:
    """Paths from runs on these tables. `program` is the compiler's `backward` for the filter that runs."""

    def __init__(self, program: Program, data: np.ndarray, covariates: np.ndarray) -> None:
        self._tables = tables = ParticleFilter(program, LoopSettings(), data, covariates)
        self._path, self._history = np.zeros((program.n_states, tables.n_steps)), np.empty(0)
        tables.frames[:, Source.TWIST] = self._path.ctypes.data, tables.n_steps
        self._trace_back = native(trace_back, "i8(i8, i8, i8, i8, i8)").ctypes

    def draw_path(self, loaded: ParticleFilter, series: int, seed: int) -> tuple[np.ndarray, float]:
        """Run a filter. Gives a path as (state, step), valid until the next call, and the run's estimate."""
        if (loglik := self._replay(loaded, series)) == -np.inf:
            return np.full_like(self._path, np.nan), loglik
        address, chosen = int(self._tables.addresses[series]), 0
        for stop in range(self._tables.n_steps, 0, -self._steps_per_call):
            chosen = self._trace_back(address, seed, chosen, max(0, stop - self._steps_per_call), stop)
        return _on_natural_scale(self._path, self._tables.program), loglik

    def _replay(self, loaded: ParticleFilter, series: int) -> float:
        """Run a filter and keep its particles. Gives the log-likelihood estimate."""
        tables, job = self._tables, loaded.jobs[series]
        if job["n_particles"] != tables.jobs["n_particles"][series]:
            self._make_room(int(job["n_particles"]), int(job["width"]))
        tables.parameters[series] = loaded.parameters[series]
        tables.covariates[series] = loaded.covariates[series]
        job["history"], job["history_origin"] = self._history_address, 0
        try:
            return _run_to_the_end(loaded, series)
        finally:
            job["history"] = 0

    def _make_room(self, n_particles: int, width: int) -> None:
        tables = self._tables
        size = tables.n_steps * (len(self._path) + 2) * width
        if size > self._history.size:
            require_memory(8 * size, f"Storing {n_particles:,} particles over {tables.n_steps:,} steps")
            self._history = np.empty(size)
        tables.set_particles(n_particles)
        tables.jobs["history"] = self._history_address = self._history.ctypes.data
        self._steps_per_call = max(1, _PARTICLE_STEPS_PER_CALL // (width * len(self._path)))

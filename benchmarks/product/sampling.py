"""`pm.sample()` with its defaults. `budget` holds `draws` and `tune`, where a measurement shortens them."""

import functools
import time

import arviz as az
import numpy as np
import pymc as pm

from benchmarks.harness.clock import cpu_seconds, timed
from benchmarks.posterior import draws_of
from benchmarks.product.models import build
from benchmarks.workloads import WORKLOADS

_LONGEST_REHEARSAL = 1000


def _sample(model: pm.Model, cores: int = 1, seed: int = 1, **options):
    return pm.sample(model=model, cores=cores, progressbar=False, random_seed=seed, **options)


def _rehearse(model: pm.Model) -> float:
    """The CPU seconds of a tiny call, which fills the caches."""
    # ArviZ loads on first use, which PyMC's convergence checks would otherwise pay for in the timed call.
    return timed(lambda: az.ess(_sample(model, draws=5, tune=30, chains=1)))[1]


@functools.cache
def _rehearsed(workload: str) -> tuple[pm.Model, float]:
    """The model, with its caches filled, and the CPU seconds that took."""
    spec = WORKLOADS[workload]
    y = spec.load()
    model, build_seconds = timed(lambda: build(spec.model, y))
    # Kernels do not depend on the data, so a prefix of a long series fills the same caches.
    rehearsed = model if len(y) <= _LONGEST_REHEARSAL else build(spec.model, y[:_LONGEST_REHEARSAL])
    first_call, later_call = _rehearse(rehearsed), _rehearse(rehearsed)
    return model, build_seconds + max(0.0, first_call - later_call)


def sample(workload: str, chains: int, budget: dict, seed: int = 1) -> dict:
    spec, (model, compile_seconds) = WORKLOADS[workload], _rehearsed(workload)
    ticks = []
    trace, call_seconds = timed(
        lambda: _sample(
            model, seed=seed, chains=chains, callback=lambda **_: ticks.append(cpu_seconds()), **budget
        )
    )
    return {
        "draws": draws_of(trace, spec.parameters),
        "call_seconds": call_seconds,
        "loop_seconds": ticks[-1] - ticks[0],
        "compile_seconds": compile_seconds,
        "setting": f"{chains} chains of {trace.posterior.sizes['draw']:,} draws",
    }


def first_posterior(workload: str, budget: dict) -> dict:
    """What a user's script does, with the time of day at which it is done."""
    spec = WORKLOADS[workload]
    trace = _sample(build(spec.model, spec.load()), chains=2, **budget)
    return {"finished_at": time.time(), "draws": draws_of(trace, spec.parameters)}


def two_chains(workload: str, budget: dict, seeds: int) -> dict:
    """Mean wall seconds of the whole call and of its sampling loop, on one core and on two."""
    spec = WORKLOADS[workload]
    model = build(spec.model, spec.load())
    _rehearse(model)

    def once(cores: int, seed: int) -> tuple[float, float]:
        trace, seconds = timed(lambda: _sample(model, cores, seed, chains=2, **budget), time.perf_counter)
        return seconds, trace.posterior.attrs["sampling_time"]

    def on(cores: int) -> dict:
        call, loop = np.mean([once(cores, seed) for seed in range(1, seeds + 1)], axis=0)
        return {"call": call, "loop": loop}

    return {"one_core": on(1), "two_cores": on(2)}

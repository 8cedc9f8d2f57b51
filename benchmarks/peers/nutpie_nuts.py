"""nutpie on explicit states."""

import functools
import time

import nutpie

from benchmarks.harness.clock import timed
from benchmarks.peers.nuts_models import build
from benchmarks.posterior import draws_of
from benchmarks.workloads import WORKLOADS


def _compile(workload: str, form: str):
    spec = WORKLOADS[workload]
    return nutpie.compile_pymc_model(build(spec.model, spec.load(), form), var_names=spec.parameters)


def _sample(compiled, seed: int = 1, **options):
    return nutpie.sample(compiled, cores=1, seed=seed, progress_bar=False, save_warmup=False, **options)


@functools.cache
def _first_draw(workload: str, form: str):
    compiled = _compile(workload, form)
    _sample(compiled, chains=1, draws=2, tune=10)
    return compiled


def sample(workload: str, form: str, chains: int, budget: dict, seed: int) -> dict:
    compiled, compile_seconds = timed(lambda: _first_draw(workload, form))
    trace, seconds = timed(lambda: _sample(compiled, seed, chains=chains, **budget))
    divergences = int(trace.sample_stats["diverging"].sum())
    return {
        "draws": draws_of(trace, WORKLOADS[workload].parameters),
        "loop_seconds": seconds,
        "compile_seconds": compile_seconds,
        "setting": f"{chains} chains of {trace.posterior.sizes['draw']:,} draws, {divergences} divergent",
    }


def start(workload: str, form: str) -> dict:
    """Everything before sampling proper, with the time of day at which it is done."""
    _first_draw(workload, form)
    return {"finished_at": time.time()}

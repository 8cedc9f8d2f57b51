"""`sample_states` on a default fit of W2."""

import tracemalloc

import numpy as np
import pymc as pm

import pmc_smc as smc
from benchmarks.harness.clock import timed
from benchmarks.product.models import build
from benchmarks.workloads import WORKLOADS


def paths(paths: int) -> dict:
    model = build("volatility", WORKLOADS["w2"].load())
    options = {"model": model, "progressbar": False, "random_seed": 1}

    def fit(draws: int, chains: int):
        return pm.sample(draws, chains=chains, cores=1, compute_convergence_checks=False, **options)

    def megabytes_beyond_result(trace) -> float:
        tracemalloc.start()
        result = smc.sample_states(trace, **options).states["y_state"].nbytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return (peak - result) / 1e6

    smc.sample_states(fit(5, 1), **options)
    trace, sampling_seconds = timed(lambda: fit(paths // 4, 4))
    twice = trace.isel(draw=np.tile(np.arange(paths // 4), 2))
    return {
        "paths": paths,
        "sampling_seconds": sampling_seconds,
        "seconds": timed(lambda: smc.sample_states(trace, **options))[1],
        "megabytes": [megabytes_beyond_result(each) for each in (trace, twice)],
    }

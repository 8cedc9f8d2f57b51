"""pypomp's own measles and cholera models, at the published estimates."""

import jax
import numpy as np
import pypomp
from pypomp.core.parameters.pomp import PompParameters

from benchmarks.harness.clock import timed


def _measles(point: dict):
    parameters = PompParameters(point | {"R_0": 0.97, "mu": 0.02})
    return pypomp.models.UKMeasles.pomp("London", parameters, model="001", clean=True)


def filter_runs(name: str, point: dict, n_particles: int, runs: int) -> dict:
    model = _measles(point) if name == "measles" else pypomp.models.dacca()

    def run(seed: int) -> float:
        model.pfilter(n_particles, key=jax.random.key(seed))
        return float(np.ravel(model.results_history[-1].logLiks)[0])

    run(0)
    logliks, seconds = timed(lambda: [run(seed) for seed in range(1, runs + 1)])
    return {"logliks": logliks, "seconds": seconds / runs}

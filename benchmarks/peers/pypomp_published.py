"""pypomp's own measles and cholera models, at the published estimates."""

from collections.abc import Iterator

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


_CHOLERA_NAMES = {"eps": "epsilon", "deltaI": "m", "sd_beta": "sigma", "logbeta": "bs", "logomega": "omegas"}
_SHARES = ("S_0", "E_0", "I_0")
_STEP, _START_STEP, _COOLING = 0.02, 0.1, 0.7  # The usual sds, and their change from one round to the next.


def _names(name: str, variable: str, value: np.ndarray) -> list[str]:
    theirs = _CHOLERA_NAMES.get(variable, variable) if name == "cholera" else variable
    return [f"{theirs}{i + 1}" for i in range(len(value))] if np.ndim(value) else [theirs]


def iterated_filtering(
    name: str, start: dict, n_particles: int, iterations: int, rounds: int
) -> Iterator[tuple[dict, float]]:
    """IF2's estimate after each round of so many iterations, with the round's CPU seconds."""
    names = {variable: _names(name, variable, value) for variable, value in start.items()}
    free = {key: float(x) for v in start for key, x in zip(names[v], np.ravel(start[v]), strict=True)}
    model = _measles(free) if name == "measles" else pypomp.models.dacca()
    (theta,), shares = model.theta.params(as_list=True), set(_SHARES) & set(free)
    model.theta = PompParameters(theta | free)
    steps = dict.fromkeys(theta, 0.0) | dict.fromkeys(free, _STEP) | dict.fromkeys(shares, _START_STEP)

    def run(done: int) -> dict:
        cooled = pypomp.RWSigma({key: sd * _COOLING**done for key, sd in steps.items()}, sorted(shares))
        model.mif(n_particles, iterations, cooled.geometric_cooling(0.5), key=jax.random.key(done))
        return model.theta.params(as_list=True)[0]

    for done in range(rounds):
        theta, seconds = timed(lambda done=done: run(done))
        scale = 0.97 / theta["R_0"] if shares else 1  # Our model fixes the last share.
        theta |= {key: scale * theta[key] for key in shares}
        yield {v: np.reshape([theta[key] for key in names[v]], np.shape(start[v])) for v in start}, seconds

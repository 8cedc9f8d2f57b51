"""The smoothers of `particles` on W2. Needs `PARTICLES_PYTHON`."""

from importlib.metadata import version

import numpy as np
import particles
from particles import state_space_models

from benchmarks.harness.clock import timed
from benchmarks.peers.particles.models import Volatility
from benchmarks.workloads import WORKLOADS

_PARTICLES = 128  # These give a log-likelihood variance near 1.
_METHODS = {
    "ancestor tracing": lambda history: history.extract_one_trajectory(),
    "backward sampling": lambda history: history.backward_sampling_ON2(1),
    "backward sampling by MCMC": lambda history: history.backward_sampling_mcmc(1),
}


def paths(paths: int, timed_paths: int) -> dict:
    workload = WORKLOADS["w2"]
    model = Volatility(**{name: estimate.mean for name, estimate in workload.reference.items()})
    bootstrap = state_space_models.Bootstrap(ssm=model, data=workload.load())
    np.random.seed(1)

    def history(n_particles: int):
        run = particles.SMC(fk=bootstrap, N=n_particles, store_history=True, collect="off")
        run.run()
        return run.hist

    def seconds(method) -> float:
        method(history(_PARTICLES))
        return (
            timed(lambda: [method(history(_PARTICLES)) for _ in range(timed_paths)])[1] * paths / timed_paths
        )

    return {
        "paths": paths,
        "seconds": {name: seconds(method) for name, method in _METHODS.items()},
        "one_point_seconds": timed(lambda: history(paths).backward_sampling_mcmc(paths))[1],
        "versions": {"particles": version("particles")},
    }

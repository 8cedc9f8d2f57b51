"""SMC2 of `particles` on W2. Needs `PARTICLES_PYTHON`."""

from importlib.metadata import version

import numpy as np
import particles
from particles import distributions, smc_samplers

from benchmarks.harness.clock import timed
from benchmarks.peers.particles.models import Volatility
from benchmarks.workloads import WORKLOADS

# Python's overhead for each time step makes this many state particles nearly free.
_STATE_PARTICLES = 200


def _model(mu, phi_unit, sigma):
    return Volatility(mu=mu, phi=2 * phi_unit - 1, sigma=sigma)


def evidence(length: int, draws: int, runs: int) -> dict:
    y = WORKLOADS["w2"].load()[:length]
    prior = distributions.StructDist(
        {
            "mu": distributions.Normal(0, 2),
            "phi_unit": distributions.Beta(20, 1.5),
            "sigma": distributions.TruncNormal(0, 1, 0, np.inf),
        }
    )

    def run(rows: np.ndarray) -> float:
        # Two independent moves after each resampling: the library's cheapest way to renew a cloud.
        move = smc_samplers.AdaptiveMCMCSequence(smc_samplers.ArrayIndependentMetropolis(1.2), len_chain=3)
        model = smc_samplers.SMC2(_model, prior, rows, init_Nx=_STATE_PARTICLES, wastefree=False, move=move)
        sampler = particles.SMC(fk=model, N=draws, collect="off")
        sampler.run()
        return sampler.logLt

    np.random.seed(1)
    with np.errstate(all="ignore"):
        run(y[:3])
        estimates, seconds = timed(lambda: [run(y) for _ in range(runs)])
    return {
        "estimates": estimates,
        "seconds": seconds / runs,
        "draws": draws,
        "versions": {"particles": version("particles")},
    }

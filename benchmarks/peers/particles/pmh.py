"""The PMMH sampler of `particles`. Needs `PARTICLES_PYTHON`."""

from importlib.metadata import version

import numpy as np
import particles
from particles import distributions, mcmc, state_space_models

from benchmarks.harness.clock import seconds_per_call, timed
from benchmarks.peers.particles.models import MODELS
from benchmarks.peers.pmh_targets import TARGETS, chain_result, iterations_within
from benchmarks.workloads import WORKLOADS

# Python's overhead for each time step makes this many particles nearly free.
_FEWEST_PARTICLES = 500


class _Prior(distributions.StructDist):
    def __init__(self, names: tuple[str, ...], log_prior):
        super().__init__({name: distributions.Normal() for name in names})
        self.names, self.log_prior = names, log_prior

    def logpdf(self, theta):
        return self.log_prior(np, *(theta[name] for name in self.names))


def sample(workload: str, seconds: float, seed: int) -> dict:
    target, names, y = TARGETS[workload], WORKLOADS[workload].parameters, WORKLOADS[workload].load()
    n_particles = max(_FEWEST_PARTICLES, target.guided_particles or target.n_particles)
    filter_class = state_space_models.GuidedPF if target.guided_particles else state_space_models.Bootstrap
    np.random.seed(seed)

    def model_at(**position):
        natural = target.natural(np, *(position[name] for name in names))
        return MODELS[workload](**dict(zip(names, natural, strict=True)))

    def run_filter():
        model = model_at(**dict(zip(names, target.start, strict=True)))
        particles.SMC(fk=filter_class(ssm=model, data=y), N=n_particles, collect="off").run()

    _, first_call = timed(run_filter)
    filter_seconds = seconds_per_call(run_filter, 0.2, batches=3)
    prior = _Prior(names, target.log_prior)
    start = np.zeros(1, prior.dtype)
    for name, value in zip(names, target.start, strict=True):
        start[name] = value
    # The walk follows the order of the prior's fields, which the library sorts.
    order = [names.index(name) for name in start.dtype.names]
    sampler = mcmc.PMMH(
        ssm_cls=model_at,
        fk_cls=filter_class,
        prior=prior,
        data=y,
        Nx=n_particles,
        niter=iterations_within(seconds, filter_seconds),
        theta0=start,
        adaptive=False,
        rw_cov=target.proposal_cov[np.ix_(order, order)],
    )
    _, loop_seconds = timed(sampler.run)
    positions = np.column_stack([sampler.chain.theta[name] for name in names])
    return chain_result(
        workload, positions, n_particles, "guided" if target.guided_particles else "bootstrap"
    ) | {
        "loop_seconds": loop_seconds,
        "compile_seconds": max(0.0, first_call - filter_seconds),
        "versions": {"particles": version("particles")},
    }

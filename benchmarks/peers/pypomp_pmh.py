"""pypomp's PMCMC, through its functional interface and with a vectorised transition."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pypomp
from jax import random

from benchmarks.harness.clock import seconds_per_call, timed
from benchmarks.peers.jax_models import MODELS
from benchmarks.peers.pmh_targets import TARGETS, chain_result, iterations_within
from benchmarks.workloads import WORKLOADS


def _structure(workload: str):
    """pypomp matches these functions' arguments by name. Its parameters are on the walk's scale."""
    model, target, names = MODELS[workload], TARGETS[workload], WORKLOADS[workload].parameters
    y = WORKLOADS[workload].load().astype(float)

    def natural(theta_):
        return target.natural(jnp, *(theta_[name] for name in names))

    def rinit(theta_, key, covars, t0):
        return model.initial(natural(theta_), random.normal(key))

    @pypomp.vectorized
    def rproc(X_, theta_, key, covars, t, dt):
        return model.move(natural(theta_), X_, model.noise(key, next(iter(X_.values())).shape))

    def dmeas(Y_, X_, theta_, covars, t):
        return model.log_density(natural(theta_), X_, Y_["y"])

    def dprior(theta_):
        return target.log_prior(jnp, *(theta_[name] for name in names))

    return pypomp.Pomp(
        ys=pd.DataFrame({"y": y}, index=np.arange(1.0, len(y) + 1)),
        theta=pypomp.PompParameters(dict(zip(names, map(float, target.start), strict=True))),
        statenames=list(model.initial(target.natural(jnp, *target.start), jnp.zeros(()))),
        t0=0.0,
        nstep=model.substeps,
        rinit=rinit,
        rproc=rproc,
        dmeas=dmeas,
        dprior=dprior,
    ).to_struct()


def sample(workload: str, seconds: float, seed: int) -> dict:
    target, names = TARGETS[workload], list(WORKLOADS[workload].parameters)
    structure = _structure(workload)
    assert list(structure.param_names) == names
    start, keys = jnp.array([target.start]), random.split(random.key(seed), 1)
    proposal = pypomp.MVNRWFull(target.proposal_cov, names)

    @jax.jit
    def loglik(start, keys):
        return pypomp.functional.pfilter(structure, start, target.n_particles, keys[None])["logLik"]

    filter_seconds = seconds_per_call(lambda: loglik(start, keys).block_until_ready(), 0.2, batches=3)
    iterations = iterations_within(seconds, filter_seconds)

    def chain(start, keys):
        return pypomp.functional.pmcmc(structure, start, proposal, target.n_particles, iterations, keys)[2][
            0, 1:
        ]

    compiled, compile_seconds = timed(lambda: jax.jit(chain).lower(start, keys).compile())
    positions, loop_seconds = timed(lambda: np.asarray(compiled(start, keys)))
    result = chain_result(workload, positions, target.n_particles, "bootstrap")
    return result | {"loop_seconds": loop_seconds, "compile_seconds": compile_seconds}

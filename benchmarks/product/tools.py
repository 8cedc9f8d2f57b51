"""Models with an exact likelihood, sampled by PMH and by NUTS on that same likelihood."""

import functools

import numpy as np
import pymc as pm

import pmc_smc as smc
from benchmarks import exact_cases, priors, workloads
from benchmarks.harness.clock import timed
from benchmarks.posterior import draws_of

_COEFFICIENTS, _REGIME_ROWS = 50, 1_000


def _autoregression() -> None:
    smc.LGSS("y", *priors.lgss(), observed=workloads.WORKLOADS["w1b"].load(), filter="auto")


def _regression() -> None:
    errors = workloads.WORKLOADS["w1b"].load()
    design, (phi, sigma_v, sigma_e) = workloads.regressors(len(errors), _COEFFICIENTS), priors.lgss()
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Normal.dist(phi * x, sigma_v),
        observation=lambda x, mean: pm.Normal.dist(mean + x, sigma_e),
        covariates={"mean": priors.regression(design)},
        observed=design @ np.linspace(-0.5, 0.5, _COEFFICIENTS) + errors,
    )


def _regimes() -> None:
    moves = pm.Dirichlet("moves", 1 + 8 * np.eye(3))
    means, sd = pm.Normal("means", exact_cases.REGIME_MEANS, 0.5), pm.HalfNormal("sd", 2)
    smc.StateSpace(
        "y",
        initial=0,
        transition=lambda k: pm.Categorical.dist(moves[k]),
        observation=lambda k: pm.Normal.dist(means[k], sd),
        observed=exact_cases.regime_series(_REGIME_ROWS),
    )


_CASES = {"autoregression": _autoregression, "regression": _regression, "regimes": _regimes}


@functools.cache
def _prepared(case: str, sampler: str) -> tuple:
    """The variables' names, and a function that samples them, which a short call has compiled."""
    with pm.Model() as model:
        _CASES[case]()
    exact = smc.exact_model(model)
    if sampler == "nutpie":
        import nutpie

        compiled = nutpie.compile_pymc_model(exact)

        def run(seed: int, **options):
            return nutpie.sample(compiled, cores=1, seed=seed, progress_bar=False, **options)
    else:

        def run(seed: int, **options):
            return pm.sample(model=model, cores=1, random_seed=seed, progressbar=False, **options)

    run(1, chains=2, draws=100, tune=30)
    return tuple(rv.name for rv in exact.free_RVs), run


def sample(case: str, sampler: str, chains: int, budget: dict, seed: int) -> dict:
    (names, run), compile_seconds = timed(lambda: _prepared(case, sampler))
    trace, seconds = timed(lambda: run(seed, chains=chains, **budget))
    return {"draws": draws_of(trace, names), "loop_seconds": seconds, "compile_seconds": compile_seconds}

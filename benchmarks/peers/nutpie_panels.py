"""nutpie on a panel's explicit states."""

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

from benchmarks import panel_cases
from benchmarks.harness.clock import timed
from benchmarks.posterior import draws_of


def sample(n_series: int, form: str, states: str, budget: dict) -> dict:
    y = panel_cases.counts(n_series, form)
    with pm.Model() as model:
        phi, sigma, level = panel_cases.priors(n_series, form)
        level = level[:, None] if level.ndim else level
        if states == "centred":
            log_rate = pm.Flat("states", shape=y.shape)
            x = log_rate - level
            means = pt.concatenate([pt.zeros((n_series, 1)), phi * x[:, :-1]], axis=1)
            pm.Potential("moves", pm.logp(pm.Normal.dist(means, sigma), x).sum())
        else:
            lags = np.arange(y.shape[1]) - np.arange(y.shape[1])[:, None]
            responses = sigma * ((lags == 0) + (lags > 0) * phi ** np.maximum(lags, 1))
            log_rate = level + pm.Normal("shocks", shape=y.shape) @ responses
        pm.Poisson("y", pt.exp(log_rate), observed=y)
    compiled = nutpie.compile_pymc_model(model, var_names=panel_cases.FORMS[form])
    options = {"chains": 1, "cores": 1, "seed": 1, "progress_bar": False, "save_warmup": False}
    trace, seconds = timed(lambda: nutpie.sample(compiled, **options, **budget))
    return {"draws": draws_of(trace, panel_cases.FORMS[form]), "loop_seconds": seconds}

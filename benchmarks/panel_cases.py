"""Panels of short count series, whose log rates are a level plus an autoregression."""

import numpy as np

ROWS = 20
SHARED = ("phi", "sigma", "mean")
FORMS = {
    "pooled": SHARED,
    "centred": (*SHARED, "spread", "level"),
    "noncentred": (*SHARED, "spread", "level"),
}


def counts(n_series: int, form: str) -> np.ndarray:
    rng = np.random.default_rng(n_series)
    states = 0.4 * rng.standard_normal((n_series, ROWS))
    for row in range(1, ROWS):
        states[:, row] += 0.7 * states[:, row - 1]
    return rng.poisson(np.exp(rng.normal(1, 0.5 * (form != "pooled"), (n_series, 1)) + states))


def priors(n_series: int, form: str) -> tuple:
    """phi, sigma, and the level: one for all series if pooled, and otherwise a random effect."""
    import pymc as pm

    phi, sigma, mean = pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma"), pm.Normal("mean", 0, 2)
    if form == "pooled":
        return phi, sigma, mean
    spread = pm.HalfNormal("spread")
    if form == "centred":
        return phi, sigma, pm.Normal("level", mean, spread, shape=n_series)
    return phi, sigma, pm.Deterministic("level", mean + spread * pm.Normal("z", shape=n_series))

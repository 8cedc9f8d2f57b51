"""The data and priors that both sides share. Each prior is a function that adds it to the model."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special
from statsmodels.datasets import macrodata

_QUARTERS = 135
FIRST_RATE, RATE_FLOOR = 2.8, 2.0  # The floor is high, so that it hides two stretches of the data.
EULER_STEPS, LEAST_RATE = 2, 0.01


def _standardised(columns: np.ndarray) -> np.ndarray:
    return (columns - columns.mean(axis=0)) / columns.std(axis=0)


def _regimes(rng: np.random.Generator, stay: tuple[float, float]) -> np.ndarray:
    regime = 1
    return np.array([regime := regime ^ (rng.random() > stay[regime]) for _ in range(_QUARTERS)])


def inflation() -> np.ndarray:
    return macrodata.load_pandas().data["infl"].to_numpy()[1:]


def indicators() -> np.ndarray:
    """Four growth rates and two changes in rates."""
    frame = macrodata.load_pandas().data
    levels = np.c_[np.log(frame[["realgdp", "realcons", "realinv", "realdpi"]]), frame[["unemp", "tbilrate"]]]
    return _standardised(np.diff(levels, axis=0))


def lagged_rates() -> tuple[np.ndarray, np.ndarray]:
    """Inflation, unemployment and interest, and as regressors a one and the quarter before."""
    rates = _standardised(macrodata.load_pandas().data[["infl", "unemp", "tbilrate"]].to_numpy()[1:])
    return rates[1:], np.insert(rates[:-1], 0, 1, axis=1)


def bill_rates() -> tuple[np.ndarray, np.ndarray]:
    """The Treasury bill rate in three of every five quarters, at random, and their times in years."""
    rates = macrodata.load_pandas().data["tbilrate"].to_numpy()
    kept = np.flatnonzero(np.random.default_rng(5).random(len(rates)) < 0.6)
    return rates[kept], (kept + 1) / 4


def floored_rates() -> np.ndarray:
    return np.maximum(macrodata.load_pandas().data["tbilrate"].to_numpy(), RATE_FLOOR)


def growth() -> np.ndarray:
    """Simulated from Hamilton's model, near his estimates for US GNP."""
    rng, gaps = np.random.default_rng(1), [0.0] * 4
    for _ in range(_QUARTERS):
        gaps.append(rng.normal(np.dot([-0.2, -0.25, -0.05, 0.0], gaps[-4:]), 0.77))
    return np.array([-0.36, 1.16])[_regimes(rng, (0.75, 0.9))] + gaps[4:]


def output() -> np.ndarray:
    """Simulated: a trend whose drift switches, plus a cycle."""
    rng, cycle = np.random.default_rng(2), [0.0] * 2
    for _ in range(_QUARTERS):
        cycle.append(rng.normal(1.25 * cycle[-1] - 0.38 * cycle[-2], 0.77))
    return np.array([-1.4, 0.95])[_regimes(rng, (0.5, 0.93))].cumsum() + cycle[2:]


def captures() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Simulated sightings of 380 animals, whether each is marked yet, and the winters' severity."""
    rng = np.random.default_rng(3)
    winter, is_marked = rng.normal(size=19), np.arange(19) >= np.repeat(np.arange(19), 20)[:, None]
    survives = rng.random(is_marked.shape) < special.expit(0.6 - 0.3 * winter)
    seen = np.cumprod(survives | ~is_marked, axis=1) * (rng.random(is_marked.shape) < 0.4)
    return np.where(is_marked, seen, np.nan), is_marked.astype(float), winter


def site_counts() -> tuple[np.ndarray, np.ndarray]:
    """Simulated counts as (site, year, visit), and each site's habitat."""
    rng = np.random.default_rng(4)
    habitat = rng.normal(size=200)
    sizes = [rng.poisson(np.exp(1.5 + 0.5 * habitat))]
    while len(sizes) < 6:
        sizes.append(rng.binomial(sizes[-1], 0.7) + rng.poisson(1.2, 200))
    return rng.binomial(np.transpose(sizes)[..., None], 0.5, (200, 6, 3)), habitat


def trend_prior():
    return pm.HalfNormal("volatility", 0.3, shape=2)


def factor_prior():
    loadings = pt.concatenate([[1.0], pm.Normal("loadings", [0.8, 0.8, 0.5, -0.8, 0.4], 0.25)])
    errors = pm.LogNormal("errors", -0.5, 0.5, shape=6)
    return loadings, errors, pm.Uniform("phi", -1, 1), pm.HalfNormal("volatility", 0.3)


FIRST_COEFFICIENTS = np.insert(0.8 * np.eye(3), 0, 0, axis=1)


def var_prior():
    return pm.HalfNormal("drift", 0.02, shape=3), pm.HalfNormal("volatility", 0.3, shape=3)


def _rate_scales():
    """Of the shocks, and of the errors of measurement."""
    return pm.HalfNormal("sigma"), pm.LogNormal("error", -1.5, 0.5)


def diffusion_prior():
    return pm.LogNormal("reversion", -1.5), pm.LogNormal("level", 1.6, 0.5), *_rate_scales()


def shadow_prior():
    return pm.Normal("level", 5, 2), pm.Beta("phi", 20, 1.5), *_rate_scales()


def regime_prior(low: float):
    """The chances of staying, the regimes' means, and the shocks' sd."""
    return pm.Beta("stay", 8, 2, shape=2), pm.Normal("means", [low, 1], 0.5), pm.HalfNormal("sigma")


def hamilton_prior():
    return *regime_prior(-0.5), pm.Normal("ar", 0, 0.3, shape=4)


def kim_prior():
    return *regime_prior(-1.0), pm.Normal("ar", [1.2, -0.35], 0.2)


def capture_prior(winter: np.ndarray):
    """Each winter's survival, and the chance of a sighting."""
    logit = pm.math.logit(pm.Beta("survival", 1, 1)) + pm.Normal("slope", 0, 2) * winter
    return pm.math.sigmoid(logit), pm.Beta("detection", 1, 1)


def count_prior(habitat: np.ndarray):
    """Each site's first abundance, then survival, arrivals and detection."""
    first = pt.exp(pm.Normal("level", 1, 1) + pm.Normal("slope") * habitat)
    return first, pm.Beta("survival", 1, 1), pm.HalfNormal("arrivals", 2), pm.Beta("detection", 1, 1)

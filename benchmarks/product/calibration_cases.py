"""The models to calibrate. Each is written in PyMC and in plain NumPy, so that one checks the other."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc

ROWS = 20
_POPULATION, _FIRST_CASES, _SUBSTEPS = 60, 4, 2

type Simulated = tuple[dict[str, float], np.ndarray, np.ndarray]
"""The parameters (of a vector, its first entry), the path of the ranked state, and the data."""


@dataclass(frozen=True)
class Case:
    define: Callable[..., None]
    simulate: Callable[[np.random.Generator], Simulated]
    ranked_state: dict[str, str] = field(default_factory=dict)

    def model(self, **options: object) -> pm.Model:
        with pm.Model() as model:
            self.define(observed=pm.Data("data", np.zeros(ROWS)), **options)
        return model


def _path(state: float, move: Callable[[float], float]) -> np.ndarray:
    return np.array([state := move(state) for _ in range(ROWS)])


def _lgss(**options: object) -> None:
    phi = pm.Uniform("phi", -1, 1)
    smc.LGSS("y", phi, pm.LogNormal("sigma_v", 0, 0.4), pm.LogNormal("sigma_e", -0.5, 0.4), **options)


def _simulate_lgss(rng: np.random.Generator) -> Simulated:
    phi, sigma_v, sigma_e = rng.uniform(-1, 1), rng.lognormal(0, 0.4), rng.lognormal(-0.5, 0.4)
    path = _path(0.0, lambda x: rng.normal(phi * x, sigma_v))
    return {"phi": phi, "sigma_v": sigma_v, "sigma_e": sigma_e}, path, rng.normal(path, sigma_e)


def _volatility(**options: object) -> None:
    mu, phi = pm.Normal("mu", 0, 1), pm.Uniform("phi", 0, 0.95)
    smc.StochasticVolatility("y", mu, phi, pm.LogNormal("sigma", -0.5, 0.4), **options)


def _simulate_volatility(rng: np.random.Generator) -> Simulated:
    mu, phi, sigma = rng.normal(0, 1), rng.uniform(0, 0.95), rng.lognormal(-0.5, 0.4)
    path = _path(
        rng.normal(mu, sigma / np.sqrt(1 - phi**2)), lambda x: rng.normal(mu + phi * (x - mu), sigma)
    )
    return {"mu": mu, "phi": phi, "sigma": sigma}, path, rng.normal(0, np.exp(path / 2))


def _ricker(**options: object) -> None:
    """The state is the logarithm of the population."""
    log_r, sigma = pm.Normal("log_r", 2, 0.4), pm.LogNormal("sigma", -1.2, 0.3)
    scale = pm.LogNormal("scale", 1.5, 0.3)
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Normal.dist(log_r + x - pt.exp(x), sigma),
        observation=lambda x: pm.Poisson.dist(scale * pt.exp(x)),
        **options,
    )


def _simulate_ricker(rng: np.random.Generator) -> Simulated:
    log_r, sigma, scale = rng.normal(2, 0.4), rng.lognormal(-1.2, 0.3), rng.lognormal(1.5, 0.3)
    sizes = _path(1.0, lambda size: size * np.exp(log_r - size + rng.normal(0, sigma)))
    return {"log_r": log_r, "sigma": sigma, "scale": scale}, np.log(sizes), rng.poisson(scale * sizes)


def _shocks(**options: object) -> None:
    mu, phi, sigma = pm.Normal("mu", 4, 1), pm.Uniform("phi", 0, 0.9), pm.LogNormal("sigma", -1.2, 0.3)
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.StudentT.dist(4, mu=phi * x, sigma=sigma),
        observation=lambda x: pm.Poisson.dist(pt.exp(mu + x)),
        **options,
    )


def _simulate_shocks(rng: np.random.Generator) -> Simulated:
    mu, phi, sigma = rng.normal(4, 1), rng.uniform(0, 0.9), rng.lognormal(-1.2, 0.3)
    path = _path(0.0, lambda x: phi * x + sigma * rng.standard_t(4))
    return {"mu": mu, "phi": phi, "sigma": sigma}, path, rng.poisson(np.exp(mu + path))


def _sir(**options: object) -> None:
    beta, gamma = pm.LogNormal("beta", -0.5, 0.3), pm.LogNormal("gamma", -1.5, 0.3)

    def move(x, dt):
        cases = pm.Binomial.dist(x["S"], 1 - pt.exp(-beta * x["I"] / _POPULATION * dt))
        cured = pm.Binomial.dist(x["I"], 1 - pt.exp(-gamma * dt))
        return {"S": x["S"] - cases, "I": x["I"] + cases - cured}

    smc.StateSpace(
        "y",
        initial={"S": _POPULATION - _FIRST_CASES, "I": _FIRST_CASES},
        transition=move,
        observation=lambda x: pm.Poisson.dist(0.3 * x["I"] + 0.5),
        substeps=_SUBSTEPS,
        **options,
    )


def _simulate_sir(rng: np.random.Generator) -> Simulated:
    beta, gamma = rng.lognormal(-0.5, 0.3), rng.lognormal(-1.5, 0.3)
    susceptible, infected, path = _POPULATION - _FIRST_CASES, _FIRST_CASES, np.empty(ROWS)
    for row in range(ROWS):
        for _ in range(_SUBSTEPS):
            cases = rng.binomial(susceptible, -np.expm1(-beta * infected / _POPULATION / _SUBSTEPS))
            cured = rng.binomial(infected, -np.expm1(-gamma / _SUBSTEPS))
            susceptible, infected = susceptible - cases, infected + cases - cured
        path[row] = infected
    return {"beta": beta, "gamma": gamma}, path, rng.poisson(0.3 * path + 0.5)


_TOWN, _FIRST_EXPOSED = 2_000, 15


def _seir(**options: object) -> None:
    """Transmission is multiplied by gamma white noise."""
    beta, noise = pm.LogNormal("beta", -0.2, 0.3), pm.LogNormal("noise", -1, 0.4)
    reported = pm.Beta("reported", 6, 6)

    def move(x, dt):
        force = beta * x["I"] / _TOWN * pm.Gamma.dist(dt / noise**2, noise**-2)
        exposed, ill = pm.Binomial.dist(x["S"], -pt.expm1(-force)), pm.Binomial.dist(x["E"], 0.3)
        cured = pm.Binomial.dist(x["I"], 0.2)
        return {
            "S": x["S"] - exposed,
            "E": x["E"] + exposed - ill,
            "I": x["I"] + ill - cured,
            "C": x["C"] + ill,
        }

    smc.StateSpace(
        "y",
        initial={"S": _TOWN - _FIRST_EXPOSED, "E": _FIRST_EXPOSED, "I": 0, "C": 0},
        transition=move,
        observation=lambda x: pm.Poisson.dist(reported * x["C"] + 0.5),
        substeps=_SUBSTEPS,
        accumulate=["C"],
        **options,
    )


def _simulate_seir(rng: np.random.Generator) -> Simulated:
    beta, noise, reported = rng.lognormal(-0.2, 0.3), rng.lognormal(-1, 0.4), rng.beta(6, 6)
    counts, path, cases = (
        np.array([_TOWN - _FIRST_EXPOSED, _FIRST_EXPOSED, 0]),
        np.empty(ROWS),
        np.zeros(ROWS),
    )
    for row in range(ROWS):
        for _ in range(_SUBSTEPS):
            force = beta * counts[2] / _TOWN * rng.gamma(1 / _SUBSTEPS / noise**2, noise**2)
            leaving = rng.binomial(counts, [-np.expm1(-force), 0.3, 0.2])
            counts += np.append(0, leaving[:2]) - leaving
            cases[row] += leaving[1]
        path[row] = counts[2]
    return {"beta": beta, "noise": noise, "reported": reported}, path, rng.poisson(reported * cases + 0.5)


_DESIGN = np.random.default_rng(0).standard_normal((ROWS, 47)) / np.sqrt(47)


def _regression(**options: object) -> None:
    """50 parameters, under a centred hierarchical prior."""
    phi, sigma, tau = pm.Uniform("phi", 0, 0.9), pm.LogNormal("sigma", -1.2, 0.3), pm.HalfNormal("tau", 0.7)
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Normal.dist(phi * x, sigma),
        observation=lambda x, eta: pm.Poisson.dist(pt.exp(1 + eta + x)),
        covariates={"eta": _DESIGN @ pm.Normal("beta", 0, tau, shape=_DESIGN.shape[1])},
        **options,
    )


def _simulate_regression(rng: np.random.Generator) -> Simulated:
    phi, sigma, tau = rng.uniform(0, 0.9), rng.lognormal(-1.2, 0.3), abs(rng.normal(0, 0.7))
    beta, path = rng.normal(0, tau, _DESIGN.shape[1]), _path(0.0, lambda x: rng.normal(phi * x, sigma))
    truth = {"phi": phi, "sigma": sigma, "tau": tau, "beta": beta[0]}
    return truth, path, rng.poisson(np.exp(1 + _DESIGN @ beta + path))


def _trend(**options: object) -> None:
    """The trend is linear Gaussian given its log variance."""
    volatility, error = pm.LogNormal("volatility", -1, 0.4), pm.LogNormal("error", -0.5, 0.4)

    def move(x):
        log = pm.Normal.dist(x["log"], volatility)
        return {"trend": pm.Normal.dist(x["trend"], pt.exp(log / 2)), "log": log}

    smc.StateSpace(
        "y",
        initial={"trend": pm.Normal.dist(), "log": pm.Normal.dist(0, 0.5)},
        transition=move,
        observation=lambda x: pm.Normal.dist(x["trend"], error),
        **options,
    )


def _simulate_trend(rng: np.random.Generator) -> Simulated:
    volatility, error = rng.lognormal(-1, 0.4), rng.lognormal(-0.5, 0.4)
    logs = _path(rng.normal(0, 0.5), lambda log: rng.normal(log, volatility))
    path = rng.normal() + rng.normal(0, np.exp(logs / 2)).cumsum()
    return {"volatility": volatility, "error": error}, path, rng.normal(path, error)


CASES = {
    "lgss": Case(_lgss, _simulate_lgss),
    "volatility": Case(_volatility, _simulate_volatility),
    "ricker": Case(_ricker, _simulate_ricker),
    "shocks": Case(_shocks, _simulate_shocks),
    "trend": Case(_trend, _simulate_trend, {"y_state_dim": "trend"}),
    "regression": Case(_regression, _simulate_regression),
    "sir": Case(_sir, _simulate_sir, {"y_state_dim": "I"}),
    "seir": Case(_seir, _simulate_seir, {"y_state_dim": "I"}),
}

"""The workloads' models, as a user would write them."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc
from benchmarks import priors, workloads


def _stationary_ar1(mu, phi, sigma) -> dict:
    return {
        "initial": pm.Normal.dist(mu, sigma / pt.sqrt(1 - phi**2)),
        "transition": lambda x: pm.Normal.dist(mu + phi * (x - mu), sigma),
    }


def _lgss(y):
    phi, sigma_v, sigma_e = priors.lgss()
    smc.LGSS("y", phi=phi, sigma_v=sigma_v, sigma_e=sigma_e, x0=0.0, observed=y)


def _volatility(prior, y):
    smc.StateSpace(
        "y", **_stationary_ar1(*prior()), observation=lambda x: pm.Normal.dist(0, pt.exp(x / 2)), observed=y
    )


def _ricker(y, **options):
    log_r, sigma, log_phi = priors.ricker()
    smc.StateSpace(
        "y",
        initial=workloads.RICKER_START,
        transition=lambda x: pm.Normal.dist(log_r + x - pt.exp(x), sigma),
        observation=lambda x: pm.Poisson.dist(pt.exp(log_phi + x)),
        observed=y,
        **options,
    )


def _vague_level(y):
    scales = [pm.LogNormal(name, 2.0, 3.0) for name in ("sigma_v", "sigma_e")]
    smc.LocalLevel("y", *scales, pm.Normal.dist(0, 3000), observed=y)


def _influenza(y):
    beta, mu_i, rho = priors.influenza()

    def transition(x, dt):
        def leaving(count, rate):
            return pm.Binomial.dist(count, 1 - pt.exp(-rate * dt))

        infected = leaving(x["S"], beta * x["I"] / workloads.SCHOOL_SIZE)
        confined = leaving(x["I"], mu_i)
        released = leaving(x["R1"], workloads.BED_LEAVING_RATE)
        return {
            "S": x["S"] - infected,
            "I": x["I"] + infected - confined,
            "R1": x["R1"] + confined - released,
        }

    smc.StateSpace(
        "y",
        initial={"S": workloads.SCHOOL_SIZE - 1, "I": 1, "R1": 0},
        transition=transition,
        observation=lambda x: pm.Poisson.dist(rho * x["R1"] + workloads.BACKGROUND_CASES),
        substeps=workloads.SCHOOL_SUBSTEPS,
        observed=y,
    )


def _polio(y):
    beta, phi, sigma = priors.polio()
    smc.StateSpace(
        "y",
        **_stationary_ar1(0.0, phi, sigma),
        observation=lambda x, eta: pm.Poisson.dist(pt.exp(eta + x)),
        covariates={"eta": workloads.polio_design(len(y)) @ beta},
        observed=y,
    )


def _student(y):
    phi, sigma_v, sigma_e = priors.lgss()
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.StudentT.dist(nu=workloads.STUDENT_DEGREES, mu=phi * x, sigma=sigma_v),
        observation=lambda x: pm.Normal.dist(x, sigma_e),
        observed=y,
    )


def _laplace(y):
    mu, phi, sigma = priors.counts()
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Laplace.dist(phi * x, sigma),
        observation=lambda x: pm.NegativeBinomial.dist(mu=pt.exp(mu + x), alpha=workloads.DISPERSION),
        observed=y,
    )


def _logistic(y):
    mu, phi, sigma = priors.counts()
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Logistic.dist(phi * x, sigma),
        observation=lambda x: pm.Poisson.dist(pt.exp(mu + x)),
        observed=y,
    )


def _binomial(y):
    smc.StateSpace(
        "y",
        **_stationary_ar1(*priors.counts()),
        observation=lambda x: pm.Binomial.dist(workloads.BINOMIAL_TRIALS, logit_p=x),
        observed=y,
    )


def _count_regression(count, y):
    eta, (phi, sigma) = priors.regression(workloads.regressors(len(y), count), 2.0), priors.autoregression()
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Normal.dist(phi * x, sigma),
        observation=lambda x, eta: pm.Poisson.dist(pt.exp(eta + x)),
        covariates={"eta": eta},
        observed=y,
    )


def _volatility_regression(count, y):
    smc.StateSpace(
        "y",
        **_stationary_ar1(*priors.volatility()),
        observation=lambda x, mean: pm.Normal.dist(mean, pt.exp(x / 2)),
        covariates={"mean": priors.regression(workloads.regressors(len(y), count))},
        observed=y,
    )


_MODELS = {
    "lgss": _lgss,
    "volatility": partial(_volatility, priors.volatility),
    "pound_dollar": partial(_volatility, priors.pound_dollar),
    "omxs30": partial(_volatility, priors.omxs30),
    "ricker": _ricker,
    "ricker_bootstrap": partial(_ricker, filter="bootstrap"),
    "vague_level": _vague_level,
    "influenza": _influenza,
    "polio": _polio,
    "student": _student,
    "laplace": _laplace,
    "logistic": _logistic,
    "binomial": _binomial,
    "counts_60": partial(_count_regression, 60),
    "counts_200": partial(_count_regression, 200),
    "returns_50": partial(_volatility_regression, 50),
}


def build(name: str, y: np.ndarray) -> pm.Model:
    with pm.Model() as model:
        _MODELS[name](y)
    return model

"""The workloads with every state as a variable, for NUTS.

The form decides how well NUTS mixes. "centred" samples the states, "noncentred" the transition noise,
and "residual" the observation noise, which suits nearly exact observations.
"""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from benchmarks import priors, workloads


def _previous(states, start):
    return pt.concatenate([[start], states[:-1]])


def _add_moves(states, transition) -> None:
    pm.Potential("moves", pm.logp(transition, states).sum())


def _ar1(form: str, length: int, level, phi, scale, noise=pm.Normal, **noise_parameters):
    """level + x_t, where x_t = phi x_{t-1} + scale_t noise_t from x_0 = 0."""
    if form == "noncentred":
        return level + pytensor.scan(
            lambda shock, state, phi: phi * state + shock,
            sequences=[scale * noise("noise", shape=length, **noise_parameters)],
            outputs_info=[pt.zeros(())],
            non_sequences=[phi],
            return_updates=False,
        )
    states = pm.Flat("states", shape=length)
    mean = level + phi * _previous(states - level, 0.0)
    spread = {{pm.Laplace: "b", pm.Logistic: "s"}.get(noise, "sigma"): scale}
    _add_moves(states, noise.dist(**noise_parameters | spread | {"mu": mean}))
    return states


def _stationary_ar1(form: str, length: int, level, phi, sigma):
    scale = pt.concatenate([[sigma / pt.sqrt(1 - phi**2)], pt.full(length - 1, sigma)])
    return _ar1(form, length, level, phi, scale)


def _lgss(y, form):
    phi, sigma_v, sigma_e = priors.lgss()
    if form == "residual":
        states = y - sigma_e * pm.Normal("residuals", shape=len(y))
        _add_moves(states, pm.Normal.dist(phi * _previous(states, 0.0), sigma_v))
    else:
        pm.Normal("y", _ar1(form, len(y), 0.0, phi, sigma_v), sigma_e, observed=y)


def _volatility(prior, y, form):
    pm.Normal("y", 0, pt.exp(_stationary_ar1(form, len(y), *prior()) / 2), observed=y)


def _ricker(y, form):
    """Centred only: chaos makes the states useless as functions of the noise."""
    log_r, sigma, log_phi = priors.ricker()
    states = pm.Flat("states", shape=len(y), initval=np.log((y + 0.5) / 10))
    previous = _previous(states, workloads.RICKER_START)
    _add_moves(states, pm.Normal.dist(log_r + previous - pt.exp(previous), sigma))
    pm.Poisson("y", pt.exp(log_phi + states), observed=y)


def _polio(y, form):
    beta, phi, sigma = priors.polio()
    log_rate = _stationary_ar1(form, len(y), workloads.polio_design(len(y)) @ beta, phi, sigma)
    pm.Poisson("y", pt.exp(log_rate), observed=y)


def _student(y, form):
    phi, sigma_v, sigma_e = priors.lgss()
    states = _ar1(form, len(y), 0.0, phi, sigma_v, pm.StudentT, nu=workloads.STUDENT_DEGREES)
    pm.Normal("y", states, sigma_e, observed=y)


def _laplace(y, form):
    log_means = _ar1(form, len(y), *priors.counts(), pm.Laplace, mu=0, b=1)
    pm.NegativeBinomial("y", mu=pt.exp(log_means), alpha=workloads.DISPERSION, observed=y)


def _logistic(y, form):
    log_means = _ar1(form, len(y), *priors.counts(), pm.Logistic, mu=0, s=1)
    pm.Poisson("y", pt.exp(log_means), observed=y)


def _binomial(y, form):
    log_odds = _stationary_ar1(form, len(y), *priors.counts())
    pm.Binomial("y", workloads.BINOMIAL_TRIALS, logit_p=log_odds, observed=y)


def _count_regression(count, y, form):
    eta = priors.regression(workloads.regressors(len(y), count), 2.0)
    pm.Poisson("y", pt.exp(_ar1(form, len(y), eta, *priors.autoregression())), observed=y)


def _volatility_regression(count, y, form):
    mean = priors.regression(workloads.regressors(len(y), count))
    pm.Normal("y", mean, pt.exp(_stationary_ar1(form, len(y), *priors.volatility()) / 2), observed=y)


_MODELS = {
    "lgss": _lgss,
    "volatility": partial(_volatility, priors.volatility),
    "pound_dollar": partial(_volatility, priors.pound_dollar),
    "omxs30": partial(_volatility, priors.omxs30),
    "ricker": _ricker,
    "polio": _polio,
    "student": _student,
    "laplace": _laplace,
    "logistic": _logistic,
    "binomial": _binomial,
    "counts_60": partial(_count_regression, 60),
    "counts_200": partial(_count_regression, 200),
    "returns_50": partial(_volatility_regression, 50),
}


def build(name: str, y: np.ndarray, form: str) -> pm.Model:
    with pm.Model() as model:
        _MODELS[name](y, form)
    return model

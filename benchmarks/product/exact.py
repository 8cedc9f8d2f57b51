"""Exact likelihoods through PyMC's compiled functions. The timed calls include the priors."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc
from benchmarks import exact_cases, priors
from benchmarks.harness.clock import seconds_per_call
from benchmarks.product.models import build


def kalman(workload: str, states: int, budget: float) -> dict:
    system = exact_cases.linear_system(workload, states)
    model = smc.exact_model(build("lgss", system.y)) if states == 1 else _linear_gaussian(system)
    values = [np.array(value) for value in exact_cases.KALMAN_POINT]
    with_gradient = model.logp_dlogp_function(ravel_inputs=True)
    with_gradient.set_extra_values({})
    loglik = _loglik(model)
    checks = _compile(model, [loglik, *pt.grad(loglik, model.value_vars)])(*values)
    return {
        "loglik": checks[0],
        "gradient": checks[1:],
        "loglik_seconds": _logp_seconds(model, values, budget),
        "gradient_seconds": seconds_per_call(lambda: with_gradient(exact_cases.KALMAN_POINT), budget),
    }


def forward(length: int, budget: float) -> dict:
    with pm.Model() as model:
        means = pm.Normal("means", 0, 5, shape=len(exact_cases.REGIME_MEANS))
        smc.HiddenMarkov(
            "y",
            P=exact_cases.REGIME_MOVES,
            observation=lambda k: pm.Normal.dist(means[k], 1.0),
            observed=exact_cases.regime_series(length),
        )
    values = [exact_cases.REGIME_MEANS]
    return {
        "loglik": _compile(model, _loglik(model))(*values),
        "loglik_seconds": _logp_seconds(model, values, budget),
    }


def _linear_gaussian(system: exact_cases.LinearSystem) -> pm.Model:
    states = len(system.rotation)
    with pm.Model() as model:
        phi, sigma_v, sigma_e = priors.lgss()
        smc.LinearGaussian(
            "y",
            A=phi * system.rotation,
            Q=sigma_v**2 * np.eye(states),
            C=system.design,
            R=sigma_e**2 * np.eye(1),
            m0=np.zeros(states),
            P0=system.initial_cov,
            observed=system.y[:, None],
        )
    return model


def _loglik(model: pm.Model):
    return model.logp(model.observed_RVs, jacobian=False)


def _compile(model: pm.Model, outputs):
    function = model.compile_fn(outputs, inputs=model.value_vars, point_fn=False)
    function.trust_input = True
    return function


def _logp_seconds(model: pm.Model, values: list[np.ndarray], budget: float) -> float:
    logp = _compile(model, model.logp())
    return seconds_per_call(lambda: logp(*values), budget)

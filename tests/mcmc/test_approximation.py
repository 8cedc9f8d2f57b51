"""Laplace's approximation against exact likelihoods, and its gradient against differences of its value."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pmc_smc as smc
from pmc_smc.mcmc.approximate import ApproximateTarget
from pmc_smc.mcmc.target import Target
from pmc_smc.model.flat_function import FlatFunction
from tests import oracles
from tests.building import exact, queue_model, ricker_counts, ricker_dynamics

ROWS = 40


def target_of(model):
    point = model.initial_point()
    target = Target(model, [value for value in model.value_vars if "seed" not in value.name], point)
    return target, target.flatten(point)


def trend(rng):
    """Two states, one shock, a random start and a gap."""
    y = rng.normal(size=ROWS).cumsum()
    y[5:9] = np.nan
    phi, sd, error = pm.Uniform("phi", 0, 1), pm.HalfNormal("sd"), pm.HalfNormal("error")
    smc.StateSpace(
        "y",
        initial=pm.Normal.dist(0, sd, shape=2),
        transition=lambda x: pt.stack([x[0] + x[1], pm.Normal.dist(phi * x[1], sd)]),
        observation=lambda x: pm.Normal.dist(x[0], error),
        observed=y,
        filter="twisted",
    )
    return y


def counts(rng):
    """A panel with sub-steps, that shares a covariate which varies."""
    eta, phi, sd = (
        rng.normal(size=(ROWS, 3)) @ pm.Normal("beta", shape=3),
        pm.Beta("phi", 4, 2),
        pm.Gamma("sd", 4, 8),
    )
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Normal.dist(phi * x, sd),
        observation=lambda x, eta: pm.Poisson.dist(pt.exp(eta + x)),
        covariates={"eta": eta},
        substeps=2,
        observed=rng.poisson(2, (2, ROWS)),
    )


def ricker(rng):
    dynamics = ricker_dynamics(pm.Normal("log_r", 1.5), pm.Gamma("sd", 3, 10), pm.Gamma("scale", 10, 1), 1.0)
    smc.StateSpace("y", **dynamics, observed=ricker_counts(1.5, 0.3, 10, 1.0, ROWS, 1))


def queue(rng):
    stay, arrivals = pm.Beta("stay", 6, 4), pm.Gamma("arrivals", 20, 1)
    smc.StateSpace(
        "y",
        initial=40,
        transition=lambda n: pm.Binomial.dist(n, stay) + pm.Poisson.dist(arrivals),
        observation=lambda n: pm.Poisson.dist(n + 0.5),
        observed=rng.poisson(45, ROWS),
    )


def test_a_linear_gaussian_likelihood_is_exact():
    with pm.Model() as model:
        y = trend(np.random.default_rng(1))
    target, position = target_of(model)
    (likelihood,) = target.likelihoods
    value = likelihood.estimator.approximate(likelihood.inputs(target.function(position)))
    move, noise = np.array([[1, 1], [0, 0.5]]), np.diag([0.0, 1.0])
    kalman = oracles.kalman(y[:, None], move, noise, np.eye(1, 2), np.eye(1), np.zeros(2), np.eye(2))
    assert value[0] == pytest.approx(kalman.loglik)


def test_a_move_of_counts_is_close():
    y = np.random.default_rng(1).poisson(4, ROWS)
    target, position = target_of(queue_model(y))
    (likelihood,) = target.likelihoods
    value = likelihood.estimator.approximate(likelihood.inputs(target.function(position)))
    assert value[0] == pytest.approx(oracles.queue(y).loglik, abs=0.05 * ROWS)


# The last two have nonlinear moves, whose second derivatives the gradient leaves out.
@pytest.mark.parametrize(("build", "error"), [(trend, 1e-5), (counts, 1e-3), (ricker, 0.02), (queue, 0.02)])
def test_the_gradient_is_that_of_the_value(build, error):
    rng = np.random.default_rng(1)
    with pm.Model() as model:
        build(rng)
    target, position = target_of(model)
    position += 0.1 * rng.normal(size=len(position))
    approximate = ApproximateTarget(target, position, tolerance=1e-13)
    steps = 1e-3 * np.eye(len(position))
    differences = [(approximate(position + h)[0] - approximate(position - h)[0]) / 2e-3 for h in steps]
    assert approximate.gradient(position) == pytest.approx(differences, abs=error * np.abs(differences).max())


def test_a_regime_has_no_approximation():
    with pm.Model() as model:
        stay = pm.Beta("stay", 4, 2)
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pt.where(pm.Bernoulli.dist(stay), x, pm.Normal.dist()),
            observation=lambda x: pm.Normal.dist(x, 1),
            observed=np.zeros(5),
        )
    assert not target_of(model)[0].has_gradient


def test_a_hidden_markov_model_has_its_exact_gradient():
    with pm.Model() as model:
        means, stay = pm.Normal("means", [-1, 1]), pm.Beta("stay", 4, 2)
        smc.StateSpace(
            "y",
            initial=0,
            transition=lambda x: pm.Categorical.dist(pt.stack([[stay, 1 - stay], [1 - stay, stay]])[x]),
            observation=lambda x: pm.Normal.dist(means[x], 1),
            observed=np.random.default_rng(1).normal(size=ROWS),
        )
    target, position = target_of(model)
    assert target.has_gradient
    approximate, steps = ApproximateTarget(target, position), 1e-4 * np.eye(3)
    differences = [(approximate(position + h)[0] - approximate(position - h)[0]) / 2e-4 for h in steps]
    assert approximate.gradient(position) == pytest.approx(differences, abs=1e-5)
    assert approximate.loglik == pytest.approx(exact(model, means=[-1, 1], stay=2 / 3))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, b: x @ b,
        lambda x, b: b @ x.T,
        lambda x, b: x.reshape(4, -1, 7) @ b,
        lambda x, b: x @ (x @ b)[:14].reshape((7, 2)),
    ],
)
def test_a_large_product_is_compiled_with_its_pullback(product):
    rng, symbol = np.random.default_rng(1), pt.tensor(shape=(7,))
    design, point = rng.normal(size=(200, 7)), rng.normal(size=7)
    function = FlatFunction([symbol], [(7,)], [product(design, symbol)])
    assert function.address
    assert function(point) == pytest.approx(product(design, point).ravel())
    weights = rng.normal(size=len(function(point)))
    expected = [weights @ product(design, unit).ravel() for unit in np.eye(7)]
    assert function.pullback(1)(np.append(point, weights)) == pytest.approx(expected)

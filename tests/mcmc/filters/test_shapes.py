"""Which observation densities a fitted filter may take to have one peak."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pmc_smc as smc
from pmc_smc.filters.catalogue import Shape
from pmc_smc.filters.shapes import has_shape
from tests.building import model_of

OBSERVATIONS = {
    "each state with Student t errors": (lambda x: pm.StudentT.dist(3, mu=x, sigma=0.1), True),
    "one state twice, with such errors": (lambda x: pm.StudentT.dist(3, mu=x[[0, 0, 1]], sigma=0.1), False),
    "one state's square": (lambda x: pm.Normal.dist(pt.stack([x[0], x[1], x[2] ** 2]), 0.1), False),
}


@pytest.mark.parametrize(("observation", "has_one_peak"), OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_peaks_are_counted_for_each_factor_of_the_density(observation, has_one_peak):
    rng = np.random.default_rng(0)
    model = model_of(
        initial=pm.Normal.dist(shape=3),
        transition=lambda x: pm.Normal.dist(0.5 * x, 1),
        observation=observation,
        observed=rng.uniform(0, 2, (30, 3)),
    )
    (likelihood,) = smc.PMH(model=model).target.likelihoods
    assert has_shape(likelihood.estimator, Shape.ONE_PEAK, "hedged", likelihood.fixed, rng) == has_one_peak


def heading(x):
    angle = pm.Normal.dist(pt.arctan2(x[1], x[0]), 0.5)
    return pt.stack([pt.cos(angle), pt.sin(angle)])


MOVES = {
    "reflected": (lambda x: abs(pm.Normal.dist(0.7 * x, 0.5)), 1e-4, False),
    "reflected, and blurred by the observation": (lambda x: abs(pm.Normal.dist(0.7 * x, 0.5)), 0.2, True),
    "held at a floor": (lambda x: pt.maximum(pm.Normal.dist(0.7 * x, 0.5), 0), 1e-4, True),
    "a beta of small shapes": (lambda x: pm.Beta.dist(1 + x, 2 - x), 1e-4, True),
    "round a circle": (heading, 1e-4, True),
}


@pytest.mark.parametrize(("move", "error", "has_one_peak"), MOVES.values(), ids=MOVES)
def test_two_draws_that_explain_a_sharp_observation_are_two_peaks(move, error, has_one_peak):
    rng = np.random.default_rng(0)
    model = model_of(
        initial=np.full(2, 0.5),
        transition=move,
        observation=lambda x: pm.Normal.dist(x, error),
        observed=rng.uniform(0, 1, (30, 2)),
        filter="conditioned",
    )
    (likelihood,) = smc.PMH(model=model).target.likelihoods
    found = has_shape(likelihood.estimator, Shape.ONE_PEAK_IN_A_MOVE, "conditioned", likelihood.fixed, rng)
    assert found == has_one_peak

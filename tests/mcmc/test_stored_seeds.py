"""Stored traces are smoothed by replaying their seeds, so what a seed gives must never change."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pmc_smc.filters.choice import Choice, Method
from pmc_smc.machine.particles.job import Noise
from tests.building import data_logp, model_of

COUNTS = np.arange(30.0) * 7 % 11


def counts():
    return model_of(
        initial=pm.Normal.dist(1, 1),
        transition=lambda x: pm.Normal.dist(0.3 + 0.8 * x, 0.5),
        observation=lambda x: pm.Poisson.dist(pt.exp(x)),
        observed=COUNTS,
    )


@pytest.mark.parametrize(
    "seed, choice, estimate",
    [
        (0.8506242247131031, Choice(Method("twisted", Noise.ANTITHETIC), 16), -86.301615915),
        (0.8506242246967348, Choice(Method("bootstrap", Noise.LATTICE), 40), -85.995030848),
    ],
)
def test_a_stored_seed_gives_the_estimate_that_it_was_stored_with(seed, choice, estimate):
    assert Choice.in_seed(seed) == choice
    assert data_logp(counts(), y_seed=np.array(seed)) == pytest.approx(estimate, abs=1e-7)


@pytest.mark.parametrize(
    "seed, name, observation, estimate",
    [
        (0.8506242247331128, "defensive", lambda x: pm.Normal.dist(x, 1), -131.030446226),
        (0.8506242247476647, "linearised", lambda x: pm.Poisson.dist(pt.exp(x)), -88.591246302),
    ],
)
def test_so_does_one_for_heavy_tailed_moves(seed, name, observation, estimate):
    model = model_of(
        initial=1.0,
        transition=lambda x: pm.StudentT.dist(2, mu=0.3 + 0.8 * x, sigma=0.5),
        observation=observation,
        observed=COUNTS,
    )
    assert Choice.in_seed(seed) == Choice(Method(name, Noise.LATTICE), 24)
    assert data_logp(model, y_seed=np.array(seed)) == pytest.approx(estimate, abs=1e-7)


@pytest.mark.parametrize(
    "seed, choice, estimate",
    [
        (0.36792989688183475, Choice(Method("twisted", Noise.ANTITHETIC), 16), -82.958995239),
        (0.36792989692369815, Choice(Method("hedged", Noise.LATTICE), 256), -82.952826931),
    ],
)
def test_so_does_one_for_nonlinear_dynamics(seed, choice, estimate):
    model = model_of(
        initial=1.0,
        transition=lambda x: pm.Normal.dist(x + 0.5 - 0.1 * pt.exp(x), 0.5),
        observation=lambda x: pm.Poisson.dist(pt.exp(x)),
        observed=COUNTS,
    )
    assert Choice.in_seed(seed) == choice
    assert data_logp(model, y_seed=np.array(seed)) == pytest.approx(estimate, abs=1e-7)

"""As a parameter grows huge or tiny a model nears a simpler one, and rounding never lifts it past that."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.building import estimates, random_walk

HUGE = np.geomspace(1e11, 1e22, 45)
Y = np.array([3.0, 1, 4, 1, 5])

# The observation given a size, and the law that it approaches.
LAWS = {
    "StudentT": (lambda x, size: pm.StudentT.dist(size, mu=x, sigma=2), stats.norm(0.3, 2).logpdf),
    "BetaBinomial": (
        lambda x, size: pm.BetaBinomial.dist(size * x, size * (1 - x), n=9),
        stats.binom(9, 0.3).logpmf,
    ),
}


@pytest.mark.parametrize("name", LAWS)
def test_an_observation_density(name):
    observation, limit = LAWS[name]
    with pm.Model() as model:
        size = pm.HalfCauchy("size", 10)
        smc.StateSpace(
            "y", initial=0.3, transition=lambda x: x, observation=lambda x: observation(x, size), observed=Y
        )
    usual, *huge = (estimates(model, {"size": value}, 1, 1).item() for value in (1e8, *HUGE))
    assert usual == pytest.approx(limit(Y).sum(), abs=1e-4)
    assert max(huge) <= limit(Y).sum()


def test_a_transition_density():
    with pm.Model() as model:
        size = pm.HalfCauchy("size", 10)
        smc.StateSpace("y", **random_walk(transition=lambda x: pm.StudentT.dist(size, mu=x)), observed=Y)
    for value in HUGE:
        ratios = np.exp(
            estimates(model, {"size": value}, filter="defensive") - oracles.lgss(Y, 1, 1, 1).loglik
        )
        assert ratios.mean() <= 1 + 4 * stats.sem(ratios)


def test_another_term_of_the_model():
    with pm.Model() as model:
        size = pm.Flat("size")
        pm.StudentT("other", size, observed=Y)
        smc.LGSS("y", 0.5, size, 1.0, observed=Y)
    target = smc.PMH(model=model).target
    assert max(target.function(np.array([value]))[0] for value in HUGE) <= stats.norm.logpdf(Y).sum()


@pytest.mark.parametrize("name", ["twisted", "adapted", "defensive", "linearised", "conditioned"])
@pytest.mark.parametrize("level", [0, 1_000])
def test_observation_noise_near_the_last_digit_of_the_state(name, level):
    y = np.random.default_rng(1).normal(size=60).cumsum()
    with pm.Model() as model:
        error = pm.HalfNormal("error")
        smc.StateSpace(
            "y", **random_walk(observation=lambda x: pm.Normal.dist(level + x, error)), observed=level + y
        )
    limit = stats.norm.logpdf(np.diff(y, prepend=0)).sum()
    usual, *tiny = (
        estimates(model, {"error": e}, 50, filter=name) for e in (1e-8, *np.geomspace(1e-10, 1e-30, 41))
    )
    oracles.assert_unbiased(usual, limit)
    assert np.max(tiny) < limit + 12  # By Markov's inequality, 2,000 unbiased runs pass 99 times in 100.

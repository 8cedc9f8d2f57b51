"""Observations are whatever `pm.logp` accepts: each is scored as PyMC scores it, and can be drawn."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.building import INTERPRETED, data_logp, draw, estimates, exact, model_of

pytestmark = pytest.mark.usefixtures("interpreted")

NAN, STATE = np.nan, 0.7
REALS, POSITIVES, COUNTS, SHARES = [-1.5, 0.0, 2.0], [0.2, 1.0, 6.0], [0, 1, 7], [0.1, 0.5, 0.95]
PAIRS, COVARIANCE = [[0.1, 1.0], [-1.0, 2.0], [0.0, 0.0]], np.array([[2.0, 0.6], [0.6, 0.5]])


def laplace_logp(value, centre):
    return -pt.abs(value - centre) - np.log(2)


OBSERVATIONS = {
    "StudentT": (lambda x: pm.StudentT.dist(4 * x, mu=x, sigma=pt.exp(x)), REALS),
    "SkewNormal": (lambda x: pm.SkewNormal.dist(mu=x, sigma=1, alpha=2), REALS),
    "VonMises": (lambda x: pm.VonMises.dist(x, 2 * x), REALS),
    "ExGaussian": (lambda x: pm.ExGaussian.dist(x, 1, nu=2), REALS),
    "AsymmetricLaplace": (lambda x: pm.AsymmetricLaplace.dist(kappa=2, mu=x, b=1), REALS),
    "Gamma": (lambda x: pm.Gamma.dist(mu=pt.exp(x), sigma=1), POSITIVES),
    "LogNormal": (lambda x: pm.LogNormal.dist(x, 0.5), POSITIVES),
    "Weibull": (lambda x: pm.Weibull.dist(2, pt.exp(x)), POSITIVES),
    "Wald": (lambda x: pm.Wald.dist(x, 2), POSITIVES),
    "Beta": (lambda x: pm.Beta.dist(mu=pm.math.invlogit(x), nu=5), SHARES),
    "Bernoulli": (lambda x: pm.Bernoulli.dist(logit_p=x), [0, 1, 1]),
    "Binomial": (lambda x: pm.Binomial.dist(7, pm.math.invprobit(x)), COUNTS),
    "BetaBinomial": (lambda x: pm.BetaBinomial.dist(x, 2, n=8), COUNTS),
    "NegativeBinomial": (lambda x: pm.NegativeBinomial.dist(mu=pt.exp(x), alpha=3), COUNTS),
    "HyperGeometric": (lambda x: pm.HyperGeometric.dist(30, (20 * x).astype("int64"), 8), COUNTS),
    "Categorical": (lambda x: pm.Categorical.dist(logit_p=[0, x, -x]), [0, 2, 1]),
    "NormalMixture": (lambda x: pm.NormalMixture.dist([0.3, 0.7], mu=[x, -x], sigma=[1, 3]), REALS),
    "Mixture": (lambda x: pm.Mixture.dist([x, 1 - x], [pm.Normal.dist(x), pm.Laplace.dist(0, 2)]), REALS),
    "Mixture of counts": (lambda x: pm.Mixture.dist([0.5, 0.5], pm.Poisson.dist([x, 5 * x])), COUNTS),
    "ZeroInflatedPoisson": (lambda x: pm.ZeroInflatedPoisson.dist(x, pt.exp(x)), COUNTS),
    "ZeroInflatedBinomial": (lambda x: pm.ZeroInflatedBinomial.dist(0.6, 8, x), COUNTS),
    "ZeroInflatedNegativeBinomial": (
        lambda x: pm.ZeroInflatedNegativeBinomial.dist(x, mu=3, alpha=x),
        COUNTS,
    ),
    "HurdlePoisson": (lambda x: pm.HurdlePoisson.dist(x, pt.exp(x)), COUNTS),
    "HurdleGamma": (lambda x: pm.HurdleGamma.dist(x, alpha=2, beta=x), [0.0, 1.0, 2.5]),
    "HurdleLogNormal": (lambda x: pm.HurdleLogNormal.dist(0.6, x, 1), [0.0, 1.0, 2.5]),
    "Censored": (lambda x: pm.Censored.dist(pm.Normal.dist(x), -1.5, 2), REALS),
    "Censored counts": (lambda x: pm.Censored.dist(pm.Poisson.dist(5 * x), None, 7), COUNTS),
    "TruncatedNormal": (lambda x: pm.TruncatedNormal.dist(x, 2, lower=0, upper=9), POSITIVES),
    "Truncated": (lambda x: pm.Truncated.dist(pm.Gamma.dist(2, x), 0.1, 7), POSITIVES),
    "Truncated counts": (lambda x: pm.Truncated.dist(pm.Poisson.dist(3 * x), lower=1), [1, 2, 7]),
    "OrderedLogistic": (lambda x: pm.OrderedLogistic.dist(x, cutpoints=[-1, 0.5, 2]), [0, 3, 1]),
    "OrderedProbit": (lambda x: pm.OrderedProbit.dist(x, cutpoints=[-1, 0.5, 2]), [0, 3, 1]),
    "CustomDist": (
        lambda x: pm.CustomDist.dist(x, dist=lambda x, size: pt.exp(pm.Normal.dist(x, size=size))),
        POSITIVES,
    ),
    "CustomDist by functions": (
        lambda x: pm.CustomDist.dist(
            x, logp=laplace_logp, random=lambda x, rng, size: rng.laplace(x, size=size)
        ),
        REALS,
    ),
    "shifted and scaled": (lambda x: x + pt.exp(x) * pm.StudentT.dist(5), REALS),
    "shifted counts": (lambda x: pm.Poisson.dist(x) - 2, [-2, 0, 3]),
    "clipped": (lambda x: pt.clip(pm.Normal.dist(x), -1.5, 2), REALS),
    "rounded": (lambda x: pt.round(pm.Normal.dist(x, 2)), [-2, 0, 3]),
    "switch": (lambda x: pt.switch(x > 0, pm.Normal.dist(x), pm.Laplace.dist(0, 1)), REALS),
    "vector": (lambda x: pm.Normal.dist(x, [1, 2]), PAIRS),
    "stacked": (lambda x: pt.stack([pm.Normal.dist(x), pm.Laplace.dist(x, 2)]), PAIRS),
    "MvNormal": (lambda x: pm.MvNormal.dist([x, 0], x * COVARIANCE), PAIRS),
    "MvStudentT": (lambda x: pm.MvStudentT.dist(5, mu=[x, 0], scale=x * COVARIANCE), PAIRS),
    "Mixture of vectors": (
        lambda x: pm.Mixture.dist([0.4, 0.6], [pm.MvNormal.dist([s * x, 0], COVARIANCE) for s in (1, -1)]),
        PAIRS,
    ),
    "Multinomial": (lambda x: pm.Multinomial.dist(5, [x, 0.1, 0.9 - x]), [[5, 0, 0], [1, 2, 2]]),
    "DirichletMultinomial": (lambda x: pm.DirichletMultinomial.dist(5, [x, 1, 2]), [[5, 0, 0], [1, 2, 2]]),
    "Dirichlet": (lambda x: pm.Dirichlet.dist([x, 1, 2]), [[0.2, 0.3, 0.5], [0.7, 0.1, 0.2]]),
}


def still(observation, **kwargs):
    return {"initial": STATE, "transition": lambda x: x, "observation": observation} | kwargs


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_an_observation_is_scored_and_drawn_as_pymc_does(name):
    observation, values = OBSERVATIONS[name]
    count, reference = 300, observation(pt.constant(STATE, dtype="float64"))
    value = reference.type()
    density = pm.compile([value], pm.logp(reference, value).sum(), mode=INTERPRETED)
    expected = sum(density(np.asarray(row, value.dtype)) for row in values)
    padding = np.full((count - len(values), *np.shape(values)[1:]), NAN)
    model = model_of(**still(observation), observed=np.concatenate([padding, values]))
    assert np.isfinite(expected)
    assert estimates(model, replicates=1, n_particles=2)[0] == pytest.approx(expected, rel=1e-6)
    ours, theirs = (draws.reshape(count, -1) for draws in (draw(model["y"]), draw(reference, count)))
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 1e-4


def test_an_observation_with_a_density_alone_is_scored():
    model = model_of(**still(lambda x: pm.CustomDist.dist(x, logp=laplace_logp)), observed=REALS)
    assert estimates(model, replicates=1)[0] == pytest.approx(stats.laplace.logpdf(REALS, STATE).sum())


@pytest.mark.parametrize("container", [list, tuple, dict])
def test_independent_parts_are_scored_and_missed_separately(container):
    def observation(x):
        parts = {"cases": pm.Poisson.dist(x), "level": pm.Normal.dist(x - 100)}
        return parts if container is dict else container(parts.values())

    data = pd.DataFrame({"cases": [1, None, 3], "level": [-99.5, -100, None]})
    model = model_of(**still(observation), observed=data[["level", "cases"]] if container is dict else data)
    expected = stats.poisson.logpmf([1, 3], STATE).sum() + stats.norm.logpdf([0.5, 0], STATE).sum()
    assert estimates(model, replicates=1)[0] == pytest.approx(expected)
    assert (np.sign(draw(model["y"]) + 0.5) == [1, -1]).all()


@pytest.mark.parametrize("keys", [("cases", "level"), ("level", "cases")])
def test_named_parts_take_a_dict_of_series(keys):
    data = {"cases": [1, 3], "level": [0.5, 0.0]}
    parts = still(lambda x: {"cases": pm.Poisson.dist(x), "level": pm.Normal.dist(x)})
    model = model_of(**parts, observed={key: data[key] for key in keys})
    expected = stats.poisson.logpmf([1, 3], STATE).sum() + stats.norm.logpdf([0.5, 0], STATE).sum()
    assert estimates(model, replicates=1)[0] == pytest.approx(expected)


def test_parts_that_share_a_draw_are_not_taken_as_independent():
    def observation(x):
        error = pm.Normal.dist()
        return [x + error, 2 * x + error]

    with pytest.raises(ValueError, match=r"`observation`.*share a draw"):
        model_of(**still(observation), observed=PAIRS)


def test_components_missing_under_correlated_noise_are_marginalised():
    y = [[1, NAN], [NAN, 2], [NAN, NAN], [0.5, -0.5]]
    model = model_of(
        initial=0.0,
        transition=lambda x: pm.Normal.dist(0.8 * x),
        observation=lambda x: pm.MvNormal.dist([x, 2 * x], COVARIANCE),
        observed=y,
    )
    expected = oracles.kalman(y, 0.8, 1, [[1], [2]], COVARIANCE, 0, 0).loglik
    assert exact(model) == pytest.approx(expected)
    assert data_logp(smc.exact_model(model)) == pytest.approx(expected)
    for name in ("bootstrap", "adapted", "twisted", "auxiliary"):
        oracles.assert_unbiased(estimates(model, filter=name), expected)


def test_an_exact_count_of_the_state_can_be_observed():
    model = model_of(
        initial=0,
        transition=lambda n: n + pm.Poisson.dist(1),
        observation=pm.DiracDelta.dist,
        observed=[1, 1, 3],
    )
    oracles.assert_unbiased(estimates(model), stats.poisson.logpmf([1, 0, 2], 1).sum())
    assert (np.diff(draw(model["y"])) >= 0).all()


def test_a_rate_of_zero_explains_only_a_count_of_zero():
    for observation in (lambda x: pm.Poisson.dist(x), lambda x: pm.Binomial.dist(x, 0.5)):
        functions = still(observation, initial=0)
        assert estimates(model_of(**functions, observed=[0, 0]), replicates=1)[0] == 0
        assert estimates(model_of(**functions, observed=[0, 1]), replicates=1)[0] == -np.inf

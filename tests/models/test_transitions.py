"""Transitions are any random expression, and the compiled draws have the right law."""

from functools import reduce

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from scipy import stats

import pmc_smc as smc
from tests.building import draw, estimates, model_of, random_walk
from tests.oracles import assert_unbiased

pytestmark = pytest.mark.usefixtures("interpreted")

COUNT = 20_000
RARE = 1e-4
COVARIANCE = np.array([[2.0, 0.6], [0.6, 0.5]])


def moved(transition, initial=1.0, count=COUNT):
    """The state after one move, in each of `count` steps that all start from `initial`."""
    series = smc.StateSpace.dist(
        initial={"from": initial, "to": pt.zeros_like(transition(pt.as_tensor(initial)), dtype="float64")},
        transition=lambda x: {"from": x["from"], "to": transition(x["from"])},
        observation=lambda x: pm.Normal.dist(x["to"], 1e-30),
        steps=count,
    )
    return draw(series)


def assert_follows(draws, law):
    if not hasattr(law, "pmf"):
        assert stats.kstest(draws, law.cdf).pvalue > RARE
        return
    edges = np.unique(law.ppf(np.linspace(0.02, 0.98, 30)))
    expected = np.diff(law.cdf(edges), prepend=0, append=1) * len(draws)
    found = np.bincount(np.searchsorted(edges, draws.round()), minlength=len(expected))
    np.testing.assert_allclose(draws, draws.round(), atol=1e-20)
    assert not found[expected < 1e-6].any()
    assert stats.chisquare(found[expected > 1e-6], expected[expected > 1e-6]).pvalue > RARE


def table(*masses):
    return stats.rv_discrete(values=(range(len(masses)), masses))


# Each is written for a state of 1, so that its parameters are known only when it runs.
LAWS = {
    "Normal": (lambda x: pm.Normal.dist(x, tau=4 * x), stats.norm(1, 0.5)),
    "StudentT": (lambda x: pm.StudentT.dist(3 * x, mu=x, sigma=2), stats.t(3, 1, 2)),
    "StudentT, often redrawn": (lambda x: pm.StudentT.dist(0.7 * x), stats.t(0.7)),
    "StudentT, always redrawn": (lambda x: pm.StudentT.dist(0.4 * x), stats.t(0.4)),
    "StudentT, nearly normal": (lambda x: pm.StudentT.dist(1e9 * x), stats.norm()),
    "Gamma": (lambda x: pm.Gamma.dist(2.5 * x, 2), stats.gamma(2.5, scale=0.5)),
    "Gamma of small shape": (lambda x: pm.Gamma.dist(0.3 * x, 2), stats.gamma(0.3, scale=0.5)),
    "Gamma by moments": (lambda x: pm.Gamma.dist(mu=x, sigma=0.1), stats.gamma(100, scale=0.01)),
    "Beta": (lambda x: pm.Beta.dist(0.5 * x, 3), stats.beta(0.5, 3)),
    "LogNormal": (lambda x: pm.LogNormal.dist(x, 0.5), stats.lognorm(0.5, scale=np.e)),
    "Exponential": (lambda x: pm.Exponential.dist(4 * x), stats.expon(scale=0.25)),
    "Uniform": (lambda x: pm.Uniform.dist(-x, 3), stats.uniform(-1, 4)),
    "Bernoulli": (lambda x: pm.Bernoulli.dist(logit_p=x), stats.bernoulli(1 / (1 + np.exp(-1)))),
    "Categorical": (lambda x: pm.Categorical.dist([0.2 * x, 0, 0.8 * x, 0]), table(0.2, 0, 0.8, 0)),
    "Categorical by logits": (lambda x: pm.Categorical.dist(logit_p=[0, pt.log(3 * x)]), table(0.25, 0.75)),
    "Poisson": (lambda x: pm.Poisson.dist(2.5 * x), stats.poisson(2.5)),
    "Poisson of large rate": (lambda x: pm.Poisson.dist(1e7 * x), stats.poisson(1e7)),
    "Binomial": (lambda x: pm.Binomial.dist(12 * x, 0.8), stats.binom(12, 0.8)),
    "Binomial of large count": (lambda x: pm.Binomial.dist(10**8, 0.3 * x), stats.binom(10**8, 0.3)),
    "NegativeBinomial": (lambda x: pm.NegativeBinomial.dist(mu=6 * x, alpha=2), stats.nbinom(2, 0.25)),
    "BetaBinomial": (lambda x: pm.BetaBinomial.dist(2 * x, 3, n=9), stats.betabinom(9, 2, 3)),
    "HyperGeometric": (lambda x: pm.HyperGeometric.dist(50, 20 * x, 40), stats.hypergeom(50, 20, 40)),
    "large HyperGeometric": (
        lambda x: pm.HyperGeometric.dist(9000, 4000 * x, 700),
        stats.hypergeom(9000, 4000, 700),
    ),
    "Geometric": (lambda x: pm.Geometric.dist(0.3 * x), stats.geom(0.3)),
    "DiscreteUniform": (lambda x: pm.DiscreteUniform.dist(-x, 3), stats.randint(-1, 4)),
    "HalfNormal": (lambda x: pm.HalfNormal.dist(2 * x), stats.halfnorm(scale=2)),
    "InverseGamma": (lambda x: pm.InverseGamma.dist(3, 2 * x), stats.invgamma(3, scale=2)),
    "ChiSquared": (lambda x: pm.ChiSquared.dist(3 * x), stats.chi2(3)),
    "Laplace": (lambda x: pm.Laplace.dist(x, 2), stats.laplace(1, 2)),
    "Cauchy": (lambda x: pm.Cauchy.dist(x, 2), stats.cauchy(1, 2)),
    "Logistic": (lambda x: pm.Logistic.dist(x, 2), stats.logistic(1, 2)),
    "Weibull": (lambda x: pm.Weibull.dist(1.5, 2 * x), stats.weibull_min(1.5, scale=2)),
    "SkewNormal": (lambda x: pm.SkewNormal.dist(mu=x, sigma=2, alpha=3), stats.skewnorm(3, 1, 2)),
    "TruncatedNormal": (
        lambda x: pm.TruncatedNormal.dist(x, 2, lower=0),
        stats.truncnorm(-0.5, np.inf, 1, 2),
    ),
    "TruncatedNormal in a tail": (
        lambda x: pm.TruncatedNormal.dist(x, 1, lower=11),
        stats.truncnorm(10, np.inf, 1),
    ),
    "Truncated": (lambda x: pm.Truncated.dist(pm.Exponential.dist(x), upper=2), stats.truncexpon(2)),
    "Mixture": (
        lambda x: pm.Mixture.dist([0.25, 0.75], [pm.Uniform.dist(0, x), pm.Uniform.dist(x, 4)]),
        stats.uniform(0, 4),
    ),
    "CustomDist": (
        lambda x: pm.CustomDist.dist(x, dist=lambda x, size: -pm.Normal.dist(x, size=size)),
        stats.norm(-1),
    ),
    "sum of a vector of draws": (lambda x: pm.Normal.dist(x, 1, shape=4).sum(), stats.norm(4, 2)),
    "two equal-looking draws": (lambda x: pm.Normal.dist(x) - pm.Normal.dist(x), stats.norm(0, 2**0.5)),
    "one draw used twice": (lambda x: (z := pm.Normal.dist(x)) + z, stats.norm(2, 2)),
    "switch": (
        lambda x: pt.switch(pm.Bernoulli.dist(0.25), pm.Uniform.dist(0, x), pm.Uniform.dist(x, 4)),
        stats.uniform(0, 4),
    ),
    "index by a draw": (
        lambda x: pt.stack([2 * x, 0, x])[pm.Categorical.dist([0.5, 0.3, 0.2])],
        table(0.3, 0.2, 0.5),
    ),
    "thinning": (lambda x: pm.Binomial.dist(pm.Poisson.dist(10 * x), 0.3), stats.poisson(3)),
}
UNSCORED = {"TruncatedNormal", "TruncatedNormal in a tail", "two equal-looking draws", "one draw used twice"}
UNSCORED |= {"switch"}


@pytest.mark.parametrize("name", LAWS)
def test_a_compiled_draw_follows_its_law(name):
    transition, law = LAWS[name]
    assert_follows(moved(transition), law)


@pytest.mark.parametrize("concentration", [0, 1.5, 1e12])
def test_a_von_mises_draw_follows_its_law_and_is_wrapped(concentration):
    draws = moved(lambda x: pm.VonMises.dist(2 * np.pi * x, concentration * x))
    assert_follows(
        draws, stats.vonmises(concentration) if concentration else stats.uniform(-np.pi, 2 * np.pi)
    )


def test_a_student_draw_has_the_right_tails():
    draws, law = np.abs(moved(lambda x: pm.StudentT.dist(2 * x), count=400_000)), stats.t(2)
    for share in (0.5, 0.1, 1e-2, 1e-3, 1e-4):
        assert stats.binomtest((draws > law.isf(share / 2)).sum(), len(draws), share).pvalue > RARE


@pytest.mark.parametrize("name", [name for name, (_, law) in LAWS.items() if not hasattr(law, "pmf")])
def test_filters_that_score_the_move_agree_with_its_law_or_refuse_it(name):
    transition, law = LAWS[name]
    seen = law.ppf(0.7)
    model = model_of(**random_walk(initial=1.0, transition=transition), observed=[seen])
    exact = np.log(stats.norm.pdf(seen - law.ppf((np.arange(200_000) + 0.5) / 200_000)).mean())
    if name in UNSCORED:
        with pytest.raises(ValueError, match="with a density"):
            estimates(model, filter="linearised")
    for choice in ("auto",) if name in UNSCORED else ("defensive", "linearised"):
        assert_unbiased(estimates(model, filter=choice, noise="independent"), exact, 0.01)


@pytest.mark.parametrize(
    "transition",
    [
        lambda x: pm.MvNormal.dist(x, COVARIANCE),
        lambda x: pm.MvNormal.dist(x, chol=np.linalg.cholesky(COVARIANCE) * x[0]),
        lambda x: pm.MvNormal.dist(x, tau=np.linalg.inv(COVARIANCE) * x[0]),
        lambda x: x + np.linalg.cholesky(COVARIANCE) @ pm.Normal.dist(shape=2),
    ],
    ids=["cov", "chol", "tau", "product"],
)
def test_correlated_normal_draws_whiten_to_independent_ones(transition):
    white = np.linalg.solve(
        np.linalg.cholesky(COVARIANCE), (moved(transition, np.array([1.0, -2])) - [1, -2]).T
    )
    for direction in ([1, 0], [0, 1], [0.6, 0.8]):
        assert_follows(direction @ white, stats.norm())


def test_multinomial_draws_have_binomial_margins_and_keep_their_total():
    counts = moved(lambda n: pm.Multinomial.dist(n, [0.2, 0.0, 0.5, 0.3]), initial=20)
    np.testing.assert_allclose(counts.sum(axis=1), 20)
    for part, share in ((counts[:, 0], 0.2), (counts[:, 3], 0.3), (counts[:, 0] + counts[:, 3], 0.5)):
        assert_follows(part, stats.binom(20, share))


def test_dirichlet_draws_have_beta_margins():
    assert_follows(moved(lambda x: pm.Dirichlet.dist(x * np.array([0.5, 2, 3])))[:, 1], stats.beta(2, 3.5))


def test_one_draw_shared_by_named_states_conserves_the_population():
    def infect(x):
        cases = pm.Binomial.dist(x["S"], 1 - pt.exp(-x["rate"]))
        return {"rate": x["rate"] * pm.LogNormal.dist(0, 0.1), "S": x["S"] - cases, "I": x["I"] + cases}

    series = smc.StateSpace.dist(
        initial={"S": 100, "I": 1, "rate": 0.1},
        transition=infect,
        observation=lambda x: pm.Normal.dist([x["S"], x["I"]], 1e-30),
        steps=20,
    )
    counts = draw(series)
    np.testing.assert_allclose(counts.sum(axis=1), 101)
    assert counts[-1, 1] > 50


MATRIX = np.array([[0.5, 1.0, 0.0], [0.0, -1.0, 2.0], [0.3, 0.0, 1.0]])
DETERMINISTIC = {
    "matrix product": lambda x: MATRIX @ x,
    "product on the right": lambda x: x @ MATRIX,
    "dot": lambda x: pm.math.dot(MATRIX, x),
    "outer product": lambda x: pt.outer(x, x).sum(axis=0),
    "einsum": lambda x: pt.einsum("ij,j->i", MATRIX, x),
    "list": lambda x: pt.as_tensor([x[1], x[0] * x[2], 1]),
    "shift": lambda x: pt.concatenate([[-x.sum()], x[:-1]]),
    "roll": lambda x: pt.roll(x, 1),
    "reverse": lambda x: x[::-1],
    "permute": lambda x: x[[2, 0, 0]],
    "set": lambda x: x[1].set(x[0]),
    "increment": lambda x: x[[0, 0, 2]].inc(x),
    "index by the state": lambda x: pt.constant(MATRIX)[pt.argmax(x)],
    "two indices by the state": lambda x: pt.constant(MATRIX)[pt.argmax(x), pt.argmin(x)] * x,
    "vector of indices": lambda x: x[(x > 0).astype(int)],
    "set at an index of the state": lambda x: x[pt.argmin(x)].inc(1),
    "clip": lambda x: pt.clip(x, 0, 1),
    "cumulative": lambda x: pt.cumsum(x) + pt.cumprod(x),
    "statistics": lambda x: pt.stack([x.mean(), x.std(), x.max() - x.min()]),
    "softmax": lambda x: pm.math.softmax(x) + pm.math.logsumexp(x),
    "norm": lambda x: x / pt.linalg.norm(x),
    "solve": lambda x: pt.linalg.solve(MATRIX * x + pt.diag(x - x), x),
    "solve that needs a pivot": lambda x: pt.linalg.solve((MATRIX * x)[[1, 0, 2]], x),
    "inverse": lambda x: pt.linalg.inv(MATRIX * x) @ x,
    "determinant": lambda x: pt.linalg.det((MATRIX * x)[[1, 0, 2]]) * x,
    "sort": lambda x: pt.sort(x),
    "difference": lambda x: pt.diff(pt.concatenate([[0], x])),
    "links": lambda x: pm.math.invlogit(x) + pm.math.invprobit(x) + pt.softplus(x) + pt.tanh(x),
    "rounding": lambda x: pt.round(x) + x // 0.4 + x % 0.4 + pt.ceil(x),
    "long chain": lambda x: reduce(lambda x, _: x + 0.01 * pt.sin(x), range(150), x),
    "any": lambda x: pt.switch(pt.any(x < 0) & ~pt.all(x < 0), x, 0),
}


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_a_vector_expression_matches_pytensor(name):
    start, x = np.array([0.7, -1.3, 2.1]), pt.vector(shape=(3,))
    expected = DETERMINISTIC[name](x).eval({x: start}, mode=Mode("py", "minimum_compile"))
    np.testing.assert_allclose(moved(DETERMINISTIC[name], start, 1)[0], expected, rtol=1e-12, atol=1e-14)


def test_a_matrix_can_be_a_state():
    np.testing.assert_allclose(moved(lambda x: (x @ x).T, MATRIX, 2)[1], (MATRIX @ MATRIX).T, atol=1e-14)


@pytest.mark.parametrize(
    "transition",
    [
        lambda bad: pm.Normal.dist(0, bad),
        lambda bad: pm.Poisson.dist(bad),
        lambda bad: pm.Binomial.dist(3, bad),
        lambda bad: pm.Gamma.dist(bad, 1),
        lambda bad: pm.StudentT.dist(bad),
        lambda bad: pm.Bernoulli.dist(bad),
        lambda bad: pm.Categorical.dist([bad, 1 - bad]),
        lambda bad: pm.Laplace.dist(0, bad),
        lambda bad: pm.Normal.dist(0, tau=bad),
    ],
)
def test_an_invalid_parameter_of_a_draw_gives_likelihood_zero(transition):
    with pm.Model() as model:
        bad = pm.Normal("bad")
        smc.StateSpace("y", **random_walk(transition=lambda x: x + transition(bad)), observed=[0.0, 1.0])
    assert (estimates(model, {"bad": -0.5}, 2) == -np.inf).all()
    assert np.isfinite(estimates(model, {"bad": 0.5}, 2)).all()


def test_a_state_that_overflows_gives_likelihood_zero():
    model = model_of(
        **random_walk(transition=lambda x: pt.exp(x + 9) + pm.Normal.dist()), observed=np.ones(5)
    )
    for name in ("bootstrap", "adapted", "twisted", "auxiliary"):
        assert (estimates(model, replicates=2, filter=name) == -np.inf).all()

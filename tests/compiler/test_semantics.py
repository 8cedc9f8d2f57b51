"""Operations and draws at their edges, against PyTensor's values and exact limits."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.conditional.op import ifelse
from scipy import stats

import pmc_smc as smc
from pmc_smc.machine.sampler import Sampler
from pmc_smc.model.binding import Binding
from pmc_smc.model.description import leaves
from pmc_smc.symbolic.expr import Source
from tests.building import INTERPRETED, estimates, exact, model_of, random_walk
from tests.oracles import assert_unbiased


def compiled(function, state, count=1, observed=None):
    """`count` values of a function of the state, or its log density at `observed`."""
    state = np.asarray(state)
    x = pt.tensor(dtype=state.dtype, shape=state.shape)
    binding = Binding(0, {x: leaves(Source.STATE, state.shape)})
    if observed is None:
        values = binding.random_map([pt.as_tensor(function(x))]).values
    else:
        values = binding.log_density(function(x), np.asarray(observed))
    return Sampler(values)(lambda _, i: state.flat[i] * np.ones(count), (count,), np.random.default_rng(1))


FLOATS, INTEGERS = np.array([1.0, -7.5, 0.3, 0.0, 700.0, -1e-20]), np.array([-7, 7, 0, 49, 13, 10**15 + 3])
MATRIX = np.array([[4.0, 1.0, 0.5], [-2.0, 3.0, 0.2], [0.7, 1.5, 5.0]])
OPERATIONS = {
    "floor division": (lambda x: [x // 0.1, x // -0.1], FLOATS),
    "remainder": (lambda x: [x % 0.1, x % -0.1], FLOATS),
    "integer division": (lambda x: [x // 49, x % 49, x % -5], INTEGERS),
    "integer power": (lambda x: 3 ** (x % 30), INTEGERS),
    "inverted bits": (lambda x: ~(x > 0).astype("int8"), INTEGERS),
    "bits of flags": (lambda x: (x > 0).astype("int8") ^ (x > 10).astype("int8"), INTEGERS),
    "boolean product": (lambda x: pt.dot(x > 0, x > 10) + (x > 0) + (x > 10) + 0, INTEGERS),
    "running count": (lambda x: pt.cumsum(x > 0)[::-1], INTEGERS),
    "two branches": (lambda x: ifelse(x[0] > 0, [x, x + 1], [-x, 2 * x]), FLOATS),
    "zero through its logarithm": (lambda x: pt.exp(pt.log(abs(x)) + 1) > 0, FLOATS),
    "symmetric solve": (lambda x: pt.linalg.solve(x, x[0], assume_a="sym"), MATRIX),
    "solve by the lower half": (lambda x: pt.linalg.solve(x, x[0], assume_a="pos", lower=True), MATRIX),
    "tridiagonal solve": (lambda x: pt.linalg.solve(x, np.ones(3), assume_a="tridiagonal"), MATRIX),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_pytensors_value(name):
    function, state = OPERATIONS[name]
    x = pt.tensor(dtype=state.dtype, shape=state.shape)
    expected = pt.as_tensor(function(x)).eval({x: state}, mode=INTERPRETED).ravel()
    tolerance = 1e-14 if "solve" in name else 0
    np.testing.assert_allclose(compiled(function, state)[:, 0], expected, rtol=0, atol=tolerance)


def test_bits_of_integers_are_refused():
    with pytest.raises(NotImplementedError, match="bits of an integer"):
        model_of(**random_walk(transition=lambda x: x + (x.astype("int8") & 2)), observed=[0.0])


# Of a state of zero, with the point that has all the mass.
LIMITS = {
    "NegativeBinomial": (lambda x: pm.NegativeBinomial.dist(mu=2 * x, alpha=0.5 * x), 0),
    "Binomial": (lambda x: pm.Binomial.dist(x, x / x), 0),
    "BetaBinomial": (lambda x: pm.BetaBinomial.dist(n=4, alpha=2, beta=x), 4),
    "Multinomial": (lambda x: pm.Multinomial.dist(x, pt.stack([x, x]) / (2 * x)), [0, 0]),
    "Geometric": (lambda x: pm.Geometric.dist(1 - x), 1),
    "zero-inflated": (lambda x: pm.ZeroInflatedNegativeBinomial.dist(0.3, mu=x, alpha=x), 0),
    "Gamma of no mean": (lambda x: pm.Gamma.dist(mu=x, sigma=0.2 * pt.sqrt(x)), 0),
    "Gamma of no spread": (lambda x: pm.Gamma.dist(mu=x + 3, sigma=x), 3),
    "Beta": (lambda x: pm.Beta.dist(mu=1 - x, sigma=0.1 * pt.sqrt(x * (1 - x))), 1),
    "Normal": (lambda x: pm.Normal.dist(2, x), 2),
    "Laplace": (lambda x: pm.Laplace.dist(2, x), 2),
    "TruncatedNormal": (lambda x: pm.TruncatedNormal.dist(-1, x, lower=1), 1),
    "censored": (lambda x: pm.Censored.dist(pm.Normal.dist(-1, x), lower=0, upper=None), 0),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_degenerate_distribution_is_its_limit(name):
    law, point = LIMITS[name]
    np.testing.assert_array_equal(compiled(law, 0.0, 20).T - point, 0)
    assert compiled(law, 0.0, observed=point).item() == pytest.approx(0, abs=1e-7)
    assert compiled(law, 0.0, observed=np.add(point, 1)).item() == -np.inf


def test_one_degenerate_component_leaves_the_others_their_densities():
    found = compiled(lambda x: pm.NegativeBinomial.dist(mu=x, alpha=x), [0.0, 2.0], observed=[0, 3])
    np.testing.assert_allclose(found[:, 0], [0, stats.nbinom.logpmf(3, 2, 0.5)])


def test_a_branching_process_may_die_out():
    y, sizes = [1, 2, 0, 1, 0, 0, 0], np.arange(150)
    moves = np.vstack([sizes == 0, stats.nbinom.pmf(sizes, 0.4 * sizes[1:, None], 0.4 / 1.3)])
    mass = sizes == 2
    for count in y:
        mass = mass @ moves * stats.binom.pmf(count, sizes, 0.6)
    model = model_of(
        initial=2,
        transition=lambda x: pm.NegativeBinomial.dist(mu=0.9 * x, alpha=0.4 * x),
        observation=lambda x: pm.Binomial.dist(x, 0.6),
        observed=y,
    )
    assert_unbiased(estimates(model, n_particles=500), np.log(mass.sum()))


def test_a_negative_binomial_of_huge_size_is_poisson():
    assert compiled(lambda x: pm.NegativeBinomial.dist(mu=5, alpha=1e17), 0.0, 4_000).mean() == pytest.approx(
        5, abs=4 * np.sqrt(5 / 4_000)
    )
    with pm.Model() as model:
        law = pm.NegativeBinomial.dist(mu=5.0, alpha=pm.HalfFlat("alpha"))
        smc.StateSpace("y", **random_walk(initial=law, transition=lambda x: x), observed=[4.0])
    expected = np.log(stats.poisson.pmf(range(40), 5) @ stats.norm.pdf(4, range(40)))
    assert_unbiased(estimates(model, {"alpha": 1e17}), expected)


def test_a_truncation_too_far_in_the_tail_is_refused():
    far = pm.Truncated.dist(pm.Exponential.dist(1), lower=40)
    with pytest.raises(ValueError, match=r"Truncated.*upper tail"):
        model_of(**random_walk(transition=lambda x: far), observed=[41.0])


def test_a_draw_that_is_a_state_and_feeds_another_is_drawn_once():
    y, sums = np.array([0.3, 1.1, 2.9]), np.tri(3)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd")

        def trend(x):
            slope = pm.Normal.dist(x["slope"], 0.5)
            return {"slope": slope, "level": pm.Normal.dist(x["level"] + slope, sd)}

        smc.StateSpace(
            "y",
            initial={"slope": 0.0, "level": 0.0},
            transition=trend,
            observation=lambda x: pm.Normal.dist(x["level"], 1.0),
            observed=y,
        )
    covariance = sums @ (0.25 * sums @ sums.T + 0.04 * np.eye(3)) @ sums.T + np.eye(3)
    assert exact(model, sd=0.2) == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(y))

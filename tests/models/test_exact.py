"""The Kalman and forward likelihoods, as a model reaches them."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import ancestors
from scipy import linalg, special, stats
from statsmodels.tsa.statespace.mlemodel import MLEModel

import pmc_smc as smc
from tests import oracles
from tests.building import INTERPRETED, data_logp, draw, estimates, exact, model_of, random_walk

P = np.array([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6]])
RATES, COUNTS = np.array([1.0, 4.0, 9.0]), np.array([0, 3, np.nan, 8, 11, 2])


def system(n=3, p=2, steps=20, seed=0):
    rng = np.random.default_rng(seed)

    def covariance(size):
        root = rng.normal(size=(size, size))
        return root @ root.T / size + 0.3 * np.eye(size)

    matrices = {"A": 0.5 * rng.normal(size=(n, n)) / n**0.5, "Q": covariance(n), "C": rng.normal(size=(p, n))}
    return matrices | {"R": covariance(p), "m0": rng.normal(size=n), "P0": covariance(n)}, rng.normal(
        size=(steps, p)
    )


def assert_gradient_is_right(model):
    point = {name: value + 0.1 for name, value in model.initial_point().items()}
    logp, gradient = model.compile_logp(mode=INTERPRETED), model.compile_dlogp(mode=INTERPRETED)(point)
    differences = []
    for value in model.value_vars:
        centre = point[value.name]
        for step in 1e-6 * np.eye(centre.size).reshape(-1, *centre.shape):
            above, below = (logp(point | {value.name: centre + sign * step}) for sign in (1, -1))
            differences.append((above - below) / 2e-6)
    np.testing.assert_allclose(gradient, differences, rtol=1e-5, atol=1e-6)


def test_kalman_equals_one_dense_gaussian_density():
    matrices, y = system()
    A, Q, C, R, m0, P0 = matrices.values()
    powers = [np.linalg.matrix_power(A, k) for k in range(21)]
    loading = np.block([[C @ powers[t - s] * (s <= t) for s in range(21)] for t in range(1, 21)])
    covariance = loading @ linalg.block_diag(P0, *[Q] * 20) @ loading.T + np.kron(np.eye(20), R)
    expected = stats.multivariate_normal.logpdf(y.ravel(), loading[:, :3] @ m0, covariance)
    model = model_of(smc.LinearGaussian, **matrices, observed=y)
    assert data_logp(model) == pytest.approx(expected, abs=1e-8)
    assert exact(model) == pytest.approx(expected, abs=1e-8)
    oracles.assert_unbiased(estimates(model, filter="adapted", n_particles=200), expected)


def test_kalman_matches_statsmodels_with_missing_components():
    matrices, y = system(n=4, p=3)
    y[[2, 5, 5, 5, 9], [1, 0, 1, 2, 2]] = np.nan
    A, Q, C, R, m0, P0 = matrices.values()
    referee = MLEModel(y, k_states=4)
    referee["design"], referee["obs_cov"], referee["transition"] = C, R, A
    referee["selection"], referee["state_cov"] = np.eye(4), Q
    referee.initialize_known(A @ m0, A @ P0 @ A.T + Q)
    assert data_logp(model_of(smc.LinearGaussian, **matrices, observed=y)) == pytest.approx(
        referee.loglike([]), abs=1e-6
    )


@pytest.mark.parametrize("name", ["A", "Q", "C", "R"])
def test_a_matrix_may_vary_over_time(name):
    matrices, y = system(steps=5)
    matrices[name] = matrices[name] * np.linspace(0.5, 1.5, 5)[:, None, None]
    model, expected = (
        model_of(smc.LinearGaussian, **matrices, observed=y),
        oracles.kalman(y, **matrices).loglik,
    )
    assert data_logp(model) == pytest.approx(expected)
    oracles.assert_unbiased(estimates(model, filter="adapted"), expected)


@pytest.mark.parametrize("shape", [(5,), (5, 1)])
def test_scalars_and_a_flat_design_stand_for_matrices(shape):
    y = np.arange(5.0).reshape(shape)
    scalar = model_of(smc.LinearGaussian, 0.5, 2, 1, 3, 0, 1, observed=y)
    assert data_logp(scalar) == pytest.approx(oracles.kalman(y, 0.5, 2, 1, 3, 0, 1).loglik)
    trend = ([[1, 1], [0, 1]], [[1, 0], [0, 0]], [1, 0], 3, [0, 1], np.zeros((2, 2)))
    model = model_of(smc.LinearGaussian, *trend, observed=y)
    assert data_logp(model) == pytest.approx(oracles.kalman(y, *trend).loglik)
    assert draw(model["y"]).shape[0] == 5


def test_an_observation_without_noise_has_an_exact_likelihood():
    y = np.array([0.5, -1.0, 0.2])
    expected = stats.norm.logpdf(y, [0, 0.25, -0.5]).sum()
    assert data_logp(model_of(smc.LinearGaussian, 0.5, 1, 1, 0, 0, 0, observed=y)) == pytest.approx(expected)


def test_the_gradient_of_a_users_scalar_model():
    with pm.Model() as model:
        mu, phi, sigma = pm.Normal("mu"), pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma")
        smc.StateSpace(
            "y",
            initial=pm.Normal.dist(mu, sigma / pt.sqrt(1 - phi**2)),
            transition=lambda x, u: mu + phi * (x - mu) + sigma * u * pm.Normal.dist(),
            observation=lambda x: pm.Normal.dist(x, tau=pt.exp(mu)),
            covariates={"u": np.arange(6.0)},
            observed=COUNTS,
        )
    assert_gradient_is_right(smc.exact_model(model))


def test_the_gradient_of_matrices_with_singular_noise():
    matrices, y = system(steps=6)
    y[2, 0] = np.nan
    with pm.Model() as model:
        A, root = pm.Normal("A", matrices["A"]), pm.Normal("root", [1.0, -0.5, 0.2])
        R = pt.diag(pm.HalfNormal("scales", shape=2))
        smc.LinearGaussian(
            "y", **matrices | {"A": A, "Q": pt.outer(root, root), "R": R, "m0": root}, observed=y
        )
    assert_gradient_is_right(model)


@pytest.mark.parametrize("name", ["Q", "R", "P0"])
@pytest.mark.parametrize("size", [2, 7])
def test_a_covariance_that_is_not_positive_semidefinite_has_likelihood_zero(name, size):
    matrices, y = system(n=size, p=size, steps=3)
    matrices |= {"Q": 5 * np.eye(size), "R": 5 * np.eye(size)}
    with pm.Model() as model:
        smc.LinearGaussian("y", **matrices | {name: pm.Flat("given", shape=(size, size))}, observed=y)
    singular = np.ones((size, size))
    indefinite = singular - 0.01 * np.eye(size)
    assert data_logp(model, given=indefinite) == exact(model, given=indefinite) == -np.inf
    assert estimates(model, {"given": indefinite}, 1, filter="bootstrap")[0] == -np.inf
    expected = oracles.kalman(y, **matrices | {name: singular}).loglik
    assert data_logp(model, given=singular) == pytest.approx(expected)


def test_a_negative_scale_has_likelihood_zero():
    with pm.Model() as model:
        scales = pm.Normal("scales", shape=2)
        smc.LGSS("y", 0.5, scales[0], scales[1], observed=[1.0, 2.0], filter="exact")
    for scales in ([-1.0, 1.0], [1.0, -1.0]):
        assert data_logp(model, scales=np.array(scales)) == -np.inf
        assert estimates(model, {"scales": scales}, 1, filter="adapted")[0] == -np.inf


def chain_loglik(initial):
    return oracles.quadrature(
        COUNTS,
        np.arange(3),
        initial,
        lambda new, old: P[old, new],
        lambda y, k, _: stats.poisson.pmf(y, RATES[k]),
    ).loglik


@pytest.mark.parametrize("initial", [None, [0.2, 0.0, 0.8]])
def test_a_hidden_markov_model_under_the_exact_and_particle_filters(initial):
    model = model_of(
        smc.HiddenMarkov, P, lambda k: pm.Poisson.dist(pt.constant(RATES)[k]), initial, observed=COUNTS
    )
    start = np.linalg.matrix_power(P, 200)[0] if initial is None else np.array(initial)
    expected = chain_loglik(lambda k: start[k])
    assert data_logp(model) == pytest.approx(expected)
    assert exact(model) == pytest.approx(expected)
    oracles.assert_unbiased(estimates(model, filter="bootstrap"), expected)


def test_a_users_own_chain_from_a_fixed_state_is_recognised():
    model = model_of(
        initial=1,
        transition=lambda k: pm.Categorical.dist(pt.constant(P)[k]),
        observation=lambda k: pm.Poisson.dist(pt.constant(RATES)[k]),
        observed=COUNTS,
    )
    assert data_logp(smc.exact_model(model)) == pytest.approx(chain_loglik(1))


def test_a_chain_with_several_stationary_laws_needs_a_start():
    with pytest.raises(ValueError, match="Give `initial`"):
        model_of(smc.HiddenMarkov, np.eye(2), lambda k: pm.Poisson.dist(k + 1), observed=COUNTS)


@pytest.mark.parametrize(
    ("emission", "y"),
    [
        (lambda mean: pm.Poisson.dist(mean), COUNTS),
        (lambda mean: pm.Beta.dist(mean, 2 * mean), (COUNTS + 1) / 13),
        (lambda mean: pm.ZeroInflatedPoisson.dist(0.7, mean), COUNTS),
        (lambda mean: pm.MvNormal.dist([mean, 0], mean * np.eye(2) + 1), np.stack([COUNTS, COUNTS[::-1]], 1)),
    ],
    ids=["Poisson", "Beta", "ZeroInflatedPoisson", "MvNormal"],
)
def test_the_gradient_of_a_hidden_markov_model_with_a_gap(emission, y):
    with pm.Model() as model:
        stay, means = pm.Uniform("stay"), pm.LogNormal("means", [0.0, 1.0])
        smc.HiddenMarkov("y", [[stay, 1 - stay], [0.3, 0.7]], lambda k: emission(means[k]), observed=y)
    assert_gradient_is_right(model)


def test_a_model_with_no_exact_likelihood_says_so():
    with pytest.raises(ValueError, match=r"'y' has no exact likelihood.*PMH"):
        smc.exact_model(model_of(**random_walk(transition=lambda x: pm.Normal.dist(x**2)), observed=COUNTS))


@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_nuts_samples_the_exact_model(sampler):
    y = draw(smc.LGSS.dist(0.7, 1.0, 0.5, steps=30))
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), 1.0, 0.5, observed=y)
    options = {
        "draws": 400,
        "tune": 200,
        "chains": 1,
        "progressbar": False,
        "compute_convergence_checks": False,
    }
    draws = pm.sample(model=smc.exact_model(model), nuts_sampler=sampler, random_seed=1, **options).posterior[
        "phi"
    ]
    grid = np.linspace(-1, 1, 60)
    weights = np.exp([oracles.lgss(y, phi, 1.0, 0.5).loglik for phi in grid])
    assert abs(draws.mean() - np.average(grid, weights=weights)) < 4 * pm.stats.mcse(draws.values)


def test_the_exact_model_keeps_the_order_of_the_variables():
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), pm.HalfNormal("a"), pm.HalfNormal("b"), observed=[0.1, 0.2])
    assert [rv.name for rv in smc.exact_model(model).free_RVs] == ["phi", "a", "b"]


def free_chain(states):
    y = np.array([0.0, 3.0, np.nan, 1.0, 7.0])
    with pm.Model() as model:
        logits, rates = pm.Normal("logits", shape=(states, states)), pm.Normal("rates", shape=states)
        moves = pt.special.softmax(logits, axis=1)
        smc.HiddenMarkov("y", moves, lambda k: pm.Poisson.dist(pt.exp(rates[k])), observed=y)
    return model, y


def test_the_stationary_start_of_a_free_matrix_and_its_gradient():
    (model, y), rng = free_chain(5), np.random.default_rng(0)
    logits, rates, direction = rng.normal(size=(5, 5)), rng.normal(size=5), rng.normal(size=(5, 5))

    def by_hand(logits):
        moves = special.softmax(logits, axis=1)
        mass = np.linalg.matrix_power(moves, 500)[0]
        for emission in np.nan_to_num(stats.poisson.pmf(y[:, None], np.exp(rates)), nan=1):
            mass = mass @ moves * emission
        return np.log(mass.sum())

    loglik = model.datalogp
    outputs = [loglik, pt.grad(loglik, model.value_vars[0])]
    value, gradient = model.compile_fn(outputs, mode="FAST_COMPILE")({"logits": logits, "rates": rates})
    assert value == pytest.approx(by_hand(logits))
    assert exact(model, logits=logits, rates=rates) == pytest.approx(value)
    slope = (by_hand(logits + 1e-5 * direction) - by_hand(logits - 1e-5 * direction)) / 2e-5
    assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-5)


def test_the_graph_of_a_hidden_markov_model_does_not_grow_with_its_states():
    few, many = (len(list(ancestors([free_chain(states)[0].datalogp]))) for states in (4, 16))
    assert many == few

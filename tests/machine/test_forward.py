"""The forward recursion against hmmlearn and against a sum over every path."""

import itertools

import numpy as np
import pytest
from hmmlearn.hmm import PoissonHMM
from numpy.testing import assert_allclose
from scipy import special, stats

from pmc_smc.exact.forward import forward_filter, forward_kernel, forward_sample_path


def random_chain(steps, varying=True):
    rng = np.random.default_rng(0)
    P = rng.dirichlet(np.ones(3), size=(steps if varying else 1, 3))
    return [rng.normal(size=(steps, 3)), P, rng.dirichlet(np.ones(3))]


def revived_chain():
    """State 0 cannot be re-entered, falls to exp(-2000), and then is as likely as the others."""
    log_emission = np.array([[-2000.0, 0, -1], [0, -1000, -1001], [0, -1000, -999], [0, 0, -np.inf]])
    return [log_emission, np.array([[[0.9, 0.1, 0], [0, 0.6, 0.4], [0, 0.3, 0.7]]]), np.array([0.5, 0.5, 0])]


def evaluate(arrays, with_gradient=False):
    value, gradients = forward_kernel()(*(array[None] for array in arrays), with_gradient)
    return (value[0], [gradient[0] for gradient in gradients]) if with_gradient else value[0]


def log_joint_of_every_path(log_emission, P, p0):
    steps, states = log_emission.shape
    paths, t = np.array(list(itertools.product(range(states), repeat=steps + 1))), np.arange(steps)
    with np.errstate(divide="ignore"):
        moves = np.log(P[t % len(P), paths[:, :-1], paths[:, 1:]])
        joint = np.log(p0[paths[:, 0]]) + (moves + log_emission[t, paths[:, 1:]]).sum(axis=1)
    return special.logsumexp(joint.reshape(states, -1), axis=0)


CHAINS = [random_chain(4), random_chain(4, varying=False), random_chain(1), revived_chain()]


@pytest.mark.parametrize("arrays", CHAINS)
def test_equals_the_sum_over_paths(arrays):
    expected = special.logsumexp(log_joint_of_every_path(*arrays))
    assert_allclose([evaluate(arrays), forward_filter(*arrays).loglik.sum()], expected, rtol=1e-13)


@pytest.mark.parametrize("arrays", CHAINS)
def test_gradient(arrays):
    _, gradients = evaluate(arrays, with_gradient=True)
    for position, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        assert np.isfinite(gradient).all()
        for index in np.ndindex(array.shape):
            if position == 0 or array[index] > 0:
                up, down = ([x.copy() for x in arrays] for _ in range(2))
                up[position][index] += 1e-6
                down[position][index] -= 1e-6
                assert_allclose(gradient[index], (evaluate(up) - evaluate(down)) / 2e-6, atol=1e-5)


@pytest.mark.parametrize("arrays", CHAINS)
def test_paths_have_the_posterior_distribution(arrays):
    rng, count = np.random.default_rng(1), 4000
    chance = special.softmax(log_joint_of_every_path(*arrays))
    paths = np.array([forward_sample_path(*arrays, rng) for _ in range(count)])
    tally = np.bincount(np.ravel_multi_index(paths.T, [3] * paths.shape[1]), minlength=len(chance))
    low, high = stats.binom(count, chance).interval(1 - 1e-5)
    assert np.all((low <= tally) & (tally <= high))


def test_agrees_with_hmmlearn():
    _, P, p0 = random_chain(1)
    rates, y = np.array([2.0, 9, 30]), np.random.default_rng(2).poisson(10, size=(2000, 1))
    peer = PoissonHMM(3)
    peer.startprob_, peer.transmat_, peer.lambdas_ = p0 @ P[0], P[0], rates[:, None]
    arrays = [stats.poisson.logpmf(y, rates), P, p0]
    value, gradients = evaluate(arrays, with_gradient=True)
    assert_allclose(value, peer.score(y), rtol=1e-12)
    assert_allclose(gradients[0], peer.predict_proba(y), atol=1e-9)
    result = forward_filter(*arrays)
    assert_allclose(result.filtered[9], peer.predict_proba(y[:10])[-1])
    assert_allclose(result.predicted, np.vstack([p0, result.filtered[:-1]]) @ P[0])


def test_published_value(reference_data):
    rows = [[0.9546243, 0.0244426, 0.02093313], [0.04976679, 0.8993673, 0.05086592]]
    P = np.array([*rows, [1.5e-9, 0.1966420, 0.80335799]])
    y = reference_data("earthquakes")[["count"]].to_numpy()
    log_emission = stats.poisson.logpmf(y, [13.14573, 19.72101, 29.71437])
    assert_allclose(
        evaluate([log_emission, P[None], np.linalg.matrix_power(P, 500)[0]]), -329.4603, atol=1e-4
    )


def test_no_data_gives_zero():
    assert_allclose(evaluate([np.zeros((5, 3)), *random_chain(5)[1:]]), 0, atol=1e-14)


@pytest.mark.parametrize(
    ("position", "index", "bad"),
    [(0, 2, -np.inf), (0, (2, 1), np.nan), (0, (2, 1), np.inf), (1, (0, 0, 0), -0.1), (2, 0, np.nan)],
)
def test_impossible_input(position, index, bad):
    arrays = random_chain(4)
    arrays[position][index] = bad
    value, gradients = evaluate(arrays, with_gradient=True)
    assert value == forward_filter(*arrays).loglik.sum() == -np.inf
    assert not any(gradient.any() for gradient in gradients)
    with pytest.raises(ValueError, match="likelihood is zero at time step"):
        forward_sample_path(*arrays, np.random.default_rng(0))

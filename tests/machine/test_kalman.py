"""The Kalman kernels against statsmodels, one dense Gaussian, and exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from pmc_smc.exact.kalman import kalman_kernel
from pmc_smc.exact.kalman_states import kalman_filter, kalman_sample_path

SIZES = [(1, 1), (1, 2), (3, 2), (6, 1)]


def random_system(n, p, steps, varying=False, seed=0):
    rng, rows = np.random.default_rng(seed), steps if varying else 1

    def cov(*shape):
        root = rng.normal(size=shape)
        return root @ root.mT + 0.1 * np.eye(shape[-1])

    return {
        "y": rng.normal(size=(steps, p)),
        "A": rng.normal(size=(rows, n, n)) * 0.6 / np.sqrt(n),
        "c": rng.normal(size=(rows, n)),
        "Q": cov(rows, n, n),
        "C": rng.normal(size=(rows, p, n)),
        "d": rng.normal(size=(rows, p)),
        "R": cov(rows, p, p),
        "m0": rng.normal(size=n),
        "P0": cov(n, n),
    }


def with_gaps(system):
    y = system["y"]
    y[[0, 5, -1]] = y[2, 0] = y[3, -1] = np.nan
    return system


def plain_system(y, A, Q, C, R, m0, P0):
    A, Q, C, R, P0 = (np.atleast_2d(np.asarray(matrix, float)) for matrix in (A, Q, C, R, P0))
    p, n = C.shape
    y = np.array(y, float).reshape(-1, p)
    moves = {"y": y, "A": A[None], "c": np.zeros((1, n)), "Q": Q[None]}
    return moves | {"C": C[None], "d": np.zeros((1, p)), "R": R[None], "m0": np.zeros(n) + m0, "P0": P0}


def trend_and_season(diffuse):
    A = linalg.block_diag([[1, 1], [0, 1]], [[-1, -1], [1, 0]])
    y = np.random.default_rng(1).normal(size=10).cumsum()
    return plain_system(y, A, np.diag([0.3, 0.01, 0.1, 0]), [1, 0, 1, 0], 0.7, 0, diffuse * np.eye(4))


def evaluate(system, with_gradient=False, general=False):
    kernel = kalman_kernel(scalar=system["C"].shape[1:] == (1, 1) and not general)
    value, gradients = kernel(*(array[None] for array in system.values()), with_gradient)
    if with_gradient:
        return value[0], {name: array[0] for name, array in zip(list(system)[1:], gradients, strict=True)}
    return value[0]


def dense(y, A, c, Q, C, d, R, m0, P0):
    """The log-likelihood and the path's posterior moments, from the joint Gaussian of everything."""
    steps, n = len(y), len(m0)
    A, c, Q, C, d, R = (np.broadcast_to(x, (steps, *x.shape[1:])) for x in (A, c, Q, C, d, R))
    blocks = [np.eye(n, n * (steps + 1))]
    for t in range(steps):
        blocks.append(A[t] @ blocks[-1] + np.eye(n, n * (steps + 1), n * (t + 1)))
    paths = np.vstack(blocks[1:])
    mean, cov = paths @ np.r_[m0, c.ravel()], paths @ linalg.block_diag(P0, *Q) @ paths.T
    seen = ~np.isnan(y.ravel())
    design = linalg.block_diag(*C)[seen]
    spread = design @ cov @ design.T + linalg.block_diag(*R)[np.ix_(seen, seen)]
    surprise = (y - d).ravel()[seen] - design @ mean
    gain = np.linalg.solve(spread, design @ cov).T
    loglik = stats.multivariate_normal(cov=spread).logpdf(surprise)
    return loglik, mean + gain @ surprise, cov - gain @ design @ cov


def rational_loglik(system):
    """A textbook filter with no rounding, for one component and constant matrices."""
    y, A, _, Q, C, _, R, mean, cov = (np.vectorize(Fraction)(array) for array in system.values())
    A, Q, z, R, total = A[0], Q[0], C[0, 0], R[0, 0, 0], 0.0
    for value in y[:, 0]:
        mean, cov = A @ mean, A @ cov @ A.T + Q
        spread, surprise = z @ cov @ z + R, value - z @ mean
        total -= 0.5 * (math.log(2 * math.pi * spread) + surprise**2 / spread)
        mean, cov = mean + cov @ z * surprise / spread, cov - np.outer(cov @ z, cov @ z) / spread
    return total


def assert_gradient(system, names=None):
    """Compare with central differences along one random direction for each array."""
    rng = np.random.default_rng(2)
    value, gradients = evaluate(system, with_gradient=True)
    assert value == evaluate(system)
    for name in names or gradients:
        direction = rng.normal(size=system[name].shape)
        # A step from a singular covariance may be indefinite, which only `kalman_filter` lets pass.
        stepped = (system | {name: system[name] + h * direction} for h in (1e-6, -1e-6))
        up, down = (kalman_filter(**nearby).loglik.sum() for nearby in stepped)
        slope = np.sum(gradients[name] * direction)
        assert_allclose(slope, (up - down) / 2e-6, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize(("n", "p"), SIZES)
def test_value_and_gradient_with_gaps(n, p, varying):
    system = with_gaps(random_system(n, p, 20, varying))
    assert_allclose([evaluate(system), evaluate(system, general=True)], dense(**system)[0], rtol=1e-11)
    assert_gradient(system)


@pytest.mark.parametrize(("n", "p"), SIZES)
def test_steady_state_is_entered_and_left(n, p):
    system = random_system(n, p, 400)
    system["y"][150] = system["y"][250:330, 0] = np.nan
    system["c"] = np.random.default_rng(3).normal(size=(400, n))
    y, A, c, Q, C, d, R, m0, P0 = system.values()
    peer = KalmanFilter(p, n, tolerance=0)
    peer.bind(y)
    peer["transition"], peer["state_cov"], peer["selection"] = A[0], Q[0], np.eye(n)
    peer["design"], peer["obs_intercept"], peer["obs_cov"] = C[0], d[0], R[0]
    peer["state_intercept"] = np.roll(c, -1, axis=0).T
    peer.initialize_known(A[0] @ m0 + c[0], A[0] @ P0 @ A[0].T + Q[0])
    expected, result = peer.filter(), kalman_filter(**system)
    assert_allclose(evaluate(system), expected.llf, rtol=1e-11)
    assert_allclose(result.loglik, expected.llf_obs, atol=1e-9)
    for (mean, variance), exact_mean, exact_cov in (
        (result.predicted, expected.predicted_state[:, :-1], expected.predicted_state_cov[..., :-1]),
        (result.filtered, expected.filtered_state, expected.filtered_state_cov),
    ):
        assert_allclose(mean, exact_mean.T, atol=1e-9)
        assert_allclose(variance, np.diagonal(exact_cov), atol=1e-9)
    assert_gradient(system)


@pytest.mark.parametrize("y", [[np.nan, np.nan, 1, 2], [1, 2, np.nan], [1]])
def test_missing_rows_at_either_end(y):
    system = plain_system(y, 0.8, 1, 1, 0.5, 1, 0)
    assert_allclose([evaluate(system), evaluate(system, general=True)], dense(**system)[0])


@pytest.mark.parametrize(("n", "p"), SIZES)
def test_no_data_gives_zero(n, p):
    system = random_system(n, p, 4) | {"y": np.full((4, p), np.nan)}
    value, gradients = evaluate(system, with_gradient=True)
    assert value == 0
    assert not any(gradient.any() for gradient in gradients.values())


def test_missing_components_with_correlated_noise():
    y = [[1, np.nan], [np.nan, 2], [np.nan, np.nan]]
    system = plain_system(y, 0.5 * np.eye(2), np.eye(2), np.eye(2), [[1, 0.8], [0.8, 2]], 0, np.ones((2, 2)))
    assert_allclose(evaluate(system), dense(**system)[0])


@pytest.mark.parametrize("name", ["Q", "R", "P0"])
@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_singular_covariances(name, fill):
    system = with_gaps(random_system(3, 2, 12))
    system[name][:] = fill
    assert_allclose(evaluate(system), dense(**system)[0], rtol=1e-9)
    assert_gradient(system)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize(("n", "p"), SIZES)
def test_units_do_not_matter(n, p, scale):
    system = random_system(n, p, 100)
    powers = {"y": 1, "A": 0, "c": 1, "Q": 2, "C": 0, "d": 1, "R": 2, "m0": 1, "P0": 2}
    value, gradients = evaluate(system, with_gradient=True)
    scaled, scaled_gradients = evaluate({k: v * scale ** powers[k] for k, v in system.items()}, True)
    assert_allclose(scaled + 100 * p * np.log(scale), value, rtol=1e-11)
    for name, gradient in gradients.items():
        assert_allclose(scaled_gradients[name] * scale ** powers[name], gradient, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("diffuse", [1e7, 1e15, 1e23])
def test_diffuse_start_loses_no_digits(diffuse):
    for system in (trend_and_season(diffuse), plain_system([1, 3, 2], 1, 0.3, 1, 0.7, 0, diffuse)):
        assert_allclose(evaluate(system), rational_loglik(system), rtol=1e-12)
        assert_gradient(system, ["c", "Q", "d", "R"] if diffuse > 1e7 else None)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["A", "c", "Q", "C", "d", "R", "m0", "P0"])
@pytest.mark.parametrize(("n", "p"), [(1, 1), (3, 2)])
def test_non_finite_parameter_is_impossible(n, p, name, bad):
    system = with_gaps(random_system(n, p, 8, varying=True))
    system[name].flat[-1] = -bad if name == "P0" else bad  # An infinite variance there is a diffuse start.
    value, gradients = evaluate(system, with_gradient=True)
    assert value == kalman_filter(**system).loglik.sum() == -np.inf
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize(
    "system",
    [
        plain_system([1, 2], 1, 0, 1, 0, 0, 1),
        plain_system([1, 2], 1, 1, 1, -5, 0, 1),
        plain_system([1, 2], 1e200, 1, 1, 1, 1, 1),
        plain_system(
            [1, 2], np.eye(2), 0.7 * np.eye(2), [[0.1, 0.3], [0.3, 0.9]], np.zeros((2, 2)), 0, np.eye(2)
        ),
        plain_system([1, 2], 1, 0.1, [[1], [1]], [[1, 3], [3, 1]], 0, 0),
    ],
)
def test_degenerate_innovation_is_impossible(system):
    assert evaluate(system) == evaluate(system, general=True) == -np.inf
    with pytest.raises(ValueError, match="likelihood is zero at time step"):
        kalman_sample_path(**system, rng=np.random.default_rng(0))


def test_wrong_shape_is_named():
    system = random_system(2, 1, 5) | {"c": np.zeros((4, 2))}
    with pytest.raises(ValueError, match=r"c has shape \(4, 2\)"):
        kalman_filter(**system)


def test_published_values(reference_data):
    lgss = plain_system(reference_data("dahlin_lgss_T500").y[:250], 0.75, 1, 1, 0.01, 0, 0)
    nile = plain_system(reference_data("nile").flow, 1, 1469.1, 1, 15099, 0, 1e7 - 1469.1)
    root, y = np.array([[3, 0], [-0.5, 2]]), reference_data("pomp_ou2")[["y1", "y2"]]
    ou2 = plain_system(y, [[0.8, 0.3], [-0.5, 0.9]], root @ root.T, np.eye(2), np.eye(2), [-3, 4], 0 * root)
    values = [evaluate(system) for system in (lgss, nile, ou2)]
    assert_allclose(values, [-361.870625, -641.585578, -476.577366], rtol=0, atol=1e-6)


def singular_system():
    system = with_gaps(random_system(3, 2, 7, varying=True))
    system["Q"][:] = np.outer([1, 2, 0], [1, 2, 0])
    return system


@pytest.mark.parametrize(
    ("system", "reference"),
    [
        (singular_system(), singular_system()),
        (trend_and_season(1e20), trend_and_season(1e6)),
        (trend_and_season(3), trend_and_season(3)),
    ],
    ids=["singular", "diffuse", "informative"],
)
def test_paths_have_the_posterior_moments(system, reference):
    rng, count = np.random.default_rng(4), 2000
    paths = np.array([kalman_sample_path(**system, rng=rng).ravel() for _ in range(count)])
    _, mean, cov = dense(**reference)
    variance = np.diag(cov)
    assert np.all(np.abs(paths.mean(axis=0) - mean) < 4.5 * np.sqrt(variance / count))
    error = np.sqrt((np.outer(variance, variance) + cov**2) / count)
    assert np.all(np.abs(np.cov(paths.T) - cov) < 4.5 * error)


def test_paths_of_an_explosive_model_stay_near_the_data():
    path = kalman_sample_path(**plain_system(np.zeros(300), 2, 1, 1, 1, 0, 1), rng=np.random.default_rng(5))
    assert np.abs(path).max() < 5  # The posterior sd is below 1.

"""Exact answers from other libraries and from quadrature, and traces built by hand."""

from dataclasses import dataclass
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from hmmlearn.hmm import PoissonHMM
from scipy import stats
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import pmc_smc as smc
from pmc_smc.filters.choice import Choice
from pmc_smc.filters.estimator import Estimator
from pmc_smc.variables.terms import find_terms

Y = np.array([1.4, 0.2, np.nan, -1.9, -0.7, 0.8, 2.6, 1.1, 1.5, np.nan])
PHI, SIGMA_V, SIGMA_E = 0.8, 0.7, 0.9
COUNTS = np.array([3, 0, 1, 7, 9, 4, 12, 2])
GRID = np.linspace(-5, 6, 441)


def kalman(y, A, Q, C, R, m0, P0, c=0.0, ahead=0):
    """statsmodels' smoother, on the data and `ahead` missing rows. `c` may have a row for each time."""
    y = np.reshape(y, (len(y), -1))
    y = np.vstack([y, np.full((ahead, y.shape[1]), np.nan)])
    A, Q, C, R, P0 = (np.atleast_2d(np.array(matrix, float)) for matrix in (A, Q, C, R, P0))
    c = np.broadcast_to(c, (len(y), len(A)))
    model = KalmanSmoother(y.shape[1], len(A))
    model.bind(y)
    model["transition"], model["state_cov"], model["selection"] = A, Q, np.eye(len(A))
    model["design"], model["obs_cov"], model["state_intercept"] = C, R, np.roll(c, -1, axis=0).T.copy()
    model.initialize_known(A @ np.atleast_1d(m0) + c[0], A @ P0 @ A.T + Q)
    return model.smooth()


def variances(covariances):
    """statsmodels' (n, n, time) as (time, n)."""
    return np.diagonal(covariances)


def linear_model(filter="auto", y=Y, **options):
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1)
        if filter == "guided":
            options["proposal"] = lambda x, y: pm.Normal.dist(0.6 * phi * x + 0.3 * y, 0.8)
        smc.LGSS("y", phi, SIGMA_V, SIGMA_E, x0=pm.Normal.dist(1, 0.5), observed=y, filter=filter, **options)
    return model


def linear_reference(phi=PHI, y=Y, ahead=0):
    return kalman(y, phi, SIGMA_V**2, 1, SIGMA_E**2, 1.0, 0.25, ahead=ahead)


def count_model(**options):
    """A positive, log-normal state, which the twisted filter holds as its logarithm."""
    with pm.Model() as model:
        phi = pm.Uniform("phi", 0, 1)
        smc.StateSpace(
            "y",
            initial=np.e,
            transition=lambda x: pm.LogNormal.dist(0.3 + phi * pt.log(x), 0.5),
            observation=lambda x: pm.Poisson.dist(x),
            observed=COUNTS,
            **options,
        )
    return model


@dataclass(frozen=True)
class OnGrid:
    """Probabilities as (time, value)."""

    values: np.ndarray
    predicted: np.ndarray
    filtered: np.ndarray
    smoothed: np.ndarray

    def moments(self, kind):
        mass = getattr(self, kind)
        mean = mass @ self.values
        return mean, mass @ self.values**2 - mean**2


def forward_backward(values, first, moves, likelihoods):
    predicted, filtered = [first / first.sum()], []
    for likelihood in likelihoods:
        filtered.append(predicted[-1] * likelihood / (predicted[-1] @ likelihood))
        predicted.append(filtered[-1] @ moves)
    smoothed = [filtered[-1]]
    for now, following in zip(filtered[-2::-1], predicted[-2:0:-1], strict=True):
        smoothed.insert(0, now * (moves @ (smoothed[0] / np.maximum(following, 1e-300))))
    return OnGrid(values, *map(np.array, (predicted[:-1], filtered, smoothed)))


@cache
def count_reference(ahead=0):
    moves = stats.norm.pdf(GRID, 0.3 + PHI * GRID[:, None], 0.5)
    likelihoods = [*stats.poisson.pmf(COUNTS[:, None], np.exp(GRID)), *np.ones((ahead, len(GRID)))]
    first = stats.norm.pdf(GRID, 0.3 + PHI, 0.5)
    return forward_backward(np.exp(GRID), first, moves / moves.sum(axis=1, keepdims=True), likelihoods)


MOVES, RATES, START = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([2.0, 7.0]), np.array([0.9, 0.1])


def markov_model(**options):
    with pm.Model() as model:
        rates = pt.as_tensor(RATES)
        smc.HiddenMarkov("y", MOVES, lambda k: pm.Poisson.dist(rates[k]), START, observed=COUNTS, **options)
    return model


def markov_smoothed(counts):
    """hmmlearn's probabilities of state 1."""
    peer = PoissonHMM(2)
    peer.startprob_, peer.transmat_, peer.lambdas_ = START @ MOVES, MOVES, RATES[:, None]
    return peer.predict_proba(counts[:, None])[:, 1]


def trace_of(count, **values):
    """One chain. A value that lacks the draws' axis is the same in all of them."""
    values = values or {"unused": 0.0}
    arrays = {name: np.asarray(value) for name, value in values.items()}
    posterior = {
        name: (value if value.shape[:1] == (count,) else np.broadcast_to(value, (count, *value.shape)))[None]
        for name, value in arrays.items()
    }
    return az.from_dict({"posterior": posterior})


def weighted_seeds(model, point, count=4000):
    """A trace of fresh seeds for 8 particles, and the weights that make it a sample of PMH's target."""
    (term,) = find_terms(model)
    inputs, choice = term.inputs_at(point), Choice(term.spec.methods()[0], 8)
    seeds = choice.fresh_seeds(np.random.default_rng(0), count)
    estimator = Estimator(term.spec, term.observed, inputs.times)
    logliks = np.array([estimator.loglik(inputs, seed.reshape(1, 1))[0] for seed in seeds])
    return with_logliks(trace_of(count, **point, y_seed=seeds), logliks), np.exp(logliks - logliks.max())


def with_logliks(trace, logliks):
    trace["sample_stats"] = trace_of(len(logliks), pmh_loglik=logliks).posterior
    return trace


def assert_mean(draws, exact, weights=None):
    """Along the first axis, within 4.5 standard errors, since each call compares many numbers."""
    draws = np.reshape(draws, (len(draws), -1))
    weights = np.full(len(draws), 1 / len(draws)) if weights is None else weights / weights.sum()
    mean = weights @ draws
    error = np.sqrt(weights**2 @ (draws - mean) ** 2)
    np.testing.assert_array_less(np.abs(mean - np.ravel(exact)), 4.5 * error + 1e-7)


def assert_moments(draws, mean, variance, weights=None):
    draws = np.reshape(draws, (len(draws), -1))
    assert_mean(draws, mean, weights)
    assert_mean((draws - np.ravel(mean)) ** 2, variance, weights)

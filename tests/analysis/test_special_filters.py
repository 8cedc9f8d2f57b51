"""States under the filters whose particles carry unusual weights, against a grid."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.analysis import references as ref
from tests.building import model_of, queue_model


@cache
def defensive(name="defensive"):
    """Heavy-tailed moves, and a shock that only the particles placed by the observation can follow."""
    y, grid = np.array([0.4, np.nan, -6.0, -4.5, 0.3]), np.linspace(-40, 40, 2_001)
    model = model_of(
        initial=0.0,
        transition=lambda x: pm.StudentT.dist(10, mu=0.8 * x, sigma=0.7),
        observation=lambda x: pm.Normal.dist(1 - 2 * x, 0.8),
        observed=y,
        filter=name,
    )
    moves = stats.t.pdf(grid, 10, 0.8 * grid[:, None], 0.7)
    likelihoods = np.nan_to_num(stats.norm.pdf(y[:, None], 1 - 2 * grid, 0.8), nan=1)
    moves /= moves.sum(axis=1, keepdims=True)
    return model, ref.forward_backward(grid, moves[len(grid) // 2], moves, likelihoods)


def linearised():
    return defensive("linearised")


def conditioned():
    return defensive("conditioned")


@cache
def tilted():
    y, lengths = np.array([2, 0, np.nan, 9, 4]), oracles.QUEUE_LENGTHS
    moves = oracles.queue_moves(lengths, lengths[:, None])
    likelihoods = np.nan_to_num(stats.poisson.pmf(y[:, None], lengths + 0.5), nan=1)
    return queue_model(y, filter="tilted"), ref.forward_backward(lengths, moves[3], moves, likelihoods)


@pytest.mark.parametrize("case", [defensive, linearised, conditioned, tilted])
class TestMoments:
    def test_filtered_and_predicted(self, case):
        model, exact = case()
        runs = [smc.filter_states({}, model=model, quantiles=(), random_seed=seed) for seed in range(30)]
        for kind in ("predicted", "filtered"):
            mean, variance = exact.moments(kind)
            ref.assert_mean(np.array([run[f"{kind}_mean"] for run in runs]), mean)
            ref.assert_mean(np.array([run[f"{kind}_sd"] ** 2 for run in runs]), variance)

    @pytest.mark.parametrize("seeded", [True, False])
    def test_smoothed_and_one_step_on(self, case, seeded):
        model, exact = case()
        trace, weights = ref.weighted_seeds(model, {}) if seeded else (ref.trace_of(2000), None)
        options = {"model": model, "random_seed": 1, "progressbar": False}
        paths = smc.sample_states(trace, **options).states["y_state"].values[0]
        ref.assert_moments(paths, *exact.moments("smoothed"), weights)
        last = exact.moments("filtered")[0][-1]
        following = smc.forecast(trace, 1, **options).predictions["y_state"].values[0]
        ref.assert_mean(following, 0.6 * last + 1.5 if case is tilted else 0.8 * last, weights)

"""When the state moves and what it sees: x_0, gaps, covariates, irregular times, sub-steps, accumulators."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.building import data_logp, draw, estimates, exact, model_of, queue_model, random_walk

NAN = np.nan
FILTERS = ["bootstrap", "adapted", "twisted", "guided", "auxiliary", "defensive", "linearised", "conditioned"]


def halfway(x, y):
    return pm.Normal.dist((x + y) / 2, 0.9)


def sharply(x):
    return pm.Normal.dist(x, 1e-9)


def assert_every_route_gives(expected, model, filters=("bootstrap", "adapted", "twisted"), **point):
    assert exact(model, **point) == pytest.approx(expected)
    assert data_logp(smc.exact_model(model), **point) == pytest.approx(expected)
    for name in filters:
        oracles.assert_unbiased(estimates(model, point, filter=name), expected)


@pytest.mark.parametrize("y", [[NAN, NAN, 1, 2], [1, 2, NAN, NAN], [1, NAN, NAN, 2]])
def test_missing_rows_are_skipped_by_every_filter(y):
    model = model_of(**random_walk(), proposal=halfway, observed=y)
    assert_every_route_gives(oracles.lgss(y, 1, 1, 1).loglik, model, FILTERS)


def test_a_series_with_nothing_observed_has_likelihood_one():
    with pytest.warns(UserWarning, match="Every value of y is missing"):
        model = model_of(**random_walk(), proposal=halfway, observed=[NAN] * 4)
    assert data_logp(smc.exact_model(model)) == 0
    for name in (*FILTERS, "exact"):
        np.testing.assert_allclose(estimates(model, replicates=3, filter=name), 0, atol=1e-12)


@pytest.mark.parametrize("y", [[NAN, NAN, 1, 2], [1, 2, NAN, NAN], [NAN] * 4])
def test_missing_rows_are_skipped_by_the_tilted_filter(y):
    oracles.assert_unbiased(estimates(queue_model(y), filter="tilted"), oracles.queue(y).loglik)


def test_the_first_observation_follows_one_move():
    first = stats.norm.logpdf(1.5, 1.0, 2**0.5)
    second = stats.norm.logpdf(0.2, 0.5 * 1.25, (0.25 * 0.5 + 2) ** 0.5)
    assert_every_route_gives(first, model_of(smc.LGSS, 0.5, 1, 1, x0=2.0, observed=[1.5]))
    assert_every_route_gives(first + second, model_of(smc.LGSS, 0.5, 1, 1, x0=2.0, observed=[1.5, 0.2]))
    np.testing.assert_allclose(draw(smc.LGSS.dist(0.5, 1e-9, 1e-9, x0=2.0, steps=2)), [1.0, 0.5], atol=1e-7)


@pytest.mark.parametrize("start", [0, np.int32(0), pt.constant(0), [0], {"level": 0}], ids=str)
def test_an_integer_start_does_not_truncate_a_continuous_state(start):
    named = isinstance(start, dict)
    series = smc.StateSpace.dist(
        initial=start,
        transition=lambda x: {"level": x["level"] + 0.25} if named else x + 0.25,
        observation=lambda x: sharply(x["level"] if named else x),
        steps=3,
    )
    np.testing.assert_allclose(draw(series).ravel(), [0.25, 0.5, 0.75], atol=1e-7)


def test_a_covariate_pulse_moves_the_state_at_its_own_row():
    pulse, level = 10.0 * (np.arange(1, 9) == 5), 10.0 * (np.arange(1, 9) >= 5)
    model = model_of(
        initial=0.0,
        transition=lambda x, pulse: pm.Normal.dist(x + pulse, 1e-3),
        observation=lambda x, pulse: pm.Normal.dist(x + 2 * pulse, 1e-3),
        covariates={"pulse": pulse},
        observed=level + 2 * pulse,
    )
    np.testing.assert_allclose(draw(model["y"]), level + 2 * pulse, atol=0.02)
    assert_every_route_gives(oracles.lgss(np.zeros(8), 1, 1e-3, 1e-3).loglik, model)


def test_a_covariate_one_row_short_is_refused():
    with pytest.raises(ValueError, match=r"y has 8 rows but covariate 'rain' has 7\. Give one row per"):
        model_of(**random_walk(), covariates={"rain": np.ones(7)}, observed=np.ones(8))


@pytest.mark.parametrize("spelling", ["product", "matrix", "frame", "data", "indexed"])
def test_a_regression_can_be_spelt_in_several_ways(spelling):
    X, y, beta = np.arange(10.0).reshape(5, 2) / 5, np.array([0.1, 1.0, NAN, 0.3, 2.0]), np.array([1.0, -0.5])
    with pm.Model() as model:
        b = pm.Normal("b", shape=2)
        covariates, transition = {
            "product": lambda: ({"u": X @ b}, lambda x, u: pm.Normal.dist(x + u)),
            "matrix": lambda: ({"X": X}, lambda x, X: pm.Normal.dist(x + X @ b)),
            "frame": lambda: (
                pd.DataFrame(X, columns=["u", "v"]),
                lambda x, v, u: pm.Normal.dist(x + b[0] * u + b[1] * v),
            ),
            "data": lambda: ({"X": pm.Data("X", X)}, lambda x, X: pm.Normal.dist(x + pm.math.dot(X, b))),
            "indexed": lambda: (None, lambda x, t: pm.Normal.dist(x + (X @ b)[t - 1])),
        }[spelling]()
        smc.StateSpace("y", **random_walk(transition=transition), covariates=covariates, observed=y)
    assert_every_route_gives(oracles.kalman(y, 1, 1, 1, 1, 0, 0, c=(X @ beta)[:, None]).loglik, model, b=beta)


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, lambda v: pd.Series(v, dtype="Int64")])
def test_an_integer_covariate_can_index_a_parameter(kind):
    with pm.Model() as model:
        effect = pm.Normal("effect", shape=3)
        seasonal = random_walk(observation=lambda x, season: pm.Normal.dist(x + effect[season]))
        smc.StateSpace("y", **seasonal, covariates={"season": kind([2, 0, 1, 2])}, observed=[3.0, 1, 2, 3])
    assert_every_route_gives(oracles.lgss(np.zeros(4), 1, 1, 1).loglik, model, effect=np.array([1.0, 2, 3]))


@pytest.mark.parametrize(("times", "expected"), [(None, [1, 2, 3]), ([0.5, 2, 7], [0.5, 2, 7])])
def test_t_is_the_time_of_the_row(times, expected):
    series = smc.StateSpace.dist(
        initial=0.0, transition=lambda x, t: t, observation=sharply, times=times, steps=3
    )
    np.testing.assert_allclose(draw(series), expected, atol=1e-7)


@pytest.mark.parametrize("substeps", [1, 3])
def test_brownian_motion_at_irregular_times_whatever_the_substeps(substeps):
    times, y = np.array([0.5, 1.0, 3.0, 3.2]), [0.2, NAN, -1.0, -0.5]
    walk = random_walk(transition=lambda x, dt: x + 0.3 * dt + pt.sqrt(dt) * pm.Normal.dist())
    gaps = np.diff(times, prepend=0)[:, None]
    expected = oracles.kalman(y, 1, gaps[..., None], 1, 1, 0, 0, c=0.3 * gaps).loglik
    model = model_of(**walk, times=times, t0=0, substeps=substeps, observed=y)
    assert_every_route_gives(expected, model, ["bootstrap", "adapted", "twisted", "auxiliary"])


def flow(**kwargs):
    return model_of(
        initial={"stock": 0.0, "flow": 7.0},
        transition=lambda x, dt: {"stock": x["stock"] + 3 * dt, "flow": x["flow"] + 3 * dt},
        observation=lambda x: pm.Normal.dist(x["flow"], 0.01),
        accumulate=["flow"],
        **kwargs,
    )


@pytest.mark.parametrize("substeps", [1, 4])
def test_an_accumulator_counts_the_flow_of_its_own_interval(substeps):
    dropped = flow(times=[1, 2, 4], observed=[3, 3, 6], substeps=substeps)
    blank = flow(times=[1, 2, 3, 4], observed=[3, 3, NAN, 3], substeps=substeps)
    np.testing.assert_allclose(draw(dropped["y"]), [3, 3, 6], atol=0.05)
    for model in (dropped, blank):
        assert_every_route_gives(3 * stats.norm.logpdf(0, 0, 0.01), model, ["bootstrap"])


def test_a_count_above_every_particle_has_likelihood_zero():
    model = model_of(
        initial=5,
        transition=lambda n: pm.Binomial.dist(n, 0.9),
        observation=lambda n: pm.Binomial.dist(n, 0.5),
        observed=[2, 6, 1],
    )
    for name in ("bootstrap", "auxiliary", "tilted"):
        for threshold in (0, 1):
            assert (estimates(model, replicates=5, filter=name, ess_threshold=threshold) == -np.inf).all()
    assert data_logp(model) == -np.inf


def test_a_long_gap_in_counts_has_one_answer_however_it_is_held():
    gap = np.arange(300) // 100 == 1
    counts = np.where(gap, NAN, 42)
    forms = [np.ma.array(np.full(300, 42), mask=gap), counts, pd.Series(counts).astype("Int64")]
    functions = {
        "initial": np.log(42),
        "transition": lambda x: pm.Normal.dist(x, 0.02),
        "observation": lambda x: pm.Poisson.dist(pt.exp(x)),
    }
    runs = [estimates(model_of(**functions, observed=y), replicates=40, filter="twisted") for y in forms]
    expected = oracles.quadrature(
        counts,
        np.log(42) + np.linspace(-1.2, 1.2, 300),
        np.log(42),
        lambda new, old: stats.norm.pdf(new, old, 0.02),
        lambda y, x, _: stats.poisson.pmf(y, np.exp(x)),
    )
    np.testing.assert_array_equal(runs[1:], [runs[0]] * 2)
    oracles.assert_unbiased(runs[0], expected.loglik)

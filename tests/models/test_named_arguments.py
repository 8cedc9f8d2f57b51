"""Arguments of the named models that vary by series or over time."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from hmmlearn.hmm import PoissonHMM

import pmc_smc as smc
from tests.analysis import references as ref
from tests.building import INTERPRETED, draw, estimates, exact, model_of

RNG = np.random.default_rng(0)
RATES, COUNTS = np.array([1.0, 5.0]), RNG.poisson(3, (3, 7))
MOVES, STARTS = RNG.dirichlet([2, 2], (3, 2)), RNG.dirichlet([1, 1], 3)


def poisson(k):
    return pm.Poisson.dist(pt.as_tensor(RATES)[k])


def markov(P, initial=None, observed=COUNTS, **options):
    return model_of(smc.HiddenMarkov, P, poisson, initial, observed=observed, **options)


def by_hmmlearn(moves, starts):
    total = 0
    for P, start, y in zip(moves, starts, COUNTS, strict=True):
        peer = PoissonHMM(2)
        peer.startprob_, peer.transmat_, peer.lambdas_ = start @ P, P, RATES[:, None]
        total += peer.score(y[:, None])
    return total


def stationary(moves):
    return np.linalg.matrix_power(moves, 500)[:, 0]


@pytest.mark.parametrize("observed", [COUNTS, pd.DataFrame(COUNTS.T, columns=list("abc"))])
def test_each_series_has_its_own_moves_and_start(observed):
    assert exact(markov(MOVES, STARTS, observed)) == pytest.approx(by_hmmlearn(MOVES, STARTS))
    assert exact(markov(MOVES, None, observed)) == pytest.approx(by_hmmlearn(MOVES, stationary(MOVES)))
    assert exact(markov(MOVES[0], STARTS, observed)) == pytest.approx(by_hmmlearn(MOVES[[0] * 3], STARTS))


def test_moves_by_series_and_time():
    moves = np.random.default_rng(1).dirichlet([2, 2], (3, 7, 2))
    alone = sum(exact(markov(P, observed=y)) for P, y in zip(moves, COUNTS, strict=True))
    assert exact(markov(moves)) == pytest.approx(alone)


def test_particles_and_simulation_follow_each_series_own_moves():
    ratios = np.exp(estimates(markov(MOVES, STARTS), filter="bootstrap") - by_hmmlearn(MOVES, STARTS))
    ref.assert_mean(ratios, 1)
    drawn = draw(smc.HiddenMarkov.dist(MOVES, poisson, STARTS, steps=2), 1000)
    ref.assert_mean(drawn[..., 0], np.vecmat(STARTS, MOVES) @ RATES)


def test_each_series_moves_have_a_gradient():
    with pm.Model() as model:
        P = pm.Dirichlet("P", np.ones(2), shape=(3, 2, 2), default_transform=None)
        smc.HiddenMarkov("y", P, poisson, observed=COUNTS)
    slope = model.compile_fn(pt.grad(model.datalogp, model.value_vars[0]), mode=INTERPRETED)({"P": MOVES})
    step = 1e-6 * np.random.default_rng(2).normal(size=(3, 2, 1)) * [1, -1]
    high, low = (by_hmmlearn(P, stationary(P)) for P in (MOVES + step, MOVES - step))
    assert (slope * step).sum() == pytest.approx((high - low) / 2, rel=1e-5)


def test_a_panel_of_as_many_series_as_states_may_come_as_a_frame():
    moves, y = np.random.default_rng(1).dirichlet([2, 2], (7, 2)), COUNTS[:2]
    frame, c = pd.DataFrame(y.T, columns=["a", "b"]), moves[:, 0]
    assert exact(markov(moves, observed=frame)) == pytest.approx(
        sum(exact(markov(moves, observed=row)) for row in y)
    )
    linear = model_of(smc.LinearGaussian, **SYSTEM, c=c, observed=frame)
    assert exact(linear) == pytest.approx(sum(ref.kalman(row, **SYSTEM, c=c).llf for row in y))


def test_a_square_panel_must_say_which_axis_it_means():
    square = COUNTS[:, :3]
    with pytest.raises(ValueError, match=r"P\[:, None\] for one a series"):
        markov(MOVES, observed=square, dims=("series", "time"))
    for given, each in ((MOVES[:, None], MOVES), (MOVES[None], [MOVES] * 3)):
        alone = sum(exact(markov(P, observed=y)) for P, y in zip(each, square, strict=True))
        assert exact(markov(given, observed=square, dims=("series", "time"))) == pytest.approx(alone)


@pytest.mark.parametrize(
    ("P", "initial", "message"),
    [
        (MOVES[:2], None, "`P` is given for 2 series, but y has 3"),
        (MOVES, STARTS[:2], "`initial` is given for 2 series"),
        (np.array([MOVES[0], np.eye(2), MOVES[2]]), None, "more than one stationary"),
    ],
)
def test_moves_that_do_not_fit_the_panel_are_refused(P, initial, message):
    with pytest.raises(ValueError, match=message):
        markov(P, initial)


SYSTEM = {"A": [[0.6, 0.3], [-0.4, 0.8]], "Q": [[0.5, 0.3], [0.3, 0.4]], "C": [[1.0, 0.5]], "R": [[0.3]]}
SYSTEM |= {"m0": np.array([1.0, 0.0]), "P0": np.eye(2)}


@pytest.mark.parametrize(
    ("c", "d"),
    [(0.7, -2.0), ([0.7, -0.2], [1.5]), (RNG.normal(size=(10, 2)), RNG.normal(size=10))],
)
def test_intercepts_match_statsmodels(c, d):
    model = model_of(smc.LinearGaussian, **SYSTEM, c=c, d=d, observed=ref.Y)
    assert exact(model) == pytest.approx(ref.kalman(ref.Y - d, **SYSTEM, c=c).llf)


def test_a_regression_in_the_intercept_is_forecast_from_its_future_data():
    x = np.linspace(-1, 2, 12)
    with pm.Model() as model:
        d = pm.Data("x", x[:10]) * pm.Normal("slope")
        smc.LinearGaussian("y", **SYSTEM, c=pm.Normal("drift", shape=2), d=d, observed=ref.Y)
    trace = ref.trace_of(500, slope=3.0, drift=[0.4, -0.6])
    future = smc.forecast(trace, 2, covariates={"x": x[10:]}, model=model, random_seed=1).predictions["y"]
    expected = ref.kalman(ref.Y - 3 * x[:10], **SYSTEM, c=[0.4, -0.6], ahead=2).forecasts[0, 10:] + 3 * x[10:]
    ref.assert_mean(future.values[0], expected)


def test_an_intercept_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match=r"`c` has shape \(3,\)"):
        model_of(smc.LinearGaussian, **SYSTEM, c=np.ones(3), observed=ref.Y)

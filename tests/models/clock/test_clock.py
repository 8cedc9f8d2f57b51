"""Time inside a row, rows that take no time, and series on clocks of their own."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.analysis.references import assert_moments, trace_of
from tests.building import data_logp, draw, estimates, exact, model_of, random_walk

NAN, SD = np.nan, 0.5
GAUSSIAN_FILTERS = [
    "bootstrap",
    "adapted",
    "twisted",
    "hedged",
    "defensive",
    "linearised",
    "conditioned",
    "guided",
    "auxiliary",
]


def brownian(**changes):
    """From N(0, 1) at t0, with a variance of one for each unit of time."""
    return {
        "initial": pm.Normal.dist(0, 1),
        "transition": lambda x, dt: pm.Normal.dist(x, pt.sqrt(dt)),
        "observation": lambda x: pm.Normal.dist(x, SD),
    } | changes


def dense(times, y, t0=0.0):
    """By one Gaussian: the log-likelihood, and the states' smoothed mean and variance."""
    times, y = np.asarray(times, float), np.asarray(y, float)
    prior, seen = 1 + np.minimum.outer(times, times) - t0, ~np.isnan(y)
    spread = (prior + SD**2 * np.eye(len(y)))[np.ix_(seen, seen)]
    gain = prior[:, seen] @ np.linalg.inv(spread)
    loglik = stats.multivariate_normal(cov=spread).logpdf(y[seen])
    return loglik, gain @ y[seen], np.diag(prior - gain @ prior[seen])


def learner(model, **options):
    return smc.SMC2(model, cores=1, random_seed=1, progressbar=False, **options)


def forecasts(model, steps, **options):
    trace = smc.forecast(trace_of(2), steps, model=model, progressbar=False, **options)
    trees = (trace, learner(model).forecast(steps, **options))
    return [tree.predictions["y_state"].values[0, 0] for tree in trees]


# The first row is at t0, two times have replicates, and the gaps take 2, 1 and 4 sub-steps.
TIMES, Y = np.array([0, 1, 1, 1, 1.5, 3.5, 3.5]), np.array([0.4, 0.3, NAN, 0.9, 1.0, -0.4, 0.1])
UNEVEN = {"times": TIMES, "t0": 0, "max_dt": 0.5}


@pytest.mark.parametrize("name", GAUSSIAN_FILTERS)
def test_every_filter_lets_the_state_stand_still(name):
    model = model_of(**brownian(**UNEVEN), proposal=lambda x, y: pm.Normal.dist((x + y) / 2, 0.7), observed=Y)
    oracles.assert_unbiased(estimates(model, filter=name), dense(TIMES, Y)[0])


@pytest.mark.parametrize("name", ["exact", "bootstrap", "twisted"])
def test_states_at_one_time_are_one_state(name):
    # A Student t that is all but normal has no exact smoother, so particles draw the paths.
    hidden = {} if name == "exact" else {"observation": lambda x: pm.StudentT.dist(1e8, mu=x, sigma=SD)}
    model = model_of(**brownian(**UNEVEN, **hidden), observed=Y, filter=name)
    loglik, mean, variance = dense(TIMES, Y)
    paths = smc.sample_states(trace_of(400), model=model, random_seed=1).states["y_state"].values[0]
    np.testing.assert_allclose(paths[:, 1], paths[:, 3], atol=1e-7)
    assert_moments(paths, mean, variance)
    if name == "exact":
        assert exact(model) == pytest.approx(loglik) == data_logp(model)


def test_counts_and_finite_states_stand_still():
    times, y, P = [0, 1, 1, 2], [2, 4, 1, 3], np.array([[0.9, 0.1], [0.3, 0.7]])
    queue = model_of(
        initial=3,
        transition=lambda n: pm.Binomial.dist(n, 0.6) + pm.Poisson.dist(1.5),
        observation=lambda n: pm.Poisson.dist(n + 0.5),
        **{"observed": y, "times": times, "t0": 0},
    )
    chain = model_of(
        smc.HiddenMarkov, P, lambda k: pm.Poisson.dist(k + 0.5), [0.2, 0.8], observed=y, times=times, t0=0
    )

    def forward(start, move):
        seen = stats.poisson.pmf(np.c_[y], np.arange(len(start)) + 0.5)
        return np.log((start * seen[0]) @ move @ (seen[1] * seen[2] * (move @ seen[3])))

    n = np.arange(30)
    move = stats.binom.pmf(n, n[:, None], 0.6) @ stats.poisson.pmf(n - n[:, None], 1.5)
    for name in ("bootstrap", "tilted"):
        oracles.assert_unbiased(estimates(queue, filter=name), forward(n == 3, move))
    expected = pytest.approx(forward(np.array([0.2, 0.8]), P))
    assert exact(chain) == data_logp(chain) == expected and learner(chain).log_evidence == expected


def test_a_log_normal_state_stands_still_under_the_twisted_filter():
    growth = {
        "initial": pm.LogNormal.dist(0, 1),
        "transition": lambda x, dt: x * pt.exp(pm.Normal.dist(0, pt.sqrt(dt))),
        "observation": lambda x: pm.Normal.dist(pt.log(x), SD),
    }
    oracles.assert_unbiased(
        estimates(model_of(**growth, **UNEVEN, observed=Y), filter="twisted"), dense(TIMES, Y)[0]
    )


def test_rows_that_are_steps_may_begin_at_the_start():
    model = model_of(**brownian(), observed=Y[:2], t0=1, filter="exact")
    assert exact(model) == pytest.approx(dense([1, 2], Y[:2], 1)[0])
    assert learner(model).update(Y[2:]).log_evidence == pytest.approx(dense(np.arange(1, 8), Y, 1)[0])


def test_a_learner_takes_more_substeps_and_replicates_when_they_come(tmp_path):
    y = pd.Series(Y, pd.Index(TIMES + 1, name="day"))
    model = model_of(**brownian(), observed=y[:1], times="index", t0=0.5, max_dt=0.5, filter="exact")
    learner(model).update(y[1:5]).save(tmp_path / "learner.nc")
    streamed = smc.SMC2.load(tmp_path / "learner.nc", model, cores=1).update(y[5:6]).update(y[6:])
    assert streamed.log_evidence == pytest.approx(dense(TIMES + 1, Y, 0.5)[0])
    with pytest.raises(ValueError, match="do not follow the last one"):
        learner(model).update(y[:1])


def test_each_gap_takes_the_fewest_substeps_that_are_short_enough():
    model = model_of(
        initial={"moves": 0.0, "starts": 0.0, "length": 0.0},
        transition=lambda x, dt, time: {"moves": x["moves"] + 1, "starts": x["starts"] + time, "length": dt},
        observation=lambda x, time: pm.Normal.dist(
            pt.stack([x["moves"], x["starts"], x["length"], time]), 1e-9
        ),
        accumulate=["moves", "starts"],
        **{
            "times": [0.1 + 0.2, 0.35, 0.6],
            "t0": 0,
            "max_dt": 0.1,
            "observed": np.zeros((3, 4)),
            "filter": "exact",
        },
    )
    expected = [[3, 0.3, 0.1, 0.3], [1, 0.3, 0.05, 0.35], [3, 1.3, 0.25 / 3, 0.6]]
    np.testing.assert_allclose(draw(model["y"]), expected, atol=1e-7)
    clock = random_walk(transition=lambda x, time: x + time, initial=0.0)
    model = model_of(**clock, accumulate=[0], observed=[0, 0], times=[1, 2], max_dt=1, filter="exact")
    for states in forecasts(model, 2, times=[5, 5.5]):
        np.testing.assert_allclose(states, [2 + 3 + 4, 5])


OWN_TIMES, OWN_Y = {"a": [1.0, 2.5, 3], "b": [4.0, 6]}, {"a": [0.1, 0.7, 0.4], "b": [-1.0, -0.2]}
OWN_T0 = {"b": 4.0, "a": 0.5}
AS_SERIES = {key: pd.Series(OWN_Y[key], pd.Index(times, name="day")) for key, times in OWN_TIMES.items()}


def dated(days):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")


@pytest.mark.parametrize(
    "arguments",
    [
        {"observed": OWN_Y, "times": dict(reversed(OWN_TIMES.items())), "t0": OWN_T0},
        {"observed": list(OWN_Y.values()), "times": np.array([[1, 2.5, 3], [4, 6, NAN]]), "t0": [0.5, 4]},
        {"observed": AS_SERIES, "times": OWN_TIMES, "t0": pd.Series(OWN_T0)},
        {"observed": pd.concat(AS_SERIES), "times": "index", "t0": OWN_T0},
        {
            "observed": OWN_Y,
            "times": {key: dated(times) for key, times in OWN_TIMES.items()},
            "t0": {key: dated(start) for key, start in OWN_T0.items()},
        },
        {
            "observed": {key: y.set_axis(dated(y.index)) for key, y in AS_SERIES.items()},
            "times": "index",
            "t0": {key: dated(start) for key, start in OWN_T0.items()},
        },
    ],
)
def test_each_series_has_its_own_start_and_times(arguments):
    model = model_of(**brownian(), **arguments, substeps=2, filter="exact")
    expected = sum(dense(OWN_TIMES[key], OWN_Y[key], OWN_T0[key])[0] for key in OWN_Y)
    assert exact(model) == pytest.approx(expected) == learner(model).log_evidence
    assert data_logp(model) == pytest.approx(expected)
    oracles.assert_unbiased(estimates(model, filter="adapted"), expected)


def test_series_with_their_own_times_go_on(tmp_path):
    own = {"observed": OWN_Y, "times": OWN_TIMES, "t0": OWN_T0, "filter": "exact"}
    clock = model_of(**random_walk(initial=lambda time: time, transition=lambda x, dt: x + dt), **own)
    for times, expected in [
        (None, [[3.5, 4], [8, 10]]),
        ([7, 9], [[7, 9]] * 2),
        ({"b": [7, 8], "a": [4, 6]}, [[4, 6], [7, 8]]),
    ]:
        np.testing.assert_allclose(forecasts(clock, 2, times=times), [expected] * 2)
    model = model_of(**brownian(), **own)
    learner(model).update({"a": 0.2, "b": NAN}, times={"a": 5, "b": NAN}).save(tmp_path / "learner.nc")
    streamed = smc.SMC2.load(tmp_path / "learner.nc", model, cores=1).update([0.3, 0.5], times=[5.5, 7])
    a = dense([1, 2.5, 3, 5, 5.5], [*OWN_Y["a"], 0.2, 0.3], 0.5)
    assert streamed.log_evidence == pytest.approx(a[0] + dense([4, 6, 7], [*OWN_Y["b"], 0.5], 4)[0])


def test_replicates_of_a_panel_in_long_form():
    days = pd.Index(TIMES, name="day")
    long = pd.concat({"a": pd.Series(Y, days), "b": pd.Series(Y, days)[3:6]})
    dose = pd.Series(0.0, days.unique())
    dosed = brownian(observation=lambda x, dose: pm.Normal.dist(x + dose, SD))
    model = model_of(**dosed, observed=long, times="index", t0=0, covariates={"dose": dose})
    assert exact(model) == pytest.approx(dense(TIMES, Y)[0] + dense(TIMES[3:6], Y[3:6])[0])


KNOTS, LEVELS = np.array([0.0, 0.75, 2, 9]), np.array([1.0, -2, 0.5, 4])


def forced(forcing, observed=(0.3, NAN, 1.0), **options):
    """Each function reads the forcing, and the state integrates it by Euler's rule."""
    return smc.StateSpace(
        "y",
        initial=lambda u, push: pm.Normal.dist(u + push, 1),
        transition=lambda x, u, dt: pm.Normal.dist(x + u * dt, pt.sqrt(dt)),
        observation=lambda x, u, push: pm.Normal.dist(x - u * push, SD),
        covariates={"u": forcing, "push": [1.0, 2, 3]},
        observed=list(observed),
        **{"times": [1.0, 2, 2.5], "t0": 0.25, "max_dt": 0.5} | options,
    )


def forced_means(method, levels=LEVELS):
    """Of the observations, at the model's three rows and at time 4."""

    def u(time):
        return (
            np.interp(time, KNOTS, levels)
            if method == "linear"
            else levels[KNOTS.searchsorted(time, "right") - 1]
        )

    starts = np.array([0.25, 0.625, 1, 1.5, 2, 2.5, 3, 3.5, 4])
    states = (u(0.25) + 1 + np.cumsum(u(starts[:-1]) * np.diff(starts)))[[1, 3, 4, 7]]
    return states - u(np.array([1, 2, 2.5, 4])) * [1, 2, 3, 4]


@pytest.mark.parametrize("method", ["linear", "previous"])
@pytest.mark.parametrize("is_free", [False, True])
def test_a_forcing_is_read_at_each_functions_own_time(method, is_free):
    means, residuals, point = (
        forced_means(method),
        np.array([0.3, NAN, 1.0, 2.0]),
        {"b": 1.0} if is_free else {},
    )
    with pm.Model() as model:
        levels = LEVELS * (pm.Normal("b", 1, 1e-6) if is_free else 1)
        forced(smc.Forcing(KNOTS, levels, method), (means + residuals)[:3], filter="exact")
    expected, mean, variance = dense([1, 2, 2.5, 4], [*residuals[:3], NAN], 0.25)
    assert exact(model, **point) == pytest.approx(expected) == data_logp(model, **point)
    for name in ("bootstrap", "twisted"):
        oracles.assert_unbiased(estimates(model, point, filter=name), expected)
    later = {"covariates": {"push": [4.0]}, "times": [4]}
    trace, streamed = (
        smc.forecast(trace_of(500, **point), 1, model=model, random_seed=1, **later),
        learner(model, draws=512),
    )
    for tree in (trace, streamed.forecast(1, **later)):
        assert_moments(tree.predictions["y"].values.reshape(-1, 1), (means + mean)[3:], variance[3:] + SD**2)
    total = dense([1, 2, 2.5, 4], residuals, 0.25)[0]
    assert streamed.update(means[3] + 2, **later).log_evidence == pytest.approx(total, abs=1e-3)


def test_pmh_learns_the_values_of_a_forcing():
    with pm.Model():
        forced(smc.Forcing(KNOTS, LEVELS * pm.Normal("b")), filter="adapted")
        trace = pm.sample(
            400, chains=1, cores=1, random_seed=1, progressbar=False, compute_convergence_checks=False
        )
    grid = np.linspace(-5, 5, 201)
    logliks = [
        dense([1, 2, 2.5], [0.3, NAN, 1] - forced_means("linear", LEVELS * b)[:3], 0.25)[0] for b in grid
    ]
    weights = np.exp(logliks) * stats.norm.pdf(grid)
    mean = np.average(grid, weights=weights)
    error = float(trace.posterior["b"].azstats.mcse())
    assert abs(trace.posterior["b"].mean() - mean) < 4 * error < 0.15


def test_a_forcing_for_each_series_on_dates_goes_on_or_is_replaced():
    knots = dated([0, 10])
    levels = pd.DataFrame({"b": [0.0, 100], "a": [0.0, 10]}, knots)
    model = model_of(
        **random_walk(transition=lambda x, u: u + 0 * x),
        covariates={"u": smc.Forcing(knots, levels)},
        observed=OWN_Y,
        times={key: dated(times) for key, times in OWN_TIMES.items()},
        t0=dated(0.5),
        filter="exact",
    )
    np.testing.assert_allclose(forecasts(model, 2), [[[3, 3.5], [60, 80]]] * 2)
    with pytest.raises(
        ValueError, match="'u' runs from 2024-01-01 to 2024-01-11, but is read up to 2 time units after"
    ):
        forecasts(model, 3)
    longer = smc.Forcing(dated([0, 10, 20]), pd.DataFrame({"a": [0.0, 10, 0], "b": [0.0, 100, 0]}))
    np.testing.assert_allclose(forecasts(model, 4, covariates={"u": longer})[1][1], [60, 80, 100, 80])
    np.testing.assert_allclose(*forecasts(model, 4, covariates={"u": longer}))
    learner(model).update([0.0, 0.0], {"u": longer}, times=dated([15, 15])).update(
        [0.0, 0], times=dated([16, 17])
    )
    with pytest.raises(ValueError, match="changes rows that were taken in"):
        learner(model).update([0.0, 0.0], {"u": smc.Forcing(knots, 2 * levels)}, times=dated([7, 7]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            lambda: {"covariates": {"u": smc.Forcing([1, 9], [0, 1])}},
            "'u' runs from 1 to 9.* 1 time units before",
        ),
        (lambda: {"covariates": {"u": smc.Forcing([0, 1.5], [0, 1], "previous")}}, "0.5 time units after"),
        (lambda: {"covariates": {"u": smc.Forcing(dated([0, 9]), [0, 1])}}, "are numbers, but .* are dates"),
        (lambda: {"covariates": {"u": smc.Forcing([9, 0], [0, 1])}}, "not in order"),
        (lambda: {"covariates": {"u": smc.Forcing([0, 9], [0, NAN])}}, "missing at row 1"),
        (
            lambda: {"covariates": {"u": smc.Forcing([0, 9], [0, 1, 2])}},
            r"2 times and values of shape \(3,\)",
        ),
        (lambda: {"covariates": {"u": smc.Forcing([0, 9], [0, 1], "cubic")}}, "method='cubic'"),
        (lambda: {"covariates": {"u": smc.Forcing(pt.arange(2), [0, 1])}}, "`times` are fixed"),
        (lambda: {"max_dt": 0}, "max_dt=0"),
        (lambda: {"max_dt": 0.1, "substeps": 2}, "Give one of them"),
        (lambda: {"max_dt": 1e-12, "times": [1, 2]}, "limit"),
        (lambda: {"t0": [0, 1]}, "no panel of series"),
        (
            lambda: {"t0": [0, 2], "observed": {"a": [1, 2], "b": [1, 2]}},
            "row 0 of series 1, which is before its t0",
        ),
        (
            lambda: {"times": [[1, 2], [1]], "observed": {"a": [1, 2], "b": [1, 2]}},
            "row 1 of series 1, which has no time",
        ),
        (
            lambda: {"times": [1, 1], "observation": lambda x, dt: pm.Poisson.dist(dt)},
            "no time has passed at row 1",
        ),
    ],
)
def test_bad_clocks_are_refused_when_the_model_is_built(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model_of(**random_walk(observed=[1, 2]) | arguments())

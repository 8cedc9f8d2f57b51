"""Fitting, `forecast`, `SMC2.update` and `SMC2.forecast` believe the same labels."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pmc_smc as smc
from tests import oracles
from tests.analysis.references import trace_of
from tests.building import estimates, exact, model_of, random_walk

DAYS = pd.date_range("2024-01-01", periods=7)
RAIN = pd.DataFrame({"north": [1.0, 2, 3, 4, 10, 20, 30], "east": [0.0, 1, 0, 1, -5, -6, -7]}, DAYS)
EFFECT, NOISE = np.array([2.0, -1.0]), 1e-3


def echo(signal, **arguments):
    """A series that repeats a function of its covariate `u`, so that any misreading shows."""
    return smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x, u: signal(u) + 0 * x,
        observation=lambda x: pm.Normal.dist(x, NOISE),
        filter="exact",
        **arguments,
    )


def build(kind):
    """The model of the first four days, its covariate's name, and the series over all the days."""
    y = RAIN if "panel" in kind else RAIN @ EFFECT
    with pm.Model(coords={"day": DAYS[:4], "site": RAIN.columns}) as model:
        data = pm.Data("X", RAIN[:4], dims=("day", "site"))
        signal, u = {
            "panel": (lambda u: u, RAIN[["east", "north"]][::-1]),
            "panel of pm.Data": (lambda u: u, data),
            "design": (lambda u: u @ EFFECT, RAIN),
            "design of pm.Data": (lambda u: u @ EFFECT, data),
            "product": (lambda u: u, data @ EFFECT),
        }[kind]
        echo(signal, covariates={"u": u}, observed=y[:4])
    return model, "X" if "Data" in kind or kind == "product" else "u", y


def learner(model):
    return smc.SMC2(model, cores=1, random_seed=1, progressbar=False)


def forecasts(model, steps, **options):
    """What each of the two ways to forecast gives."""
    trees = (
        lambda: smc.forecast(trace_of(2), steps, model=model, progressbar=False, **options),
        lambda: learner(model).forecast(steps, **options),
    )
    return [lambda tree=tree: tree().predictions["y_state"].isel(chain=0, draw=0) for tree in trees]


def perfect_fit(n_values):
    return pytest.approx(n_values * stats.norm.logpdf(0, 0, NOISE))


KINDS = ["panel", "panel of pm.Data", "design", "design of pm.Data", "product"]
SHUFFLED = RAIN[["east", "north"]][::-1]


@pytest.mark.parametrize("kind", KINDS)
def test_new_covariates_are_matched_by_row_and_column(kind):
    model, name, y = build(kind)
    assert exact(model) == perfect_fit(y[:4].size)
    as_polars = pl.DataFrame({"east": SHUFFLED.east.tolist(), "on": list(DAYS.date[::-1])}).with_columns(
        north=np.array(SHUFFLED.north)
    )
    for table in (SHUFFLED, dict(SHUFFLED.items()), xr.DataArray(SHUFFLED).T, as_polars):
        for forecast in forecasts(model, 3, covariates={name: table}):
            np.testing.assert_allclose(forecast(), y[4:].T)
        assert learner(model).update(y[4:], {name: table}).log_evidence == perfect_fit(y.size)
    one_by_one = learner(model).update(y.iloc[4], {name: SHUFFLED.loc[DAYS[4]]})
    assert one_by_one.log_evidence == perfect_fit(y[:5].size)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (RAIN[:3], "no row for 2024-01-05"),
        (RAIN[4:].shift(365, freq="D"), "no row for 2024-01-05"),
        (RAIN[4:].set_axis(["a", "east"], axis=1), r"lacks \['north'\]"),
        (RAIN.reset_index(drop=True), "3 new rows but .* has 7"),
    ],
)
def test_new_covariates_with_other_labels_are_refused(kind, table, message):
    model, name, y = build(kind)
    for read in (
        *forecasts(model, 3, covariates={name: table}),
        lambda: learner(model).update(y[4:], {name: table}),
    ):
        with pytest.raises(ValueError, match=message):
            read()


@pytest.mark.parametrize("dims", [("obs", "site"), ("obs", "month")])
@pytest.mark.parametrize("is_product", [False, True])
@pytest.mark.parametrize("rows", [DAYS[:4], list("abcd")])
def test_the_dims_of_data_match_its_new_rows_when_the_series_has_no_labels(dims, is_product, rows):
    with pm.Model(coords=dict(zip(dims, (rows, RAIN.columns), strict=True))) as model:
        data, y = pm.Data("X", RAIN[:4].to_numpy(), dims=dims), (RAIN @ EFFECT).to_numpy()
        signal, u = (lambda u: u, data @ EFFECT) if is_product else (lambda u: u @ EFFECT, data)
        echo(signal, covariates={"u": u}, observed=pm.Data("data", y[:4], dims="obs"))
    assert "y" not in model.named_vars_to_dims
    table = SHUFFLED if isinstance(rows, pd.Index) else SHUFFLED[2::-1]
    for forecast in forecasts(model, 3, covariates={"X": table}):
        np.testing.assert_allclose(forecast(), y[4:])


def test_a_square_array_is_not_guessed_at():
    for forecast in forecasts(build("panel")[0], 2, covariates={"u": RAIN[4:6].to_numpy()}):
        with pytest.raises(ValueError, match="unclear which axis is time"):
            forecast()
    for forecast in forecasts(build("panel of pm.Data")[0], 2, covariates={"X": RAIN[4:6].to_numpy()}):
        np.testing.assert_allclose(forecast(), RAIN[4:6].T)


@pytest.mark.parametrize("coords", [{"site": ["east", "north"]}, {"day": DAYS[:4][::-1]}, {"day": DAYS[1:5]}])
def test_the_dims_of_data_must_agree_with_the_observations(coords):
    with pm.Model(coords={"day": DAYS[:4], "site": RAIN.columns} | coords):
        data = pm.Data("X", RAIN[:4].to_numpy(), dims=("day", "site"))
        with pytest.raises(ValueError, match="'X', in covariate 'u', has"):
            echo(lambda u: u, covariates={"u": 2 * data}, observed=RAIN[:4])


def test_series_are_matched_to_the_coords_of_unlabelled_data():
    with pm.Model(coords={"site": RAIN.columns, "day": DAYS}) as model:
        echo(lambda u: u, covariates={"u": SHUFFLED}, observed=RAIN.to_numpy().T, dims=("site", "day"))
    assert exact(model) == perfect_fit(RAIN.size)
    with pm.Model(), pytest.raises(ValueError, match=r"lacks \['north', 'east'\]"):
        echo(lambda u: u, covariates={"u": RAIN.add_prefix("rain_")}, observed=RAIN)


def test_the_keys_of_an_observation_pick_the_columns_of_a_panel():
    parts = random_walk(
        transition=lambda x: x, observation=lambda x: {"a": pm.Normal.dist(x), "b": pm.Normal.dist(x + 5)}
    )
    frame = pd.DataFrame({"b": [5.0] * 3, "a": [0.0] * 3})
    model = model_of(**parts, observed={"north": frame, "east": frame}, filter="exact")
    assert exact(model) == pytest.approx(12 * stats.norm.logpdf(0))


@pytest.mark.parametrize("compute", [pt.cumsum, lambda rain: rain - rain.mean()])
def test_data_whose_rows_are_mixed_cannot_be_continued(compute):
    with pm.Model() as model:
        echo(lambda u: u, covariates={"u": compute(pm.Data("X", RAIN.north[:4]))}, observed=np.ones(4))
    for forecast in forecasts(model, 3, covariates={"X": RAIN.north[4:]}):
        with pytest.raises(ValueError, match="not computed from the same row"):
            forecast()


def test_a_fraction_is_not_cut_down_to_the_type_of_the_data():
    with pm.Model() as model:
        echo(lambda u: u, covariates={"u": 2.0 * pm.Data("X", [1, 2, 3])}, observed=[2, 4, 6])
    for forecast in forecasts(model, 1, covariates={"X": [0.25]}):
        np.testing.assert_allclose(forecast(), [0.5])


def clock(observed, **options):
    """The state is the time that has passed."""
    return model_of(
        **random_walk(transition=lambda x, dt: x + dt), observed=observed, filter="exact", **options
    )


@pytest.mark.parametrize("times", [None, "index"])
@pytest.mark.parametrize(
    ("freq", "start", "step"), [("D", "2023-10-31", 1), ("h", "2023-11-04 20:00", 1 / 24)]
)
def test_labels_keep_their_zone_when_the_clocks_go_back(freq, start, step, times, tmp_path):
    index = pd.date_range(start, periods=9, freq=freq, tz="America/New_York")
    y, step = pd.Series(0.0, index), step if times else 1
    model = clock(y[:4], times=times)
    for forecast in forecasts(model, 5):
        states = forecast()
        assert list(states.indexes["y_time"]) == list(index[4:].tz_localize(None))
        assert states["y_time"].attrs["time_zone"] == "America/New_York"
        np.testing.assert_allclose(states, step * np.arange(5, 10))
        states.to_netcdf(tmp_path / "states.nc")
    streamed = learner(model)
    for row in range(4, 9):
        streamed.update(y[row : row + 1].tz_convert("UTC")).save(tmp_path / "learner.nc")
        streamed = smc.SMC2.load(tmp_path / "learner.nc", model, cores=1)
    xr.testing.assert_identical(streamed.idata, learner(clock(y, times=times)).idata)
    smc.forecast(smc.sample_states(trace_of(2), model=(whole := clock(y))), 2, model=whole).to_netcdf(
        tmp_path / "trace.nc"
    )


def test_dates_in_times_serve_the_new_rows_of_unlabelled_data():
    model = clock(pl.Series([1.0, 2, 4]), times=pl.Series(list(DAYS.date[[0, 1, 3]])))
    for forecast in forecasts(model, 2, times=DAYS[[4, 6]]):
        np.testing.assert_allclose(forecast(), [5, 7])
    with pytest.raises(ValueError, match="irregular times"):
        learner(model).update(pd.Series([5.0, 6.0], range(3, 5)))


def test_the_default_start_follows_swapped_times():
    with pm.Model() as model:
        drift = random_walk(transition=lambda x, dt: x + dt)
        smc.StateSpace("y", **drift, times=pm.Data("times", [1.0, 2, 4]), observed=[1.0, 2, 4])
        pm.set_data({"times": [101.0, 102, 104]})
    assert exact(model) == pytest.approx(3 * stats.norm.logpdf(0))


def survey(positive, tested, **changes):
    arguments = {
        "initial": -1.0,
        "transition": lambda x: pm.Normal.dist(x, 0.4),
        "observation": lambda x, n: pm.Binomial.dist(n, pt.sigmoid(x)),
    }
    return model_of(**arguments | changes, covariates={"n": tested}, observed=positive)


def test_a_covariate_may_be_blank_where_nothing_reads_it():
    positive, tested = [6, np.nan, 15], [40, np.nan, 55]
    expected = oracles.quadrature(
        positive,
        np.linspace(-6, 4, 400),
        -1.0,
        lambda new, old: stats.norm.pdf(new, old, 0.4),
        lambda y, x, _: stats.binom.pmf(y, 40 if y == 6 else 55, special.expit(x)),
    ).loglik
    assert expected == pytest.approx(-5.989, abs=1e-3)
    for name in ("bootstrap", "twisted"):
        oracles.assert_unbiased(estimates(survey(positive, tested), filter=name), expected)
    streamed = learner(survey([6], [40])).update(None, {"n": None}).update(15, {"n": 55})
    assert abs(streamed.log_evidence - expected) < 4 * streamed.log_evidence_error
    for read in (
        lambda: survey([6, 7, 15], tested),
        lambda: survey(positive, tested, transition=lambda x, n: pm.Normal.dist(x, 1 / n)),
        lambda: streamed.forecast(2, covariates={"n": [40, None]}),
    ):
        with pytest.raises(ValueError, match="'n' is missing at row 1"):
            read()


def test_each_component_needs_only_its_own_covariate():
    def model(y):
        parts = random_walk(observation=lambda x, sd: pm.Normal.dist(x, sd))
        return model_of(**parts, covariates={"sd": [[1, np.nan], [np.nan, 2]]}, observed=y, dims=("t", "c"))

    joint = stats.multivariate_normal(cov=[[2, 1], [1, 6]]).logpdf([0.5, 3])
    assert exact(model([[0.5, np.nan], [np.nan, 3]])) == pytest.approx(joint)
    with pytest.raises(ValueError, match="'sd' is missing at row 0, column 1"):
        model([[0.5, 1], [np.nan, 3]])

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pmc_smc as smc
from pmc_smc.online.approximate.liu_west import LiuWest
from pmc_smc.online.workers import Workers
from tests.building import model_of, random_walk
from tests.online.grids import ar1_model, ar1_series, learner

Y = ar1_series(60)
DATED = pd.Series(Y, pd.date_range("2024-01-01", periods=60))


@pytest.mark.parametrize(
    ("filter", "options"),
    [("bootstrap", {"n_particles": 2}), ("exact", {}), ("adapted", {"method": "liu-west"})],
)
def test_batches_and_threads_do_not_change_a_bit(filter, options, monkeypatch):
    monkeypatch.setattr(LiuWest, "exact_rows", 8)
    whole = learner(ar1_model(Y, filter=filter), cores=3, **options)
    pieces = learner(ar1_model(Y[:1], filter=filter), **options)
    for value in Y[1:50]:
        pieces.update(value)
    pieces.forecast(3)
    pieces.update(list(Y[50:55])).update([]).update(pd.Series(Y[55:]))
    xr.testing.assert_identical(pieces.idata, whole.idata)
    assert learner(ar1_model(Y, filter=filter), random_seed=2, **options).log_evidence != whole.log_evidence


def test_labels_carry_on():
    fitted = learner(ar1_model(DATED[:10]), draws=64).update(DATED[10:20]).update(Y[20]).update(None)
    assert fitted.history.indexes["y_time"].equals(DATED.index[:22])
    assert fitted.forecast(2).predictions.indexes["y_time"].equals(DATED.index[22:24])
    with pytest.raises(ValueError, match="do not follow the last one, 2024-01-22"):
        fitted.update(DATED[21:23])
    with pytest.raises(ValueError, match=r"jumps from row 21 \(2024-01-22\).*rows of NaN"):
        fitted.update(DATED[30:31])


def test_dates_as_irregular_times():
    y = DATED.iloc[[0, 1, 4, 5, 9, 20, 21]]
    arguments = random_walk(transition=lambda x, dt: pm.Normal.dist(x, dt**0.5))
    whole, first = (
        model_of(**arguments, observed=rows, times="index", t0="2023-12-30") for rows in (y, y[:3])
    )
    pieces = learner(first).update(y[3:6]).update(y.iloc[6], times=y.index[6])
    xr.testing.assert_identical(pieces.idata, learner(whole).idata)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([0.1, np.inf], "inf"),
        ([0.1, "rain"], "rain"),
        (np.zeros((3, 2)), "one row has shape"),
        ([0.1, 0.2, 1e200], r"No particle can explain the observation at row 22 \(t = 23\)"),
    ],
)
def test_a_failed_update_changes_nothing(bad, message):
    fitted = learner(ar1_model(Y[:20]), draws=64)
    with pytest.raises((ValueError, TypeError), match=message):
        fitted.update(bad)
    xr.testing.assert_identical(fitted.update(Y[20:]).idata, learner(ar1_model(Y), draws=64).idata)


def test_an_interrupted_update_changes_nothing(monkeypatch):
    fitted, run, calls = learner(ar1_model(Y[:3]), draws=64), Workers.run, []

    def interrupt_a_move(workers, batch):
        calls.append(batch.filters is None)
        if sum(calls) == 2:
            raise KeyboardInterrupt
        return run(workers, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Workers, "run", interrupt_a_move)
        fitted.update(Y[3:][::-1])
    xr.testing.assert_identical(fitted.update(Y[3:]).idata, learner(ar1_model(Y), draws=64).idata)


@pytest.mark.parametrize("options", [{"method": "pmh"}, {"draws": 10}, {"n_particles": 0}, {"cores": 0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        learner(ar1_model(Y), **options)


def test_the_plot_shows_the_history():
    import matplotlib.pyplot as plt

    fitted = learner(ar1_model(DATED), draws=64)
    plot = smc.plot_history(fitted.idata, ci_prob=0.5, backend="matplotlib")
    np.testing.assert_array_equal(plot.viz["mean"]["phi"].item().get_ydata(), fitted.history["mean"]["phi"])
    band = plot.viz["credible_interval"]["phi"].item().get_paths()[0].vertices[:, 1]
    quartiles = fitted.history["quantiles"]["phi"].sel(quantile=[0.25, 0.75]).values
    assert (band.min(), band.max()) == pytest.approx((quartiles.min(), quartiles.max()))
    plt.close("all")
    with pytest.raises(ValueError, match="outside what the history holds"):
        smc.plot_history(fitted, ci_prob=0.999)


def test_parameters_may_be_named_like_the_axes_of_the_history(tmp_path):
    with pm.Model() as model:
        time, quantile, member = (pm.Uniform(name, 0.2, 1) for name in ("time", "quantile", "member"))
        smc.LGSS("y", time, quantile, member, observed=Y[:10])
    fitted = learner(model, draws=64)
    fitted.save(tmp_path / "learner.nc")
    idata = smc.SMC2.load(tmp_path / "learner.nc", model).idata
    assert idata.identical(fitted.idata)
    for name in ("time", "quantile", "member"):
        assert idata.history["quantiles"][name].dims == ("y_time", "y_quantile")
        assert abs(idata.history["mean"][name][-1] - idata.posterior[name].mean()) < 0.05
    assert len(smc.plot_history(idata, backend="none").viz["plot"]) == 3

import os
from pathlib import Path

import h5netcdf
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pmc_smc as smc
from tests.building import model_of
from tests.online.grids import ar1_model, ar1_series, exact_ar1, learner

Y = ar1_series(60)


@pytest.fixture
def saved(tmp_path):
    learner(ar1_model(Y[:20]), draws=64).save(path := tmp_path / "learner.nc")
    return path


@pytest.mark.parametrize(
    ("first", "model_options", "options"),
    [
        (pd.Series(Y[:20], pd.date_range("2024", periods=20)), {"filter": "bootstrap"}, {"n_particles": 2}),
        (pd.Series(Y[:20], list("abcdefghijklmnopqrst")), {"filter": "exact"}, {}),
        (ar1_series(130), {}, {"method": "liu-west"}),
        (None, {"steps": 1}, {}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, first, model_options, options):
    unbroken = learner(ar1_model(first, **model_options), draws=128, **options)
    unbroken.save(tmp_path / "learner.nc")
    resumed = smc.SMC2.load(str(tmp_path / "learner.nc"), ar1_model(first, **model_options))
    xr.testing.assert_identical(resumed.update(Y).forecast(2), unbroken.update(Y).forecast(2))


def test_version_1_still_opens():
    resumed = smc.SMC2.load(Path(__file__).with_name("checkpoint_v1.nc"), ar1_model(Y[:20]))
    assert resumed.n_observations == 20
    exact_ar1(Y).check(resumed.update(Y[20:]), [20, 60])


def test_a_deterministic_may_be_added_later(saved):
    with ar1_model(Y[:5]) as model:
        pm.Deterministic("memory", 1 / (1 - model["phi"]))
    memory = smc.SMC2.load(saved, model).update(Y[20]).history["mean"]["memory"]
    assert list(np.isfinite(memory)) == [False] * 20 + [True]


@pytest.mark.parametrize(
    ("model", "difference"),
    [
        (lambda: model_of(smc.LGSS, 0.5, 1.0, 0.5, observed=Y), "variables"),
        (lambda: ar1_model(Y, low=0), "prior|transition"),
        (lambda: ar1_model(Y, sigma_e=0.51), "observation"),
        (lambda: ar1_model(Y, sigma_v=1.01), "transition"),
        (lambda: ar1_model(Y, x0=0.1), "initial distribution"),
        (lambda: ar1_model(Y[::-1]), "observed data"),
    ],
)
def test_another_model_is_refused(saved, model, difference):
    with pytest.raises(ValueError, match=f"another model, which differs in its ({difference})"):
        smc.SMC2.load(saved, model())


def test_bad_files_are_refused(saved):
    model, content = ar1_model(Y), saved.read_bytes()
    flipped = content.replace(Y[7].tobytes(), Y[8].tobytes())
    for damaged in (b"", content[:100], content[: len(content) // 2], content[:-1], flipped):
        saved.write_bytes(damaged)
        with pytest.raises(ValueError, match="cut short, damaged"):
            smc.SMC2.load(saved, model)
    saved.write_bytes(content)
    with h5netcdf.File(saved, "a") as file:
        file.attrs["version"] = 99
    with pytest.raises(ValueError, match="version 99, which is newer"):
        smc.SMC2.load(saved, model)
    xr.Dataset({"y": ("time", Y)}).to_netcdf(saved, engine="h5netcdf")
    with pytest.raises(ValueError, match="not a checkpoint"):
        smc.SMC2.load(saved, model)


def test_a_failed_write_keeps_the_old_file(saved, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    before, fitted = saved.read_bytes(), learner(ar1_model(Y), draws=64)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fitted.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]

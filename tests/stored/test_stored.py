"""What earlier releases stored must open whole and give right answers, if not the same random numbers."""

import tarfile
from pathlib import Path

import arviz as az
import numpy as np
import pytest
import xarray as xr

import pmc_smc as smc
from tests.stored.cases import CASES, CHECKPOINTS, DATES, TRACES

AHEAD = 2
STANDARD_ERRORS = 4.5  # Each test compares some dozens of numbers.


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name("835d7bb.tar.xz")) as archive:
        archive.extractall(folder)
    return folder


def assert_moments(draws, mean, variance, ess=None):
    """`draws` are (chain, draw, ...). Unless their `ess` is given, it is estimated as for a chain."""
    scores = (np.reshape(draws.values, (*draws.shape[:2], -1)) - np.ravel(mean)) / np.sqrt(np.ravel(variance))
    for values, expected in ((scores, 0), (scores**2, 1)):
        count = ess or az.ess(xr.DataArray(values, dims=("chain", "draw", "x")), method="mean")
        # A skewed sample that lacks its tail also understates its spread, so a normal's is the least allowed.
        spread = np.maximum(values.std(axis=(0, 1)), np.sqrt(1 + expected))
        errors = np.abs(values.mean(axis=(0, 1)) - expected) / (spread / np.sqrt(np.asarray(count)))
        np.testing.assert_array_less(errors, STANDARD_ERRORS)


@pytest.mark.parametrize("name", TRACES)
def test_a_stored_trace_gives_right_states_and_forecasts(stored, name):
    case, trace = CASES[name], xr.load_datatree(stored / f"{name}.trace.nc")
    model, n_rows, exact = case.model(), case.y.shape[-1], case.posterior(ahead=AHEAD)

    result = smc.sample_states(trace, model=model, random_seed=1, progressbar=False)
    covariates = case.future(n_rows, AHEAD)
    ahead = smc.forecast(trace, AHEAD, covariates=covariates, model=model, random_seed=2, progressbar=False)

    for group in trace.children:
        xr.testing.assert_equal(result[group], trace[group])
    rows = np.linspace(0, n_rows - 1, 20).round().astype(int)
    assert_moments(result.states["y_state"][..., rows], *(moment[:, rows] for moment in exact.states))
    assert_moments(ahead.predictions["y_state"], *(moment[:, n_rows:] for moment in exact.states))


def assert_learnt(learner, case):
    n_rows = learner.n_observations
    exact, history = case.posterior(n_rows, AHEAD), learner.history
    assert history["log_evidence"].size == n_rows
    assert learner.log_evidence_error < 0.25
    assert abs(learner.log_evidence - exact.log_evidence) < STANDARD_ERRORS * learner.log_evidence_error

    ess = float(history["ess"][-1]) / 4  # Copies among the members are taken to cut it to a quarter.
    result = learner.forecast(AHEAD, covariates=case.future(n_rows, AHEAD))
    assert_moments(result.posterior["phi"], *exact.phi, ess)
    assert_moments(result.states["y_state"], *(moment[:, n_rows - 1] for moment in exact.states), ess)
    assert_moments(result.predictions["y_state"], *(moment[:, n_rows:] for moment in exact.states), ess)


@pytest.mark.parametrize(("name", "n_rows"), CHECKPOINTS.items())
def test_a_stored_checkpoint_forecasts_and_learns_on(stored, name, n_rows):
    case, path = CASES[name], stored / f"{name}.checkpoint.nc"
    learner = smc.SMC2.load(path, case.model(n_rows), cores=1, progressbar=False)

    assert learner.n_observations == n_rows
    history = xr.load_datatree(path)["history"]
    for figure in ("log_evidence", "log_evidence_error", "ess", "n_particles", "sweeps", "acceptance_rate"):
        np.testing.assert_array_equal(learner.history[figure], history[figure])
    np.testing.assert_array_equal(learner.idata.observed_data["y"], case.y[..., :n_rows])
    assert_learnt(learner, case)

    later = case.y[..., n_rows:]
    assert_learnt(learner.update(later, case.future(n_rows, later.shape[-1])), case)
    if case.has_rain:
        assert list(learner.history["ess"].to_series().index) == list(DATES[:20])

import re

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pmc_smc as smc
from tests.analysis import references as ref
from tests.analysis.references import PHI, trace_of


def test_a_sound_fit_reports_its_figures(linear_fit):
    model, trace = linear_fit
    found, stats = smc.diagnose(trace, model=model, random_seed=0), trace.sample_stats
    assert found.acceptance_rate == pytest.approx(float(stats["pmh_acceptance_rate"].mean()))
    assert found.longest_rejection_run == stats["pmh_rejection_run"].max()
    assert found.autocorrelation_time.to_dict() == pytest.approx({"phi": 3000 / float(az.ess(trace)["phi"])})
    assert "Pass model=" in str(smc.diagnose(trace))


def test_noise_is_that_of_the_filter_and_a_quiet_one_gets_no_advice():
    model, point = ref.linear_model("adapted", n_particles=30, noise="independent"), {"phi": PHI}
    found = smc.diagnose(point, model=model, replicates=50, random_seed=0)
    direct = smc.estimate_loglik(point, model=model, replicates=600, random_seed=1).std()
    assert found.loglik_sd == pytest.approx(direct, rel=4 / np.sqrt(600))
    assert "No problems found" in str(found)
    assert smc.diagnose(point, model=ref.linear_model("exact")).loglik_sd == 0


@pytest.mark.filterwarnings("ignore:PMH's longest rejection run")
def test_a_noisy_chain_is_told_its_longest_run_and_a_count_that_would_do():
    y = pm.draw(smc.StochasticVolatility.dist(-1.0, 0.9, 0.4, steps=400), random_seed=1)
    with pm.Model() as model:
        smc.StochasticVolatility(
            "y", pm.Normal("mu"), 0.9, 0.4, observed=y, n_particles=10, filter="bootstrap"
        )
        trace = pm.sample(200, chains=1, random_seed=1, progressbar=False)
        (line,) = [line for line in smc.diagnose(trace, random_seed=0).advice if "too noisy" in line]
    assert f"longest rejection run was {int(trace.sample_stats['pmh_rejection_run'].max()):,}" in line
    advised = int(re.search(r"n_particles=(\d+)", line)[1])
    estimates = smc.estimate_loglik(
        {"mu": -1.0}, model=model, n_particles=advised, replicates=200, random_seed=0
    )
    assert 0.5 < estimates.std() < 1.5


@pytest.mark.parametrize("filter", ["bootstrap", "adapted", "twisted", "exact"])
def test_an_outlier_is_named_and_increments_sum_to_the_total(filter):
    y = pm.draw(smc.LGSS.dist(PHI, ref.SIGMA_V, ref.SIGMA_E, steps=100), random_seed=2)
    y[40] += 8 * ref.SIGMA_E * np.sign(y[40] - PHI * y[39])
    model = ref.linear_model(filter, pd.Series(y, pd.date_range("2024-01-01", periods=100)), n_particles=100)
    found = smc.diagnose({"phi": PHI}, model=model, random_seed=0)
    assert found.hard_rows.query("problem == 'outlier'")["time"].iloc[0] == pd.Timestamp("2024-02-10")
    assert "2024-02-10" in str(found)
    if filter == "bootstrap":
        assert found.hard_rows.query("problem == 'collapse'")["row"].iloc[0] == 40
    if filter in ("adapted", "exact"):
        runs = [smc.filter_states({"phi": PHI}, model=model, quantiles=(), random_seed=s) for s in range(40)]
        ratios = np.exp(np.array([run["loglik"].sum() for run in runs]) - ref.linear_reference(y=y).llf)
        ref.assert_mean(ratios, 1)


def test_an_impossible_observation_is_named():
    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial=20,
            transition=lambda x: pm.Binomial.dist(x, 0.9),
            observation=lambda x: pm.Binomial.dist(x, 0.5),
            observed=[9, 8, 25, 6],
        )
    found = smc.diagnose({}, model=model, draws=1, random_seed=0)
    assert found.hard_rows[["time", "problem", "size"]].values.tolist() == [[3, "impossible", 1.0]]
    assert "No particle can explain y at row 2 (t = 3)" in str(found)
    with pytest.warns(UserWarning, match="t = 3"):
        increments = smc.filter_states({}, model=model, random_seed=0)["loglik"].values
    assert np.isfinite(increments[:2]).all() and (increments[2:] == -np.inf).all()
    with pytest.raises(ValueError, match="t = 3"):
        smc.sample_states(trace_of(2), model=model)


def test_a_stuck_chain_gets_a_line_for_each_symptom():
    draws = np.repeat(np.random.default_rng(0).normal(size=(2, 5)), 100, axis=1)
    stats = {"pmh_acceptance_rate": 0.01, "pmh_rejection_run": 99, "pmh_iterations": 1}
    stats = {name: np.full(draws.shape, value) for name, value in stats.items()}
    report = str(smc.diagnose(az.from_dict({"posterior": {"phi": draws}, "sample_stats": stats})))
    assert all(words in report for words in ("stuck for 99", "Only 1.0%", "draws of phi are worth"))


def test_compare_posteriors_counts_standard_errors_and_leaves_out_seeds():
    rng = np.random.default_rng(0)
    a = trace_of(
        4000, same=rng.normal(size=(4000, 2)), moved=rng.normal(0.5, 2, 4000), y_seed=rng.random(4000)
    )
    b = trace_of(1000, same=rng.normal(size=(1000, 2)), moved=rng.normal(0, 2, 1000), y_seed=rng.random(1000))
    table = smc.compare_posteriors(a, b)
    assert list(table.index) == ["same[0]", "same[1]", "moved"]
    moved = table.loc["moved"]
    assert moved["mean_a"] == pytest.approx(float(a.posterior["moved"].mean()))
    assert moved["sd_b"] == pytest.approx(float(b.posterior["moved"].std(ddof=1)))
    errors = np.hypot(*(float(az.mcse(trace)["moved"]) for trace in (a, b)))
    assert moved["z"] == pytest.approx((moved["mean_a"] - moved["mean_b"]) / errors)
    with pytest.raises(ValueError, match="share"):
        smc.compare_posteriors(a, trace_of(10, other=1.0))

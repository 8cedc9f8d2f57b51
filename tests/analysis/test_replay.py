"""A seed is replayed only where it still gives the estimate that PMH held."""

import numpy as np
import pymc as pm
import pytest

import pmc_smc as smc
from pmc_smc.analysis.paths import Paths
from pmc_smc.filters.choice import Choice, Method
from pmc_smc.machine.particles.job import Noise
from tests.analysis import references as ref
from tests.analysis.references import PHI, assert_moments, weighted_seeds


@pytest.fixture
def redrawn(monkeypatch):
    """The numbers of the draws whose seeds were not used."""
    numbers, replay = [], Paths._replay

    def watched(*arguments):
        numbers.extend(stale := replay(*arguments))
        return stale

    monkeypatch.setattr(Paths, "_replay", watched)
    return numbers


def states(trace, model, **options):
    return smc.sample_states(trace, model=model, random_seed=1, progressbar=False, **options).states


@pytest.mark.parametrize("change", [{"resampling": "multinomial"}, {"n_particles": 3}])
def test_seeds_of_another_filter_give_right_paths_and_forecasts(change):
    trace, _ = weighted_seeds(ref.linear_model("bootstrap", n_particles=8), {"phi": PHI}, 1000)
    model, exact = ref.linear_model("bootstrap", **{"n_particles": 8} | change), ref.linear_reference(ahead=1)
    mean, variance = exact.smoothed_state[0], exact.smoothed_state_cov[0, 0]
    assert_moments(states(trace, model)["y_state"].values[0], mean[:-1], variance[:-1])
    following = smc.forecast(trace, 1, model=model, random_seed=1).predictions["y_state"].values[0]
    assert_moments(following, mean[-1], variance[-1])


def test_a_thinned_trace_is_replayed(linear_fit, redrawn):
    model, trace = linear_fit
    states(trace.isel(chain=[1], draw=slice(3, None, 50)), model)
    alone = trace.copy()
    alone["posterior"] = trace.posterior.isel(draw=[900, 4, 4, 77])
    states(alone, model)
    assert not redrawn


def test_a_trace_without_its_statistics_is_not_replayed(linear_fit, redrawn):
    model, trace = linear_fit
    states(trace.posterior.isel(draw=slice(10)), model)
    assert len(redrawn) == 20


@pytest.mark.parametrize(("n_wrong", "n_redrawn"), [(2, 2), (20, 200)])
def test_many_mismatches_discredit_the_draws_that_match(linear_fit, redrawn, n_wrong, n_redrawn):
    model, trace = linear_fit
    trace = trace.isel(draw=slice(100)).copy(deep=True)
    trace.sample_stats["pmh_loglik"].values[1, -n_wrong:] += 0.01
    states(trace, model)
    assert redrawn == list(range(200 - n_redrawn, 200))


def test_the_estimate_is_summed_over_series_and_variables(redrawn):
    options = {"filter": "bootstrap", "n_particles": 16}
    with pm.Model() as model:
        phi, scale = pm.Uniform("phi", -1, 1), pm.Data("scale", 1.0)
        smc.LGSS("y", phi, 1.0, 1.0, observed=ref.Y, **options)
        smc.LGSS("z", phi, scale, 1.0, observed=np.array([ref.Y, ref.Y[::-1]]), **options)
        smc.LGSS("exact", 0.5, 1.0, 1.0, observed=ref.Y, filter="exact")
        step = smc.PMH(proposal_cov=0.3, iterations=1)
        trace = pm.sample(20, tune=0, chains=1, step=step, random_seed=1, compute_convergence_checks=False)
    states(trace, model, var_names=["y", "z"])
    states(trace, model, var_names="z")
    assert not redrawn
    pm.set_data({"scale": 2.0}, model=model)
    states(trace, model, var_names="z")
    assert len(redrawn) == 20


def test_only_a_tuned_seed_reads_as_a_choice():
    rng = np.random.default_rng(0)
    assert not any(map(Choice.in_seed, rng.random(100_000).tolist()))
    for count in (1, 1_023, 2**20):
        choice = Choice(Method("twisted", Noise.ANTITHETIC), count)
        assert set(map(Choice.in_seed, choice.fresh_seeds(rng, 100))) == {choice}

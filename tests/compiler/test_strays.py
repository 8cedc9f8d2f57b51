"""An invalid draw or index is named, with its row, just where it touches the posterior."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pmc_smc as smc
from tests.building import data_logp, estimates, exact, model_of, random_walk

QUIET = {"progressbar": False, "random_seed": 1}
TRACE = xr.DataTree.from_dict({"posterior": xr.Dataset({"s": (("chain", "draw"), np.full((1, 200), 0.4))})})
SETTLED, DIPPING = [1.0, 1.2, 0.9, 1.1], [1.0, 0.4, -0.1, 0.0]


def square_root_process(y):
    with pm.Model() as model:
        s = pm.Uniform("s", 0.3, 0.5)
        smc.StateSpace(
            "y",
            initial=1.0,
            transition=lambda x: pm.Normal.dist(x, s * pt.sqrt(x)),
            observation=lambda x: pm.Normal.dist(x, 0.1),
            observed=y,
        )
    return model


def sample(model):
    return pm.sample(10, tune=10, chains=1, model=model, compute_convergence_checks=False, **QUIET)


CALLS = {
    "sample": sample,
    "estimate_loglik": lambda model: smc.estimate_loglik({"s": 0.4}, model=model),
    "filter_states": lambda model: smc.filter_states({"s": 0.4}, model=model, **QUIET),
    "sample_states": lambda model: smc.sample_states(TRACE, model=model, **QUIET),
    "forecast": lambda model: smc.forecast(TRACE, 1, model=model, **QUIET),
    "SMC2": lambda model: smc.SMC2(model, draws=64, **QUIET),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_invalid_draw_that_touches_the_posterior_is_named_with_its_row(name):
    with pytest.raises(ValueError, match=r"`transition` has a Normal draw whose scale.*row 3"):
        CALLS[name](square_root_process(DIPPING))


def test_a_forecast_that_strays_is_refused_though_the_fit_is_sound():
    model = square_root_process(SETTLED)
    learner = smc.SMC2(model, draws=64, **QUIET)
    for forecast in (learner.forecast, lambda steps: smc.forecast(TRACE, steps, model=model, **QUIET)):
        with pytest.raises(ValueError, match=r"Normal draw whose scale.*row \d+ of the forecast"):
            forecast(30)


def test_strays_that_the_data_rule_out_are_let_go():
    """One particle in ten has a negative rate at each row."""
    moves = random_walk(transition=lambda x: pm.Normal.dist(13, 10), observation=pm.Poisson.dist)
    assert np.isfinite(estimates(model_of(**moves, observed=[15, 11, 20] * 20), n_particles=200)).all()
    with pytest.raises(ValueError, match=r"`observation`.*mu >= 0.*row 1"):
        estimates(model_of(**moves, observed=[15, 0, 20]))


def test_an_invalid_draw_counts_if_a_comparison_hides_it_and_not_if_its_branch_is_unused():
    def loglik(transition):
        return estimates(
            model_of(**random_walk(initial=pm.Normal.dist(), transition=transition), observed=[0.0])
        )

    with pytest.raises(ValueError, match="Poisson draw whose rate"):
        loglik(lambda x: x + (pm.Poisson.dist(x) > 0))
    assert np.isfinite(loglik(lambda x: pt.switch(x > 0, pm.Poisson.dist(x), x))).all()


@pytest.mark.parametrize("name", ["sample", "estimate_loglik", "SMC2"])
def test_a_fractional_size_is_named(name):
    with pm.Model() as model:
        start = 100.1 * pm.Uniform("s")
        moves = random_walk(initial=start, transition=lambda n: pm.Binomial.dist(n, 0.5))
        smc.StateSpace("y", **moves, observed=[20.0, 10.0])
    with pytest.raises(ValueError, match=r"size n is not a whole number.*row 0"):
        CALLS[name](model)


def test_parameters_that_leave_no_particle_valid_are_rejected_even_at_a_missing_row():
    with pytest.warns(RuntimeWarning, match="likelihood is zero.*every particle at row 0"):
        assert estimates(square_root_process([np.nan, 1.0]), {"s": -0.4}, 1) == -np.inf


def test_a_parameter_that_is_invalid_in_one_hidden_state_is_rejected():
    with pm.Model() as model:
        rates = pm.Normal("rates", shape=2)
        smc.HiddenMarkov("y", np.full((2, 2), 0.5), lambda k: pm.Poisson.dist(rates[k]), observed=[1, 0])
    assert exact(model, rates=[1.0, -1.0]) == data_logp(model, rates=np.array([1.0, -1.0])) == -np.inf
    assert np.isfinite(exact(model, rates=[1.0, 0.0]))


def test_an_index_past_the_end_of_its_table_is_named():
    table = pt.arange(3.0)
    with pytest.raises(ValueError, match=r"`transition` has an index.*3 entries.*row 2"):
        model_of(**random_walk(transition=lambda x, t: pm.Normal.dist(x + table[t])), observed=np.zeros(3))
    moves = random_walk(initial=0, transition=lambda k: pm.Poisson.dist(table[k] + 1))
    with pytest.raises(ValueError, match=r"`transition` has an index.*row 1"):
        estimates(model_of(**moves, observed=[3.0, 2.0]))

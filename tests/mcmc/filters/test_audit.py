"""The comparison of a fitted filter with a robust one."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.tuning import pilot_at_point
from pmc_smc.variables.terms import find_terms
from tests.building import model_of, ricker_counts, ricker_dynamics


def verdicts(model, count):
    (term,) = find_terms(model)
    inputs = term.inputs_at({})
    pilot = pilot_at_point(
        Estimator(term.spec, term.observed, inputs.times), inputs, np.random.default_rng(1), 1
    )
    choices = [Choice(term.spec.methods()[-1], 32)] * len(term.observed)
    return [not pilot.shortfall(choices) for _ in range(count)]


def test_lucky_runs_of_a_noisy_referee_do_not_condemn_a_sound_filter():
    def outbreak(x):
        infected, recovered = (
            pm.Binomial.dist(x["S"], -pt.expm1(-x["I"] / 6_000)),
            pm.Binomial.dist(x["I"], 0.3),
        )
        return {"S": x["S"] - infected, "I": x["I"] + infected - recovered}

    rng, susceptible, ill, y = np.random.default_rng(1), 5_000, 5, []
    for _ in range(30):
        infected = rng.binomial(susceptible, -np.expm1(-ill / 6_000))
        susceptible, ill = susceptible - infected, ill + infected - rng.binomial(ill, 0.3)
        y.append(rng.negative_binomial(60, 60 / (60 + ill + 0.1)))
    model = model_of(
        initial={"S": 5_000, "I": 5},
        transition=outbreak,
        observation=lambda x: pm.Poisson.dist(x["I"] + 0.1),
        observed=y,
    )
    assert all(verdicts(model, 60))


def test_one_series_of_a_panel_is_enough_to_condemn_a_twist():
    def panel(y):
        return model_of(
            initial=pm.Normal.dist(0.5, 0.5),
            transition=lambda x: pm.Normal.dist(x * x, 0.002),
            observation=lambda x: pm.Normal.dist(x, 0.004),
            observed=y,
            shape=y.shape,
        )

    y = np.tile([2.25, np.nan], (12, 1))  # x_0 is 1.5, or -1.5 with odds of 1 to 400.
    assert all(verdicts(panel(y), 5))
    y[0, 0] = 0.04  # Now it is 0.2 or -0.2, which holds 31% of the likelihood.
    assert not any(verdicts(panel(y), 5))


def test_the_plain_noise_of_a_long_series_is_not_taken_for_a_missed_mode():
    truth = (3.8, 0.3, 10, 1.0)
    model = model_of(**ricker_dynamics(*truth), observed=ricker_counts(*truth, 3_000, seed=1))
    assert all(verdicts(model, 3))

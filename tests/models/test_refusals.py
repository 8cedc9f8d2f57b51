"""Bad input fails when the model is built, with the argument and the cure in the message."""

import math

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pmc_smc as smc
from tests.building import model_of, random_walk

Y = np.array([1.0, 2.0, 0.0, 4.0, 1.0, 2.0, 3.0])
DAYS = pd.date_range("2020-01-01", periods=7)
NOISE = pm.Normal.dist()


def counts(x):
    return pm.Poisson.dist(pt.exp(x))


def looped(x):
    return pytensor.scan(pt.sin, outputs_info=x, n_steps=3, return_updates=False)[-1]


def pushed(x, u):
    return pm.Normal.dist(x + u)


GENERAL = [
    ({"initial": None}, r"`initial`.*Give"),
    ({"initial": "zero"}, r"`initial`.*Give"),
    ({"initial": np.nan}, r"`initial`.*NaN.*Give finite"),
    ({"initial": {}}, r"`initial` is empty. Give"),
    ({"initial": pm.Normal}, r"`initial`.*\.dist\("),
    ({"initial": np.zeros(2)}, r"`observed` has shape \(7,\).*`observation` gives shape \(2,\).*Give"),
    ({"transition": pm.Normal.dist()}, r"`transition` must be a function"),
    ({"transition": lambda: 1.0}, r"`transition` must take the state"),
    ({"transition": lambda x: None}, r"`transition` gave None.*Give"),
    ({"transition": lambda x: {"x": x}}, r"`transition` must return one expression"),
    ({"transition": lambda x, rain: x}, r"`transition` takes an argument 'rain'.*`covariates`"),
    ({"transition": lambda x: x + np.ones(7)}, r"`transition`.*shape \(7,\).*`covariates`"),
    ({"transition": lambda x: x if x > 0 else -x}, r"(?s)`transition`.*pt.switch"),
    ({"transition": lambda x: math.exp(x)}, r"(?s)`transition`.*pt.exp"),
    ({"transition": lambda x: pm.Normal("step", x)}, r"\['step'\]. Use `.dist\(\)`"),
    ({"initial": 0, "transition": lambda k: Y[k]}, r"(?s)`transition`.*pt.as_tensor\(table\)"),
    (
        {"transition": lambda x: x + NOISE, "observation": lambda x: x + NOISE},
        r"`observation`.*shares a draw",
    ),
    (
        {"observation": lambda x: pm.Normal.dist(x, 0), "filter": "bootstrap"},
        r'`observation` has no noise.*filter="exact"',
    ),
    ({"transition": looped}, r"`transition` uses a scan.*Write"),
    (
        {"transition": lambda x: pt.linalg.eigh(x * np.eye(2))[0][0]},
        r"`transition` uses the operation Eigh.*Write",
    ),
    ({"transition": lambda x: pm.Rice.dist(x, 1)}, r"`transition` uses a rice draw"),
    ({"transition": lambda x: (x * np.ones(20_000)).sum()}, r"`transition`.*20,000 entries"),
    ({"transition": lambda x: pm.Normal.dist(x, -1)}, r"`transition`.*invalid parameter"),
    (
        {"initial": {"a": 0}, "transition": lambda x: {"b": x["a"]}},
        r"`transition` must return a dict with the keys \['a'\]",
    ),
    ({"observation": lambda x: x}, r"`observation`.*not a distribution. Return"),
    (
        {"observation": lambda x: pm.Normal.dist(x) + pm.Gamma.dist(1, 1)},
        r"`observation`.*no density.*Return",
    ),
    ({"observation": lambda x: pm.Poisson.dist(pm.Gamma.dist(1, pt.exp(x)))}, r"`observation`.*draw.*state"),
    ({"observed": [1, np.inf, 2]}, r"`observed`.*row 1.*NaN"),
    ({"observed": [1, "two", 3]}, r"`observed`.*row 1"),
    ({"observed": []}, r"`observed` is empty"),
    ({"observed": 3.0}, r"`observed` is a single float"),
    ({"observed": np.ones((2, 2, 2, 2))}, r"`observed` has shape.*Give"),
    ({"observed": np.ones((40, 2))}, r"`observed` has shape \(40, 2\).*which axis is time"),
    ({"observed": None}, r"length.*Give `observed`"),
    ({"observed": [1, 2.5], "observation": counts}, r"`observed` must hold counts.*row 1"),
    ({"observed": [1, -1], "observation": counts}, r"`observed` must hold counts.*row 1.*NaN"),
    (
        {"observed": [1, -1], "observation": lambda x: pm.ZeroInflatedPoisson.dist(0.5, x)},
        r"must hold counts",
    ),
    ({"observed": pd.Series(Y[:6], DAYS.delete(1))}, r"not evenly spaced.*times="),
    (
        {"observed": [[1, np.nan]] * 7, "observation": lambda x: pm.Multinomial.dist(1, [0.5, 0.5])},
        r"row 0.*all to NaN",
    ),
    ({"shape": 5}, r"`observed` has shape \(7,\).*`shape`"),
    ({"steps": 5}, r"`steps`"),
    ({"dims": ("a", "b")}, r"`dims` has 2 names"),
    ({"covariates": Y}, r"`covariates` must be a dict"),
    ({"covariates": {"t": Y}}, r"cannot be called 't'. Give"),
    ({"covariates": {"u": 3.0}}, r"covariate 'u' is a single"),
    ({"covariates": {"u": Y * np.nan}, "transition": pushed}, r"covariate 'u' is missing at row 0"),
    (
        {"covariates": {"u": pt.constant(Y * np.nan)}, "transition": pushed},
        r"covariate 'u' is missing at row 0",
    ),
    (
        {"covariates": {"u": pd.Series(Y, DAYS.shift(1))}, "observed": pd.Series(Y, DAYS)},
        r"covariate 'u'.*reindex",
    ),
    ({"times": [1, 2, 3]}, r"`times` has 3. Give"),
    ({"times": [1, 3, 2, 4, 5, 6, 7]}, r"times is not in order: row 2"),
    ({"substeps": 0}, r"substeps=0.*Give"),
    ({"substeps": 10**9}, r"GB.*limit"),
    ({"accumulate": ["cases"]}, r"`accumulate` names 'cases'.*Name"),
    ({"filter": "kalman"}, r"filter='kalman'.*Choose"),
    ({"filter": "adapted", "observation": counts}, r'filter="adapted" needs.*Use filter="auto"'),
    ({"filter": "exact", "observation": counts}, r'filter="exact" needs.*Use filter="auto"'),
    ({"filter": "twisted", "transition": lambda x: pm.Laplace.dist(x, 1)}, r'filter="twisted" needs'),
    ({"filter": "guided"}, r'filter="guided" needs `proposal=`'),
    ({"proposal": lambda x: x}, r"needs a density.*`proposal`"),
    ({"proposal": lambda x: pm.Poisson.dist(1)}, r"`proposal`.*discrete"),
    ({"n_particles": 0}, r"n_particles=0.*Give"),
    ({"n_particles": 10**10}, r"n_particles=10,000,000,000 needs .* GB"),
    ({"resampling": "best"}, r"resampling='best'.*Choose"),
    ({"ess_threshold": 50}, r"ess_threshold=50.*Give"),
    ({"particles": 50}, r"StateSpace.*'particles'.*n_particles"),
]
EYE = np.eye(2)
NAMED = [
    (smc.LGSS, (0.5, -1, 1), r"`sigma_v` is -1.*Give"),
    (smc.LGSS, (np.inf, 1, 1), r"`phi` is inf.*Give"),
    (smc.LGSS, ("high", 1, 1), r"`phi` is 'high'.*Give"),
    (smc.LGSS, (np.ones(3), 1, 1), r"`phi` has shape \(3,\).*Give one value"),
    (smc.LGSS, (0.5, 1), r"LGSS.*'sigma_e'"),
    (smc.StochasticVolatility, (0, 1, 1), r"`phi` is 1.*Give"),
    (smc.LinearGaussian, (EYE, np.eye(3), [1, 0], 1, 0, EYE), r"`Q` has shape \(3, 3\).*\(2, 2\)"),
    (smc.LinearGaussian, (EYE, [[1, 2], [2, 1]], [1, 0], 1, 0, EYE), r"`Q` is not.*positive semi-definite"),
    (smc.LinearGaussian, (EYE, [[1, 0], [0.5, 1]], [1, 0], 1, 0, EYE), r"`Q` is not symmetric"),
    (smc.LinearGaussian, (np.ones((6, 2, 2)), EYE, [1, 0], 1, 0, EYE), r"7 rows but.*'A' has 6"),
    (smc.HiddenMarkov, (np.ones((2, 3)) / 3, counts), r"`P` has shape \(2, 3\). Give"),
    (smc.HiddenMarkov, ([[0.5, 0.2], [0.5, 0.8]], counts), r"`P` has sums.*Make"),
    (smc.HiddenMarkov, (EYE, counts, [1, 0, 0]), r"`initial` has shape \(3,\). Give"),
    (smc.HiddenMarkov, (np.ones((3, 3)) / 3, lambda k: counts(pt.ones(2)[k])), r"`observation`.*state 2"),
]
REFUSED = (ValueError, TypeError, IndexError, NotImplementedError)


@pytest.mark.parametrize(("changes", "message"), GENERAL, ids=[message for _, message in GENERAL])
def test_bad_input_to_the_general_model(changes, message):
    with pytest.raises(REFUSED, match=message):
        model_of(**random_walk(observed=Y) | changes)


@pytest.mark.parametrize(("distribution", "arguments", "message"), NAMED, ids=[case[2] for case in NAMED])
def test_bad_input_to_a_named_model(distribution, arguments, message):
    with pytest.raises(REFUSED, match=message):
        model_of(distribution, *arguments, observed=Y)


@pytest.mark.parametrize("mistake", [{"dims": ("a", "b")}, {"filter": "guided"}])
def test_a_refused_series_leaves_the_model_as_it_was(mistake):
    with pm.Model() as model:
        with pytest.raises(ValueError):
            smc.LGSS("y", 0.5, 1, 1, observed=Y, **mistake)
        assert not model.named_vars
        smc.LGSS("y", 0.5, 1, 1, observed=Y)


def test_uneven_times_that_the_functions_ignore_are_pointed_out():
    with pytest.warns(UserWarning, match="`times` are uneven.*`dt`"):
        model_of(smc.LGSS, 0.5, 1, 1, observed=Y, times=[1, 2, 4, 5, 6, 7, 8])


def test_a_variable_of_another_model_is_not_taken_for_noise():
    with pm.Model():
        phi = pm.Normal("phi")
    with pytest.raises(ValueError, match=r"'phi'.*another model"):
        model_of(**random_walk(transition=lambda x: pm.Normal.dist(phi * x)), observed=Y)


def test_an_unnamed_draw_is_no_parameter_of_a_series_in_a_model():
    with pytest.raises(ValueError, match=r"`phi`.*\.dist\(\).*name"):
        model_of(smc.LGSS, pm.Uniform.dist(), 1, 1, observed=Y)

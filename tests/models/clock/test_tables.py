"""Long tables, indexed by the time, a covariate or a state."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.analysis.references import trace_of
from tests.building import data_logp, draw, estimates, exact, model_of, random_walk

RNG = np.random.default_rng(0)
TABLE, Y = RNG.normal(size=(300, 2)), RNG.normal(size=6)
ROWS = np.array([299, 0, 17, -2, 250, 17, 3])
STEPS = 40 * np.arange(1, 8)
LOOK_UPS = {
    "time": (lambda table, t, row: table[40 * t, 1], TABLE[STEPS, 1]),
    "covariate": (lambda table, t, row: table[row].sum(), TABLE[ROWS].sum(axis=1)),
    "both": (lambda table, t, row: table[row, t % 2], TABLE[ROWS, np.arange(1, 8) % 2]),
    "several": (lambda table, t, row: table[pt.stack([row, t]), 0].prod(), TABLE[ROWS, 0] * TABLE[1:8, 0]),
}


@pytest.mark.parametrize(
    ("name", "kind"), [("time", "constant"), ("covariate", "free"), ("both", "mixed"), ("several", "free")]
)
def test_a_long_table_is_read_by_every_route(name, kind):
    (look_up, pushes), point = LOOK_UPS[name], {} if kind == "constant" else {"b": TABLE}
    with pm.Model() as model:
        table = pt.constant(TABLE) if kind == "constant" else pm.Normal("b", shape=TABLE.shape)
        table = pt.concatenate([table[:200], TABLE[200:]]) if kind == "mixed" else table
        pushed = random_walk(transition=lambda x, t, row: pm.Normal.dist(x + look_up(table, t, row)))
        smc.StateSpace("y", **pushed, covariates={"row": ROWS[:6]}, observed=Y + np.cumsum(pushes[:6]))
    expected = oracles.lgss(Y, 1, 1, 1).loglik
    assert exact(model, **point) == pytest.approx(expected) == data_logp(smc.exact_model(model), **point)
    for method in ("bootstrap", "twisted"):
        oracles.assert_unbiased(estimates(model, point, filter=method), expected)
    scenarios = [
        smc.forecast(trace_of(3, **point), 1, covariates={"row": [row]}, model=model, random_seed=1)
        for row in (3, 4)
    ]
    first, second = (scenario.predictions["y_state"] for scenario in scenarios)
    change = look_up(pt.constant(TABLE), 7, 3) - look_up(pt.constant(TABLE), 7, 4)
    np.testing.assert_allclose(first - second, change.eval(mode="FAST_COMPILE"), atol=1e-9)


def test_a_state_indexes_a_long_table():
    rates, y, n = 1 + np.sin(np.arange(5000)) ** 2, [1, 3, 0], np.arange(4000, 4060)
    with pm.Model() as model:
        table = pm.Data("rates", rates)
        smc.StateSpace(
            "y",
            initial=4000,
            transition=lambda k: k + pm.Poisson.dist(3),
            observation=lambda k: pm.Poisson.dist(table[k]),
            observed=y,
        )
    moves = lambda new, old: stats.poisson.pmf(new - old, 3)  # noqa: E731
    expected = oracles.quadrature(y, n, 4000, moves, lambda y, k, _: stats.poisson.pmf(y, rates[k])).loglik
    oracles.assert_unbiased(estimates(model, filter="bootstrap"), expected)


def test_an_index_past_the_end_of_a_long_table_is_named():
    table = pt.constant(TABLE[:, 0])
    walk = random_walk(
        transition=lambda x, t: table[t - 1] + 0 * x, observation=lambda x: pm.Normal.dist(x, 1e-9)
    )
    np.testing.assert_allclose(draw(smc.StateSpace.dist(**walk, steps=300)), TABLE[:, 0], atol=1e-7)
    with pytest.raises(ValueError, match=r"out of bounds for a table of 300 entries, at row 300"):
        model_of(**walk, observed=np.zeros(301))

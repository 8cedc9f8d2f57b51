"""Log-likelihoods of public series, against published values or exact ones computed elsewhere."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import logsumexp

import pmc_smc as smc
from tests.building import data_logp, estimates, model_of
from tests.oracles import assert_unbiased


def assert_exact(model, expected, tolerance=1e-6):
    assert data_logp(smc.exact_model(model)) == pytest.approx(expected, abs=tolerance)


def assert_estimated(model, expected, name="twisted", n_particles=200, replicates=100):
    assert_unbiased(estimates(model, {}, replicates, n_particles, filter=name), expected)


def test_lgss(reference_data):
    model = model_of(smc.LGSS, 0.75, 1.0, 0.1, observed=reference_data("dahlin_lgss_T500")["y"][:250])
    assert_exact(model, -361.870625)
    assert_estimated(model, -361.870625, "adapted")


def test_nile(reference_data):
    flow = reference_data("nile").set_index("year")["flow"].astype(float)

    def level(start, variance, observed):
        return model_of(
            smc.LocalLevel, 1469.1**0.5, 15099**0.5, pm.Normal.dist(start, variance**0.5), observed=observed
        )

    assert_exact(level(0, 1e7 - 1469.1, flow), -641.585578)
    assert_estimated(level(0, 1e7 - 1469.1, flow), -641.585578)
    assert_exact(level(flow.iloc[0], 15099, flow.iloc[1:]), -632.545625)
    flow.iloc[20:40] = flow.iloc[60:80] = np.nan
    assert_exact(level(flow.iloc[0], 15099, flow.iloc[1:]), -380.587063)


@pytest.mark.parametrize(
    ("name", "column", "parameters", "expected"),
    [
        ("omxs30_returns", "y", (-0.12, 0.96, 0.17), -692.451659),
        ("pound_dollar", "y_demeaned", (-0.918311, 0.974324, np.exp(-1.773558)), -918.654211),
    ],
)
def test_volatility(reference_data, name, column, parameters, expected):
    model = model_of(smc.StochasticVolatility, *parameters, observed=reference_data(name)[column])
    assert_estimated(model, expected)
    assert_estimated(model, expected, "bootstrap", 1000)


def test_earthquakes(reference_data):
    P = [
        [0.9546243, 0.0244426, 0.02093313],
        [0.04976679, 0.8993673, 0.05086592],
        [1.5e-9, 0.1966420, 0.80335799],
    ]
    rates = pt.constant([13.14573, 19.72101, 29.71437])
    model = model_of(
        smc.HiddenMarkov,
        P,
        lambda k: pm.Poisson.dist(rates[k]),
        observed=reference_data("earthquakes")["count"],
    )
    assert_exact(model, -329.4603, 1e-4)
    assert_estimated(model, -329.4603, "bootstrap", 1000)


def test_polio(reference_data):
    polio = reference_data("polio")
    t, rho, sigma = polio["t"].to_numpy(), 0.665, 0.519
    waves = [wave(2 * np.pi * t / period) for period in (12, 6) for wave in (np.cos, np.sin)]
    b = np.array([0.244, -3.82, 0.162, -0.478, 0.413, -0.0109])
    model = model_of(
        initial=pm.Normal.dist(0, sigma / np.sqrt(1 - rho**2)),
        transition=lambda u: pm.Normal.dist(rho * u, sigma),
        observation=lambda u, z: pm.Poisson.dist(pt.exp(z @ b + u)),
        covariates={"z": np.column_stack([np.ones(len(t)), t / 1000, *waves])},
        observed=polio["cases"],
    )
    assert_estimated(model, -248.255011)


def test_ou2(reference_data):
    A, root = np.array([[0.8, 0.3], [-0.5, 0.9]]), np.array([[3, 0], [-0.5, 2]])
    y = reference_data("pomp_ou2")[["y1", "y2"]]
    own = model_of(
        initial=[-3, 4],
        transition=lambda x: A @ x + root @ pm.Normal.dist(shape=2),
        observation=lambda x: pm.Normal.dist(x, 1),
        observed=y,
    )
    named = model_of(
        smc.LinearGaussian, A, root @ root.T, np.eye(2), np.eye(2), [-3, 4], np.zeros((2, 2)), observed=y
    )
    for model in (own, named):
        assert_exact(model, -476.577366)
        assert_estimated(model, -476.577366, "adapted", 500)


def test_gompertz(reference_data):
    model = model_of(
        initial=1.5,
        transition=lambda x: x ** np.exp(-0.1) * pm.LogNormal.dist(0, 0.1),
        observation=lambda x: pm.LogNormal.dist(pt.log(x), 0.1),
        observed=reference_data("pomp_gompertz_X0_1p5")["Y"],
    )
    np.testing.assert_allclose(estimates(model, replicates=3, filter="twisted"), 30.484284, atol=1e-5)
    assert_estimated(model, 30.484284, "bootstrap", 1000)


def test_ricker(reference_data):
    y = reference_data("pomp_ricker")["y"]
    model = model_of(
        initial=7,
        transition=lambda n: np.exp(3.8) * n * pt.exp(pm.Normal.dist(-n, 0.3)),
        observation=lambda n: pm.Poisson.dist(10 * n),
        observed=y[1:],
    )
    first_row = pm.logp(pm.Poisson.dist(70.0), float(y[0])).eval(mode="FAST_COMPILE")
    assert_estimated(model, -139.050275 - first_row)
    assert_estimated(model, -139.050275 - first_row, "bootstrap", 2000)


@pytest.mark.slow
def test_influenza(reference_data):
    def step(x, dt):
        rates = {"S": 2 * x["I"] / 763, "I": 1.0, "R1": 512 / 1540}
        out = {name: pm.Binomial.dist(x[name], 1 - pt.exp(-rate * dt)) for name, rate in rates.items()}
        return {
            "S": x["S"] - out["S"],
            "I": x["I"] + out["S"] - out["I"],
            "R1": x["R1"] + out["I"] - out["R1"],
        }

    model = model_of(
        initial={"S": 762, "I": 1, "R1": 0},
        transition=step,
        observation=lambda x: pm.Poisson.dist(0.9 * x["R1"] + 1e-6),
        substeps=12,
        observed=reference_data("bsflu")["B"],
    )
    runs = estimates(model, replicates=10, n_particles=10_000)
    ratios = np.exp(runs - (estimate := logsumexp(runs, b=1 / len(runs))))
    error = np.hypot(0.77, ratios.std(ddof=1) / len(runs) ** 0.5)
    assert abs(estimate + 86.92) < 4 * error

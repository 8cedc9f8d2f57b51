"""A bare pm.sample() finds the exact posterior."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from statsmodels.datasets import nile

import pmc_smc as smc
from tests.mcmc.posteriors import (
    assert_matches,
    autoregression,
    grid,
    lgss_data,
    lgss_loglik,
    moments,
    phi_model,
    phi_posterior,
    sample,
)


def three_parameters(y, scale=1.0, **options):
    with pm.Model() as model:
        scales = pm.HalfNormal("sigma_v", 2 * scale), pm.HalfNormal("sigma_e", 2 * scale)
        smc.LGSS("y", pm.Uniform("phi", -1, 1), *scales, observed=scale * y, **options)
    return model


def three_parameter_posterior(y):
    points = grid(50, phi=(0.2, 1), sigma_v=(0.2, 1.7), sigma_e=(0, 1.4))
    return moments(points, lgss_loglik(y, **points) - (points["sigma_v"] ** 2 + points["sigma_e"] ** 2) / 8)


@pytest.mark.parametrize("name", ["w1", "w1b"])
@pytest.mark.slow
def test_linear_gaussian_workloads(name, reference_data):
    y = reference_data(name).y.to_numpy()
    assert_matches(sample(three_parameters(y)), three_parameter_posterior(y))


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
def test_scaled_data_give_the_scaled_posterior(scale):
    y = lgss_data(200)
    exact = three_parameter_posterior(y)
    scaled = {name: np.multiply(exact[name], scale if "sigma" in name else 1) for name in exact}
    assert_matches(sample(three_parameters(y, scale)), scaled)


def assert_near_reference(idata, **references):
    """Each reference is a mean with a Monte Carlo error of its own."""
    for name, (mean, error) in references.items():
        draws = idata.posterior[name]
        assert az.rhat(draws) <= 1.01 and az.ess(draws) >= 400
        assert abs(draws.mean() - mean) < 4 * np.hypot(az.mcse(draws), error)


def test_volatility_workload(reference_data):
    with pm.Model() as model:
        phi = pm.Deterministic("phi", 2 * pm.Beta("b", 20, 1.5) - 1)
        returns = reference_data("w2").y
        smc.StochasticVolatility("y", pm.Normal("mu", 0, 2), phi, pm.HalfNormal("sigma"), observed=returns)
    assert_near_reference(sample(model), mu=(-1.696, 0.0022), phi=(0.603, 0.004), sigma=(0.473, 0.0034))


def test_ricker_workload(reference_data):
    with pm.Model() as model:
        log_r, sigma, log_phi = pm.Normal("log_r", 4), pm.HalfNormal("sigma"), pm.Normal("log_phi", 2)
        smc.StateSpace(
            "y",
            initial=7.0,
            transition=lambda n: pt.exp(log_r) * n * pt.exp(pm.Normal.dist(-n, sigma)),
            observation=lambda n: pm.Poisson.dist(pt.exp(log_phi) * n),
            observed=reference_data("w3").y,
        )
    assert_near_reference(
        sample(model), log_r=(3.748, 0.0026), sigma=(0.379, 0.0018), log_phi=(2.324, 0.0008)
    )


def test_omxs30(reference_data):
    with pm.Model() as model:
        mu, phi = pm.Normal("mu"), pm.TruncatedNormal("phi", 0.95, 0.05, lower=-1, upper=1)
        returns = reference_data("omxs30_returns").y
        smc.StochasticVolatility("y", mu, phi, pm.Gamma("sigma", 2, 10), observed=returns)
    assert_near_reference(sample(model), mu=(-0.125, 0.008), phi=(0.9696, 0.0007), sigma=(0.1515, 0.0017))


def assert_converged(idata):
    summary = az.summary(idata, kind="diagnostics", round_to=4)
    assert summary.r_hat.max() <= 1.01 and summary.ess_bulk.min() >= 400


@pytest.mark.slow
def test_influenza_converges(reference_data):
    with pm.Model() as model:
        beta, mu, rho = pm.LogNormal("beta", 1), pm.LogNormal("mu"), pm.Uniform("rho")

        def transition(x, dt):
            rates = {"S": beta * x["I"] / 763, "I": mu, "R": 512 / 1540}
            out = {name: pm.Binomial.dist(x[name], 1 - pt.exp(-rate * dt)) for name, rate in rates.items()}
            return {
                "S": x["S"] - out["S"],
                "I": x["I"] + out["S"] - out["I"],
                "R": x["R"] + out["I"] - out["R"],
            }

        smc.StateSpace(
            "y",
            initial={"S": 762, "I": 1, "R": 0},
            transition=transition,
            observation=lambda x: pm.Poisson.dist(rho * x["R"] + 1e-6),
            substeps=12,
            observed=reference_data("bsflu").B,
        )
    idata = sample(model)
    assert_converged(idata)
    for name, best in {"beta": 3.37, "mu": 1.58, "rho": 0.86}.items():
        assert abs(idata.posterior[name].mean() - best) < idata.posterior[name].std()


def test_polio_converges(reference_data):
    data = reference_data("polio")
    angle = 2 * np.pi * data.t.to_numpy() / 12
    X = np.c_[
        np.ones(len(data)), data.t / 1000, np.cos(angle), np.sin(angle), np.cos(2 * angle), np.sin(2 * angle)
    ]
    with pm.Model() as model:
        rho, sigma = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma")
        smc.StateSpace(
            "y",
            initial=pm.Normal.dist(0, sigma / pt.sqrt(1 - rho**2)),
            transition=lambda u: pm.Normal.dist(rho * u, sigma),
            observation=lambda u, trend: pm.Poisson.dist(pt.exp(trend + u)),
            covariates={"trend": X @ pm.Normal("b", 0, 10, shape=6)},
            observed=data.cases,
        )
    idata = sample(model)
    assert_converged(idata)
    b, published = idata.posterior.b, [0.244, -3.82, 0.162, -0.478, 0.413, -0.0109]
    assert (abs(b.mean(("chain", "draw")) - published) < b.std(("chain", "draw"))).all()


@pytest.mark.filterwarnings("ignore:PMH.s longest rejection run")
@pytest.mark.parametrize("options", [{"n_particles": 2}, {"n_particles": 30, "filter": "bootstrap"}])
def test_few_particles_are_still_exact(options):
    y = lgss_data(25)
    assert_matches(sample(phi_model(y, **options)), phi_posterior(y))


def test_the_nile_unscaled():
    y = nile.load_pandas().data.volume.to_numpy()
    with pm.Model() as model:
        scales = pm.HalfNormal("sigma_v", 1_000), pm.HalfNormal("sigma_e", 1_000)
        smc.LocalLevel("y", *scales, x0=pm.Normal.dist(0, 3_000), observed=y)
    points = grid(200, sigma_v=(0, 160), sigma_e=(40, 200))
    prior = -(points["sigma_v"] ** 2 + points["sigma_e"] ** 2) / 2e6
    assert_matches(sample(model), moments(points, lgss_loglik(y, 1.0, **points, variance=9e6) + prior))


def test_a_narrow_prior_beside_a_huge_parameter():
    y = lgss_data(100, phi=0.42, sigma_v=1e4, sigma_e=10)
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", 0.40, 0.45), pm.Normal("sigma_v", 3e4, 2e4), 10.0, observed=y)
    points = grid(200, phi=(0.40, 0.45), sigma_v=(6e3, 1.5e4))
    prior = stats.norm(3e4, 2e4).logpdf(points["sigma_v"])
    assert_matches(sample(model), moments(points, lgss_loglik(y, **points, sigma_e=10.0) + prior))


def test_without_data_the_prior_comes_back_jacobian_included():
    with pm.Model() as model:
        phi, scales = pm.Beta("phi", 0.7, 3), (pm.Gamma("sigma_v", 1.5, 2), pm.Uniform("sigma_e", 1, 2))
        smc.LGSS("y", phi, *scales, observed=np.full(5, np.nan))
    laws = {"phi": stats.beta(0.7, 3), "sigma_v": stats.gamma(1.5, scale=0.5), "sigma_e": stats.uniform(1, 1)}
    assert_matches(sample(model), {name: (law.mean(), law.std()) for name, law in laws.items()})


def test_a_funnel():
    with pm.Model() as model:
        width = pm.Normal("width", 0, 1.5)
        level = pm.Normal("level", 0, pt.exp(width / 2), shape=2)
        smc.LGSS("y", 0.5, pt.exp(width), 1.0, x0=level.sum(), observed=np.full(3, np.nan))
    assert_matches(sample(model), {"width": (0, 1.5), "level": (0, None)})


def test_other_likelihood_terms_join_the_posterior():
    y, guesses = lgss_data(40), np.array([0.1, 0.3])
    with phi_model(y) as model:
        pm.Normal("guesses", model["phi"], 0.2, observed=guesses)
        pm.Potential("tilt", -3 * model["phi"])
        smc.LGSS("second", model["phi"], 1.0, 0.5, observed=y[:20] / 2)
    points = grid(2_000, phi=(-1, 1))
    phi = points["phi"]
    others = stats.norm(phi[:, None], 0.2).logpdf(guesses).sum(axis=1) - 3 * phi
    series = lgss_loglik(y, phi, 1.0, 0.5) + lgss_loglik(y[:20] / 2, phi, 1.0, 0.5)
    assert_matches(sample(model), moments(points, series + others))


@pytest.mark.parametrize("length", [60, 400])  # The second is too large to unroll, so PyTensor runs X @ beta.
def test_twenty_parameters(length):
    rng, size = np.random.default_rng(3), 20
    X = rng.standard_normal((length, size)) + rng.standard_normal((length, 1))
    y = X @ rng.standard_normal(size) + lgss_data(length)
    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(0.7 * x, 1.0),
            observation=lambda x, level: pm.Normal.dist(x + level, 0.5),
            covariates={"level": X @ pm.Normal("beta", shape=size)},
            observed=y,
        )
    mixing = autoregression(0.7, np.eye(length))
    weighted = np.linalg.solve(mixing.T @ mixing + 0.25 * np.eye(length), X)
    covariance = np.linalg.inv(np.eye(size) + X.T @ weighted)
    exact = covariance @ weighted.T @ y, np.sqrt(covariance.diagonal())
    assert_matches(sample(model, chains=1), {"beta": exact}, least_ess=200)


def test_counts_stay_level_across_a_gap():
    y = np.ma.masked_array(np.full(300, 42), np.arange(300) // 100 == 1)
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", 0.1)
        smc.StateSpace(
            "y",
            initial=pm.Normal.dist(3, 2),
            transition=lambda x: pm.Normal.dist(x, sigma),
            observation=lambda x: pm.Poisson.dist(pt.exp(x)),
            observed=y,
        )
    idata = smc.sample_states(
        sample(model, draws=200, chains=1), model=model, random_seed=1, progressbar=False
    )
    level = np.exp(idata["states"]["y_state"]).mean(("chain", "draw"))
    np.testing.assert_allclose(level, 42, atol=1)


@pytest.mark.parametrize("centred", [True, False])
def test_a_hierarchical_panel(centred):
    rng, count = np.random.default_rng(2), 6
    y = np.array([lgss_data(40, phi, seed=i) for i, phi in enumerate(rng.normal(0.4, 0.3, count))])
    with pm.Model() as model:
        mean, sigma_v = pm.Normal("mean", 0, 0.5), pm.Uniform("sigma_v", 0.5, 1.5)
        phi = (
            pm.Normal("phi", mean, 0.25, shape=count)
            if centred
            else mean + 0.25 * pm.Normal("z", shape=count)
        )
        smc.LGSS("y", phi, sigma_v, 0.5, observed=y)
    points, phis = grid(80, mean=(-1, 1.5), sigma_v=(0.5, 1.5)), np.linspace(-1.5, 2, 300)
    prior = stats.norm(points["mean"][:, :1], 0.25).pdf(phis)
    own = [np.exp(lgss_loglik(series, phis[:, None], points["sigma_v"][:1], 0.5)) for series in y]
    log_density = sum(np.log(prior @ likelihood) for likelihood in own) - 2 * points["mean"] ** 2
    idata = sample(model)
    assert_matches(idata, moments(points, log_density))
    # A series' own move runs one filter, and each of a few shared moves runs them all.
    sweeps = idata.sample_stats.pmh_iterations / count
    assert (idata.sample_stats.pmh_filter_runs <= 5 * count * sweeps).all()


def test_correlated_moves_on_a_long_series(caplog):
    y = lgss_data(2_000, sigma_e=1.5)
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), 1.0, 1.5, n_particles=16, noise="lattice", observed=y)
    with caplog.at_level("INFO", logger="pymc"):
        idata = sample(model, draws=400, chains=1)
    assert "correlated" in caplog.text
    points = grid(400, phi=(0.5, 0.9))
    assert_matches(idata, moments(points, lgss_loglik(y, points["phi"], 1.0, 1.5)), least_ess=80)
    last = idata.posterior.isel(chain=0, draw=-1)
    point = {"phi_interval__": 2 * np.arctanh(last["phi"].item()), "y_seed": last["y_seed"].to_numpy()}
    assert model.compile_logp(model["y"])(point) == pytest.approx(idata.sample_stats.pmh_loglik[0, -1].item())

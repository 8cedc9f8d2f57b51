"""PMH as a PyMC step method."""

import _thread
import threading

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from pmc_smc.machine.particles.particle_filter import ParticleFilter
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

Y = lgss_data(30)


def textbook(model, variance=0.5):
    return smc.PMH(model=model, proposal_cov=variance, iterations=1)


@pytest.mark.parametrize("company", [False, True])
def test_one_run_a_proposal_and_the_estimate_is_held(company, monkeypatch):
    with phi_model(Y, filter="bootstrap", n_particles=40) as model:
        if company:
            pm.Normal("unrelated")
    other_runs, run = [], ParticleFilter.run
    monkeypatch.setattr(ParticleFilter, "run", lambda *args: other_runs.append(1) or run(*args))
    idata = sample(model, step=textbook(model), chains=1, tune=20, draws=300)
    draws, held = idata.posterior.phi[0].to_numpy(), idata.sample_stats.pmh_loglik[0].to_numpy()
    assert (idata.sample_stats.pmh_filter_runs == 1).all() and (idata.sample_stats.pmh_iterations == 1).all()
    assert len(other_runs) == 1  # At the start. The model's log density, which NUTS calls, runs none.
    rejected = np.diff(draws) == 0
    assert 0.2 < rejected.mean() < 0.9
    assert np.array_equal(rejected, np.diff(held) == 0)
    assert np.array_equal(rejected, idata.sample_stats.pmh_acceptance_rate[0, 1:] == 0)


def test_the_textbook_algorithm_is_exact():
    model = phi_model(Y, filter="bootstrap", n_particles=100)
    assert_matches(sample(model, step=textbook(model), draws=4_000), phi_posterior(Y))


def test_the_filter_never_runs_outside_the_prior():
    with pm.Model() as model:
        phi = pm.Uniform("phi", 0, 1, default_transform=None)
        smc.LGSS("y", phi, 1.0, 0.5, n_particles=8, observed=np.full(3, np.nan))
    idata = sample(model, step=textbook(model, 4.0), draws=4_000)
    # With no data every proposal inside the prior is accepted.
    assert np.array_equal(idata.sample_stats.pmh_filter_runs, idata.sample_stats.pmh_acceptance_rate)
    assert_matches(idata, {"phi": (0.5, 12**-0.5)})


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_chains_differ_and_one_seed_repeats_them(context):
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1)
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(phi * x, 1.0),
            observation=lambda x: pm.Normal.dist(0, pt.exp(x / 2)),
            observed=Y,
        )
    options = {"chains": 4 if context == "fork" else 2, "draws": 30}
    serial, parallel = sample(model, **options), sample(model, cores=2, mp_ctx=context, **options)
    assert serial.posterior.to_dataset().equals(parallel.posterior.to_dataset())
    assert len(np.unique(serial.posterior.phi[:, -1])) == options["chains"]


def test_tuning_is_logged_stored_and_frozen(caplog):
    with caplog.at_level("INFO", logger="pymc"):
        idata = sample(phi_model(Y), chains=1, draws=200, progressbar=True)
    (line,) = [
        record.message
        for record in caplog.records
        if record.message.startswith("PMH:") and "filter" in record.message
    ]
    (count,), (iterations,) = (
        np.unique(idata.sample_stats[name]) for name in ("pmh_n_particles", "pmh_iterations")
    )
    assert f"adapted filter with {count} particles" in line and f"follows {iterations} proposed" in line


def test_the_particle_count_follows_the_noise():
    model = phi_model(lgss_data(150), filter="bootstrap", noise="independent")
    idata = sample(model, chains=1, draws=10)
    count = int(idata.sample_stats.pmh_n_particles[0, 0])
    assert (
        0.3
        < smc.estimate_loglik(
            {"phi": 0.7}, replicates=200, n_particles=count, model=model, random_seed=1
        ).std()
        < 1.3
    )


def test_beside_nuts_and_gibbs():
    with pm.Model() as model:
        centre, noisy = pm.Normal("centre", 0, 0.5), pm.Bernoulli("noisy", 0.5)
        phi = pm.Normal("phi", centre, 0.3)
        smc.LGSS("y", phi, 1.0, pt.switch(noisy, 0.8, 0.5), observed=Y)
    idata = sample(model, chains=1, tune=300, draws=1_500)
    assert {"tree_depth", "pmh_loglik"} <= set(idata.sample_stats)
    points = grid(100, centre=(-1.5, 2), phi=(-0.5, 1.5), noisy=(0, 1))
    points["noisy"] = np.round(points["noisy"])
    prior = stats.norm(0, 0.5).logpdf(points["centre"]) + stats.norm(points["centre"], 0.3).logpdf(
        points["phi"]
    )
    exact = moments(points, prior + lgss_loglik(Y, points["phi"], 1.0, 0.5 + 0.3 * points["noisy"]))
    assert_matches(idata, exact | {"noisy": (exact["noisy"][0], None)}, least_ess=200)


def test_two_steps_can_share_the_parameters():
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1)
        smc.LGSS("y", phi, pm.Uniform("sigma_v", 0.3, 2), 0.5, observed=Y)
        step = smc.PMH([phi])
    points = grid(200, phi=(-1, 1), sigma_v=(0.3, 2))
    assert_matches(sample(model, step=step), moments(points, lgss_loglik(Y, **points, sigma_e=0.5)))


@pytest.mark.parametrize(
    "method, with_seed",
    [(pm.Metropolis, True), (pm.Metropolis, False), (pm.Slice, True), (pm.DEMetropolisZ, True)],
)
@pytest.mark.slow
def test_other_samplers_are_valid(method, with_seed):
    with phi_model(Y[:10], filter="bootstrap", n_particles=15) as model:
        step = method(None if with_seed else [model["phi"]])
    draws = 700 if method is pm.Slice else 2_500
    assert_matches(
        sample(model, step=step, chains=1, tune=300, draws=draws), phi_posterior(Y[:10]), least_ess=30
    )


def test_pymcs_smc_is_valid():
    model = phi_model(Y[:10], filter="bootstrap", n_particles=15)
    idata = pm.sample_smc(400, chains=1, cores=1, model=model, random_seed=1, progressbar=False)
    mean, sd = phi_posterior(Y[:10])["phi"]
    assert abs(idata.posterior.phi.mean() - mean) < 4 * sd / np.sqrt(200)  # Tempering keeps half the cloud.


@pytest.mark.filterwarnings("ignore:`find_MAP` will")
@pytest.mark.parametrize(
    "misuse",
    [
        lambda model: pm.find_MAP(model=model, progressbar=False),
        lambda model: pm.find_MAP(model=model, method="Powell", progressbar=False),
        lambda model: pm.NUTS(model=model),
        lambda model: pm.fit(10, model=model, progressbar=False),
        lambda model: pm.sample(model=pm.do(model, {"y_seed": 0.3})),
        lambda model: pm.sample(model=pm.observe(model, {"y_seed": 0.3})),
        lambda model: pm.sample(model=phi_model(None, steps=5)),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(misuse):
    with pytest.raises(Exception, match="PMH"):
        misuse(phi_model(Y))


def test_an_external_nuts_is_refused():
    with pytest.raises(ValueError, match="requires all variables to be differentiable"):
        pm.sample(model=phi_model(Y), nuts_sampler="nutpie")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"proposal_cov": np.eye(2)}, "PMH moves 1 values"),
        ({"proposal_cov": -1.0}, "positive definite"),
        ({"iterations": 0}, "iterations=0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        smc.PMH(model=phi_model(Y), **options)


def test_a_step_follows_set_data():
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), pm.Data("scale", 3.0), 0.5, observed=pm.Data("data", -Y[:9]))
        step = smc.PMH()
        pm.set_data({"data": Y, "scale": 1.0})
    assert_matches(sample(model, step=step), phi_posterior(Y))


def counts_model(y, rate_prior):
    with pm.Model() as model:
        rate = rate_prior()
        smc.StateSpace(
            "y",
            initial=0,
            transition=lambda _: pm.Poisson.dist(rate),
            observation=lambda n: pm.Binomial.dist(n, 0.5),
            observed=y,
        )
    return model


def test_an_impossible_start_is_left():
    y = np.array([48, 55, 39, 51])
    idata = sample(counts_model(y, lambda: pm.LogNormal("rate", 0, 2)))
    points = grid(2_000, rate=(50, 160))
    likelihood = stats.poisson(points["rate"][:, None] / 2).logpmf(y).sum(axis=1)
    assert_matches(idata, moments(points, likelihood + stats.lognorm(2).logpdf(points["rate"])))


def test_an_impossible_observation_is_named():
    with pytest.raises(ValueError, match=r"no start.*row 2 \(t = 3"):
        sample(counts_model([1, 0, 500, 1], lambda: pm.Uniform("rate", 0, 3)))


def test_a_noisy_chain_warns_and_keeps_its_step_size():
    shocks, errors = np.random.default_rng(0).standard_normal((2, 500))
    y = np.exp(autoregression(0.9, 0.5 * shocks) / 2) * errors
    with pm.Model() as model:
        priors = pm.Normal("mu"), pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma")
        smc.StochasticVolatility("y", *priors, filter="bootstrap", n_particles=10, observed=y)
    with pytest.warns(RuntimeWarning, match=r"longest rejection run was [\d,]+ .*n_particles=\d+") as caught:
        idata = sample(model, chains=1, draws=200)
    enough = int(str(caught[-1].message).split("n_particles=")[1].split(",")[0])
    point = {"mu": 0, "phi": 0.9, "sigma": 0.5}
    assert (
        smc.estimate_loglik(point, replicates=100, n_particles=enough, model=model, random_seed=1).std() < 2
    )
    steps = np.abs(np.diff(idata.posterior.mu[0]))
    assert np.median(steps[steps > 0]) > 0.02


def test_an_interrupt_keeps_the_draws(ctrl_c):
    def interrupt(trace, draw):
        if draw.draw_idx == 150:
            threading.Timer(0.01, _thread.interrupt_main).start()

    idata = sample(phi_model(Y), chains=1, draws=1_000_000, callback=interrupt)
    assert 50 <= idata.posterior.sizes["draw"] < 1_000_000
    assert np.isfinite(idata.posterior.phi).all()


def test_a_second_sampler_on_the_seed_leaves_pmh_its_own_filter():
    with phi_model(Y[:10], filter="bootstrap") as model:
        steps = [smc.PMH(), pm.Slice([model["y_seed"]])]
    idata = sample(model, step=steps[::-1], chains=1, tune=30, draws=40)
    logp, draws = model.compile_logp(model["y"]), idata.posterior.isel(chain=0)
    points = zip(2 * np.arctanh(draws["phi"].to_numpy()), draws["y_seed"].to_numpy(), strict=True)
    replayed = [logp({"phi_interval__": phi, "y_seed": seed}) for phi, seed in points]
    np.testing.assert_allclose(replayed, idata.sample_stats.pmh_loglik[0])

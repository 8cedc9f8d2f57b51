import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pmc_smc as smc
from pmc_smc.online.population.moves import Mover
from tests import oracles
from tests.building import model_of, random_walk
from tests.online.grids import PHI, Exact, ar1_model, ar1_series, exact_ar1, learner, midpoints, scalar_kalman

Y = ar1_series(80)


@pytest.mark.parametrize("filter", ["adapted", "bootstrap", "exact"])
def test_lgss_matches_the_kalman_posterior(filter):
    y = np.where(np.arange(80) % 9 == 0, np.nan, Y)
    exact_ar1(y).check(learner(ar1_model(y, filter=filter)), [2, 10, 40, 80])


@pytest.mark.parametrize("filter", ["auto", "exact"])
def test_unscaled_nile_under_a_vague_prior(filter):
    from statsmodels.datasets import nile

    y = nile.load().data["volume"].to_numpy()
    with pm.Model() as model:
        scales = [pm.LogNormal(name, 2.0, 3.0) for name in ("sigma_v", "sigma_e")]
        smc.LocalLevel("y", *scales, pm.Normal.dist(0, 3000), observed=y, filter=filter)
    logs, width = midpoints(-10, 14, 300)
    log_prior = stats.norm(2, 3).logpdf(logs) + np.log(width)
    sigma_v, sigma_e = np.exp(logs)[:, None], np.exp(logs)
    logliks = scalar_kalman(y, 1.0, sigma_v, sigma_e, variance=3000**2)[0]
    exact = Exact(logliks + log_prior[:, None] + log_prior, {"sigma_v": sigma_v, "sigma_e": sigma_e})
    exact.check(learner(model, draws=1024), [30, 60, 100])


def test_counts_match_quadrature():
    y = np.random.default_rng(3).poisson(np.exp(1 + 0.5 * ar1_series(40)))
    with pm.Model() as model:
        level = pm.Normal("level", 0, 1)
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(0.7 * x, 0.5),
            observation=lambda x: pm.Poisson.dist(pt.exp(level + x)),
            observed=y,
        )
    levels, width = midpoints(-2, 3.5, 55)

    def logliks(level):
        move = lambda new, old: stats.norm.pdf(new, 0.7 * old, 0.5)  # noqa: E731
        observe = lambda y, x, _: stats.poisson.pmf(y, np.exp(level + x))  # noqa: E731
        return oracles.quadrature(y, np.linspace(-5, 5, 101), 0.0, move, observe).increments.cumsum()

    log_joint = np.transpose([logliks(level) for level in levels]) + stats.norm.logpdf(levels) + np.log(width)
    Exact(log_joint, {"level": levels}).check(learner(model), [5, 20, 40])


def assert_honest(runs, exact):
    misses = np.array([run.log_evidence - exact for run in runs])
    claimed = np.sqrt(np.mean([run.log_evidence_error**2 for run in runs]))
    assert abs(misses.mean()) < 4 * claimed / np.sqrt(len(runs))
    assert abs(np.log(misses.std() / claimed)) < 4 / np.sqrt(2 * len(runs))


def test_the_error_of_the_evidence_is_honest():
    model, exact = ar1_model(Y[:40], filter="bootstrap"), exact_ar1(Y).log_evidence(40)
    assert_honest([learner(model, draws=128, random_seed=seed) for seed in range(40)], exact)


@pytest.mark.slow
def test_the_error_is_honest_where_small_shocks_blind_the_bootstrap_filter():
    rng, state, y = np.random.default_rng(3), np.log(7), []
    for _ in range(100):
        y.append(rng.poisson(10 * np.exp(state := rng.normal(3.8 + state - np.exp(state), 0.3))))
    with pm.Model() as model:
        sigma = pm.Uniform("sigma", 0.1, 1)
        smc.StateSpace(
            "y",
            initial=np.log(7),
            transition=lambda x: pm.Normal.dist(3.8 + x - pt.exp(x), sigma),
            observation=lambda x: pm.Poisson.dist(10 * pt.exp(x)),
            observed=y,
        )
    (sigmas, width), grid = midpoints(0.1, 0.7, 20), np.linspace(-30, 4, 1_700)
    chances = stats.poisson.pmf(np.array(y)[:, None], 10 * np.exp(grid))

    def loglik(sigma):
        def move(new, old):
            return np.exp(-0.5 * ((new - 3.8 - old + np.exp(old)) / sigma) ** 2) / (
                sigma * np.sqrt(2 * np.pi)
            )

        return oracles.quadrature(y, grid, np.log(7), move, lambda _, __, row: chances[row]).loglik

    exact = special.logsumexp([loglik(sigma) for sigma in sigmas]) + np.log(width / 0.9)
    assert_honest([learner(model, draws=64, random_seed=seed) for seed in range(40)], exact)


def test_a_renewal_that_one_lucky_proposal_dominates_is_repeated(monkeypatch):
    evaluate, rows_seen = Mover.evaluate, {0}

    def lucky_once_a_row(mover, positions, n_particles):
        members = evaluate(mover, positions, n_particles)
        members.loglik[:2] += 9 * (mover.n_rows not in rows_seen)
        rows_seen.add(mover.n_rows)
        return members

    monkeypatch.setattr(Mover, "evaluate", lucky_once_a_row)
    fitted = learner(ar1_model(Y[:30]))
    assert len(rows_seen) > 1
    exact_ar1(Y).check(fitted, [30])


def test_state_particles_grow_and_the_evidence_stays_right():
    fitted = learner(ar1_model(Y, filter="bootstrap"), n_particles=2)
    assert fitted.n_particles >= 16
    exact_ar1(Y).check(fitted, [40, 80])


def test_a_cloud_that_cannot_move_warns():
    with pytest.warns(RuntimeWarning, match="Raise `max_particles`"):
        learner(ar1_model(Y[:40], filter="bootstrap"), draws=64, n_particles=1, max_particles=1)


def test_other_terms_count_once():
    others = np.array([0.5, 0.3, 0.45])
    with ar1_model(Y[:10]) as model:
        pm.Normal("survey", model["phi"], 0.1, observed=others)
        pm.Potential("penalty", -3 * model["phi"])
    fitted = learner(model).update(Y[10:30]).update(Y[30:])
    exact = exact_ar1(Y)
    exact.log_joint += stats.norm.logpdf(others[:, None], PHI, 0.1).sum(axis=0) - 3 * PHI
    exact.check(fitted, [1, 30, 80])


def test_the_evidence_picks_the_true_model():
    persistent, independent = ar1_model(Y), model_of(smc.LGSS, 0.0, 1.4, 0.5, observed=Y)
    odds = learner(persistent).log_evidence - learner(independent).log_evidence
    expected = exact_ar1(Y).log_evidence(80) - oracles.lgss(Y, 0.0, 1.4, 0.5).loglik
    assert expected > 5
    assert odds == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize("filter", ["adapted", "exact"])
def test_draws_state_and_forecast_integrate_the_parameters_out(filter):
    fitted, exact = learner(ar1_model(Y[:12], filter=filter), draws=2000), exact_ar1(Y)
    _, means, variances = scalar_kalman(Y[:12], PHI, 1.0, 0.5)[:, -1]
    future = fitted.forecast(2)
    cases = [
        (future.posterior["phi"], PHI, 0.0),
        (future.states["y_state"], means, variances),
        (future.predictions["y"].sel(time=14), PHI**2 * means, PHI**4 * variances + PHI**2 + 1.25),
    ]
    for draws, centres, spreads in cases:
        mean, between = exact.moments(centres, 12)
        sd = np.sqrt(between**2 + exact.moments(spreads, 12)[0])
        assert abs(draws.mean() - mean) < 4 * sd / np.sqrt(500)
        assert abs(draws.std() / sd - 1) < 4 / np.sqrt(1000)
    mean, between = exact.moments(means, 12)
    sd = np.sqrt(between**2 + exact.moments(variances, 12)[0])
    assert fitted.filtered_state.to_dataarray().values == pytest.approx(
        [mean, sd], abs=4 * sd / np.sqrt(5000)
    )
    assert list(az.summary(fitted.idata).index) == ["phi"]


def test_filtering_at_fixed_parameters_never_runs_a_filter_again():
    y, fitted = ar1_series(400), learner(model_of(**random_walk(), steps=1), n_particles=512)
    exact = oracles.lgss(y, 1.0, 1.0, 1.0)
    for first in range(0, 400, 100):
        state = fitted.update(y[first : first + 100]).filtered_state
        assert abs(state["filtered_mean"] - exact.mean[first + 99, 0]) < 4 / np.sqrt(16 * 512 / 4)
    assert abs(fitted.log_evidence - exact.loglik) < 4 * fitted.log_evidence_error < 0.4
    assert fitted.history["sweeps"].sum() == 0


@pytest.mark.filterwarnings("error:.*lost the posterior")
def test_liu_west_is_close_and_stops_rerunning_filters():
    y = ar1_series(400)
    fitted = learner(ar1_model(y), method="liu-west", draws=2000)
    mean, sd = exact_ar1(y).moments(PHI, 400)
    draws = fitted.idata.posterior
    assert draws.attrs["approximate"]
    assert abs(draws["phi"].mean() - mean) < 0.5 * sd
    assert 0.7 < draws["phi"].std() / sd < 1.4
    assert fitted.history["sweeps"][128:].sum() == 0
    assert len(np.unique(draws["phi"])) > 1000


def test_liu_west_warns_when_the_posterior_leaves_its_cloud():
    y = np.append(ar1_series(150), ar1_series(400, phi=-0.7))
    with pytest.warns(RuntimeWarning, match="has moved far"):
        learner(ar1_model(y, filter="exact"), method="liu-west")

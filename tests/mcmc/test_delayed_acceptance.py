"""Reparameterised proposals with delayed acceptance leave the posterior exact however poor both are."""

from dataclasses import replace

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pmc_smc as smc
from pmc_smc.mcmc.adaptation import surrogate_fitting, trial_fitting, warmup
from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.kernel.blocks import joint_kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal, Mixture, fit_mixture
from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation
from pmc_smc.mcmc.kernel.surrogate import fit_surrogate
from pmc_smc.mcmc.loop.reparameterisation import EXPIT
from pmc_smc.mcmc.mixing import independent_time
from pmc_smc.mcmc.starting import find_start
from tests.mcmc.posteriors import assert_matches, grid, lgss_data, lgss_loglik, moments, sample

Y = lgss_data(30)
# Off centre, and so wide that many draws fall out of range.
MIXTURE = Mixture.single(
    np.array([0.7, 0.9]), np.diag([0.3, 0.6]), Reparameterisation(np.array([EXPIT, 1.0]))
)
LOPSIDED = Mixture(
    np.array([0.6, 0.3, 0.1]),
    np.array([[0.7, 0.9], [0.9, 1.3], [0.85, 0.6]]),
    np.array([[[0.2, 0.1], [-0.1, 0.2]], [[-0.05, 0], [0.1, 0.3]], [[0, 0.1], [0.1, 0]]]),
    reparam=MIXTURE.reparam,
)


def two_parameter_chain(rng):
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma_v", 2), 0.5, observed=Y)
    chain = Chain(smc.PMH(model=model).target, np.zeros(2))
    spec = chain.likelihoods[0].estimator.spec
    find_start(chain, [replace(spec.choice(), n_particles=8)], rng)
    return chain


def wrong_surrogate(rng):
    points = rng.normal([0.8, 1.0], 0.3, (200, 2))
    heights = -np.sum((points - [0.8, 1.0]) ** 2, axis=1) / 0.2 + np.sin(4 * points[:, 0]) + 3
    return fit_surrogate(points, heights, heights, np.ones(len(points)))[0]


@pytest.mark.parametrize(("overrelaxed", "delayed"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("mixture", [MIXTURE, LOPSIDED])
def test_a_poor_proposal_is_still_exact(mixture, overrelaxed, delayed):
    rng = np.random.default_rng(1)
    chain, proposal = two_parameter_chain(rng), BlockProposal(np.eye(2), 0.3, mixture, 1.0, overrelaxed)
    surrogate = wrong_surrogate(rng) if delayed else None
    chain.load(joint_kernel(2, 1).with_block(proposal=proposal, surrogate=surrogate))
    draws = chain.observe(60_000, rng)[0].points[None]
    idata = az.from_dict({"posterior": {"phi": np.tanh(draws[..., 0] / 2), "sigma_v": np.exp(draws[..., 1])}})
    points = grid(300, phi=(-1, 1), sigma_v=(0.2, 2.5))
    exact = moments(points, lgss_loglik(Y, **points, sigma_e=0.5) - points["sigma_v"] ** 2 / 8)
    assert_matches(idata, exact)


def test_an_overrelaxed_move_between_components_is_reversible_and_crosses_the_centre():
    weights = LOPSIDED.students[0]
    joint = weights[:, None] * np.diff(LOPSIDED.partners, prepend=0)
    np.testing.assert_allclose(joint, joint.T, atol=1e-14)
    np.testing.assert_allclose(joint.sum(axis=1), weights)
    centred = LOPSIDED.means - LOPSIDED.weights @ LOPSIDED.means
    assert np.all(np.diag(centred.T @ joint[:3, :3] @ centred) < 0)


def test_a_surrogate_that_rises_without_end_does_not_lead_warm_up_away(monkeypatch):
    def rising(points, log_densities, values, masses):
        surrogate, unseen = fit_surrogate(points, log_densities, values, masses)
        coefficients = surrogate.coefficients.copy()
        coefficients[np.flatnonzero(surrogate.factors == 0)[-1]] += 1
        return replace(surrogate, coefficients=coefficients, rates=np.abs(surrogate.rates)), unseen

    def watched(chain, kernel, weighted, mixture, rng):
        fit = surrogate_fitting.fit_delayed_acceptance(chain, kernel, weighted, mixture, rng)
        before, after = (
            np.linalg.norm(m.overall(mixture.reparam)[1], axis=1) for m in (mixture, fit.mixture)
        )
        growths.append(np.max(after / before))
        return fit

    growths = []
    monkeypatch.setattr(surrogate_fitting, "fit_surrogate", rising)
    monkeypatch.setattr(trial_fitting, "fit_delayed_acceptance", watched)
    with pm.Model() as model:
        smc.LGSS("y", 0.7, pm.LogNormal("sigma_v", 0, 1), pm.LogNormal("sigma_e", -1, 1), observed=Y)
    idata = sample(model)
    points = grid(400, sigma_v=(0, 3), sigma_e=(0, 3))
    prior = stats.lognorm.logpdf(points["sigma_v"], 1) + stats.lognorm.logpdf(
        points["sigma_e"], 1, scale=1 / np.e
    )
    assert_matches(idata, moments(points, lgss_loglik(Y, 0.7, **points) + prior))
    assert max(growths) < 10


def test_warm_up_starts_again_after_a_fit_that_went_astray(monkeypatch):
    class Astray(trial_fitting.TrialFitter):
        def _propose(self, mixture, noise):
            super()._propose(Mixture.single(np.full(2, 0.5), 1e3 * np.eye(2), self._reparam), noise)

    fitters = iter([Astray, trial_fitting.TrialFitter])
    monkeypatch.setattr(warmup, "TrialFitter", lambda *arguments: next(fitters)(*arguments))
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma_v", 2), 0.5, observed=Y)
    idata = pm.sample(model=model, chains=1, cores=1, random_seed=1, progressbar=False)
    assert idata.sample_stats.pmh_iterations.max() < 30
    assert az.ess(idata)["sigma_v"] > 400


def test_a_mixture_can_be_fitted_to_points_far_outside_the_last():
    points = np.linspace(0, 1e12, 50)[:, None] * np.ones(3)
    fitted = fit_mixture(points, np.ones(50), 10, Mixture.single(np.zeros(3), np.eye(3)))
    assert np.isfinite(fitted.logpdf(points)).all()


def test_the_compiled_loop_and_the_fit_agree_on_a_mixtures_density():
    rng = np.random.default_rng(2)
    kernel = joint_kernel(2, 1).with_block(
        proposal=BlockProposal(np.eye(2), 0.3, MIXTURE, 1.0), surrogate=wrong_surrogate(rng)
    )
    points, heights, corrections = two_parameter_chain(rng).sample_surrogate(kernel, 500, rng)
    np.testing.assert_allclose(heights - corrections, MIXTURE.logpdf(points), rtol=1e-9)


def test_a_surrogate_predicts_a_skewed_density_at_points_that_it_has_not_seen():
    rng = np.random.default_rng(3)
    points = np.c_[np.log(rng.gamma(3, size=400)), rng.standard_normal(400)]
    truth = 4 * points[:, 0] - 1.3 * np.exp(points[:, 0]) - (points[:, 1] - 0.3 * points[:, 0]) ** 2 / 2
    noisy = truth + rng.normal(-0.045, 0.3, 400)
    _, unseen = fit_surrogate(points, noisy, noisy, special.softmax(truth))
    assert np.sqrt(np.average((unseen - truth) ** 2, weights=np.exp(truth))) < 0.3 / 2


def test_the_predicted_time_is_that_of_a_two_state_chain():
    """Target (1/2, 1/2) and proposal (1/4, 3/4) leave the states with probabilities 1/2 and 1."""
    states = np.repeat([0, 1], 5_000)
    predicted = independent_time(np.zeros(10_000), np.log([0.25, 0.75])[states], np.zeros(10_000))
    assert predicted == pytest.approx((3 + 1) / 2, rel=1e-3)


def test_a_ridge_that_the_transforms_bend():
    """The intercept and the slope lie on a thin, straight ridge, until the slope's logit is taken."""
    y = 30 + lgss_data(40, phi=0.5, sigma_v=0.3, sigma_e=0.3)
    with pm.Model() as model:
        intercept, phi = pm.Normal("intercept", 0, 30), pm.Uniform("phi", -1, 1)
        smc.StateSpace(
            "y",
            initial=30.0,
            transition=lambda x: pm.Normal.dist(intercept + phi * x, 0.3),
            observation=lambda x: pm.Normal.dist(x, 0.3),
            observed=y,
        )
    points = grid(300, drift=(-0.5, 0.5), phi=(-1, 1))
    drift, phi = points.pop("drift"), points["phi"]
    points["intercept"] = drift + 30 * (1 - phi)
    means = [30 + drift * (1 - phi**t) / (1 - phi) for t in range(1, len(y) + 1)]
    loglik = lgss_loglik([value - mean for value, mean in zip(y, means, strict=True)], phi, 0.3, 0.3)
    assert_matches(sample(model), moments(points, loglik + stats.norm(0, 30).logpdf(points["intercept"])))

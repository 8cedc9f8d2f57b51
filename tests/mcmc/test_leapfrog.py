"""Leapfrog proposals against exact posteriors of linear regressions with autoregressive errors."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import linalg, stats

import pmc_smc as smc
from pmc_smc.machine.callbacks import callback
from pmc_smc.mcmc.adaptation.warmup import Warmup
from pmc_smc.mcmc.leapfrog.surface import Surface
from pmc_smc.mcmc.leapfrog.trajectory import Integrator
from pmc_smc.mcmc.target import Target
from tests.mcmc.posteriors import assert_matches, lgss_data, sample

ROWS, COUNT, PHI, SIGMA_V, SIGMA_E = 30, 11, 0.7, 1.0, 0.5
DESIGN = np.random.default_rng(1).standard_normal((ROWS, COUNT)) + 0.5
_RESPONSE = linalg.toeplitz(PHI ** np.arange(ROWS), np.zeros(ROWS))
NOISE = SIGMA_V**2 * _RESPONSE @ _RESPONSE.T + SIGMA_E**2 * np.eye(ROWS)
ERRORS = lgss_data(ROWS, PHI, SIGMA_V, SIGMA_E)


def series(mean, y, **options):
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Normal.dist(PHI * x, SIGMA_V),
        observation=lambda x, mean: pm.Normal.dist(mean + x, SIGMA_E),
        covariates={"mean": mean},
        observed=y,
        **options,
    )


def conjugate(y, tau):
    """The coefficients' means and variances under a normal prior of this sd, and the log evidence."""
    covariance = np.linalg.inv(DESIGN.T @ np.linalg.solve(NOISE, DESIGN) + np.eye(COUNT) / tau**2)
    evidence = stats.multivariate_normal.logpdf(y, cov=NOISE + tau**2 * DESIGN @ DESIGN.T)
    return covariance @ DESIGN.T @ np.linalg.solve(NOISE, y), covariance.diagonal(), evidence


def fit(model, draws=600):
    step = smc.PMH(model=model)
    trace = sample(model, step=step, draws=draws)
    assert step.kernel.blocks[0].leapfrog
    return trace, step.kernel.blocks[0].leapfrog


def add_to_approximation(monkeypatch, term):
    """`term` gives a value and its gradient, which the filter does not see."""

    def bound(position, result):
        return callback(lambda: np.copyto(result, term(position)))

    monkeypatch.setattr(Target, "exact", SimpleNamespace(bound=bound))


def gaussian_surface():
    with pm.Model() as model:
        series(DESIGN @ pm.Normal("beta", shape=COUNT), ERRORS)
    target = Target(model, [model.rvs_to_values[model["beta"]]], model.initial_point())
    return Surface(target, np.zeros(COUNT), np.empty(0))


def test_a_step_of_any_size_is_exact_on_a_gaussian():
    surface, momentum = gaussian_surface(), np.linspace(-2, 2, COUNT)
    root = np.linalg.cholesky(np.linalg.inv(DESIGN.T @ np.linalg.solve(NOISE, DESIGN) + np.eye(COUNT)))
    start, mean = surface.at(np.ones(COUNT)), conjugate(ERRORS, 1.0)[0]
    end, _, log_ratio, swing = Integrator(surface, root, np.zeros(COUNT))(start, momentum, 1.2, 2)
    assert end.point == pytest.approx(mean + np.cos(2.4) * (1 - mean) + np.sin(2.4) * root @ momentum)
    assert (end.log_density - start.log_density + log_ratio, swing) == pytest.approx((0, 0), abs=1e-6)


def test_ctrl_c_in_a_python_part_ends_the_trajectory(monkeypatch):
    calls = []

    def term(position):
        calls.append(position)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return 0

    add_to_approximation(monkeypatch, term)
    surface = gaussian_surface()
    integrate, start = Integrator(surface, 0.1 * np.eye(COUNT), np.zeros(COUNT)), surface.at(np.ones(COUNT))
    with pytest.raises(KeyboardInterrupt):
        integrate(start, np.ones(COUNT), 0.1, 50)
    assert len(calls) == 3


def test_a_biased_approximation_is_corrected_and_leaves_the_posterior_exact(monkeypatch):
    y = DESIGN @ np.linspace(-1, 1, COUNT) + ERRORS
    mean, variance, _ = conjugate(y, 1.0)
    bias = 0.4 / np.sqrt(variance)
    add_to_approximation(monkeypatch, lambda position: (bias @ position, *bias))
    with pm.Model() as model:
        series(DESIGN @ pm.Normal("beta", shape=COUNT), y, filter="twisted")
    trace, leapfrog = fit(model)
    assert_matches(trace, {"beta": (mean, np.sqrt(variance))})
    assert leapfrog.basins[0].correction == pytest.approx(-bias, rel=0.1)


def test_walks_find_the_mass_that_the_approximation_misses(monkeypatch):
    """The data do not see `level`, but the approximation has a cliff half an sd above its mean."""

    def cliff(position):
        past = max(position[0] - 0.5, 0)
        return -10 * past**2, -20 * past, *np.zeros(COUNT)

    add_to_approximation(monkeypatch, cliff)
    with pm.Model() as model:
        series(1e-6 * pm.Normal("level") + DESIGN @ pm.Normal("beta", shape=COUNT), ERRORS)
    trace, leapfrog = fit(model, draws=400)
    assert 0 in leapfrog.basins[0].held
    assert_matches(trace, {"level": (0, 1), "beta": (conjugate(ERRORS, 1.0)[0], None)}, least_ess=150)


@pytest.mark.parametrize(
    "prior",
    [
        lambda tau: pm.Gamma("child", mu=2, sigma=tau, shape=3),
        lambda tau: pm.InverseGamma("child", mu=2, sigma=tau, shape=3),
        lambda tau: pm.Beta("child", mu=0.3, sigma=tau, shape=3),
        lambda tau: pm.MvNormal("child", np.ones(3), tau**2 * np.eye(3)),
        lambda tau: pm.ZeroSumNormal("child", tau, shape=4)[:3],
    ],
)
def test_a_narrow_prior_is_a_standard_normal_on_the_surface(prior):
    with pm.Model() as model:
        series(DESIGN[:, :3] @ prior(pm.HalfNormal("tau")), ERRORS)
    target = Target(model, model.value_vars[:2], model.initial_point())
    point = np.array([np.log(1e-4), -1, 0.5, 2])
    surface = Surface(target, np.zeros(4), np.zeros(3))
    assert surface.at(point).gradient == pytest.approx([1, 1, -0.5, -2], abs=0.01)


def test_a_centred_prior_is_sampled_down_the_neck_of_its_funnel():
    logs = np.linspace(-12, 2, 400)
    means, variances, evidences = map(
        np.array, zip(*(conjugate(ERRORS, np.exp(s)) for s in logs), strict=True)
    )
    weights = np.exp(evidences + stats.norm.logpdf(logs, -2, 1.5))
    weights /= weights.sum()
    with pm.Model() as model:
        series(DESIGN @ pm.Normal("beta", 0, pt.exp(pm.Normal("log_tau", -2, 1.5)), shape=COUNT), ERRORS)
    trace = sample(model, draws=600)
    mean, centre = weights @ means, weights @ logs
    exact = {
        "beta": (mean, np.sqrt(weights @ (variances + means**2) - mean**2)),
        "log_tau": (centre, np.sqrt(weights @ logs**2 - centre**2)),
    }
    assert_matches(trace, exact, least_ess=250)


def test_modes_get_their_shares():
    """The data see only the size of `level`, and its prior favours one sign."""
    y = 8 + ERRORS
    with pm.Model() as model:
        series(abs(pm.Normal("level", 2, 6)) + DESIGN @ pm.Normal("beta", 0, 0.3, shape=COUNT), y)
    trace, leapfrog = fit(model)
    spread = NOISE + 0.3**2 * DESIGN @ DESIGN.T
    levels = np.linspace(-14, 14, 1_000)
    weights = stats.multivariate_normal.pdf(y - abs(levels)[:, None], cov=spread) * stats.norm.pdf(
        levels, 2, 6
    )
    assert len(leapfrog.basins) == 2
    assert_matches(trace, {"level": (np.average(levels, weights=weights), None)}, least_ess=150)


def test_a_useless_approximation_makes_way_for_the_other_proposals(monkeypatch):
    add_to_approximation(monkeypatch, lambda _: (0, *np.full(COUNT, np.nan)))
    y = DESIGN @ np.linspace(-1, 1, COUNT) + ERRORS
    with pm.Model() as model:
        series(DESIGN @ pm.Normal("beta", shape=COUNT), y)
    assert_matches(sample(model, draws=300), {"beta": (conjugate(y, 1.0)[0], None)}, least_ess=150)


@pytest.mark.parametrize(("time", "leaps"), [(1e4, True), (20, False)])
def test_few_coordinates_get_gradients_if_the_mixture_proves_slow(monkeypatch, time, leaps):
    plain = Warmup._without_gradients

    def slow(self, kernel):
        return self._tuned((yield from plain(self, kernel)).kernel, time)

    monkeypatch.setattr(Warmup, "_without_gradients", slow)
    with pm.Model() as model:
        series(DESIGN[:, 0] * pm.Normal("beta"), ERRORS)
    trace = sample(model, step=(step := smc.PMH(model=model)), draws=300)
    precision = 1 + DESIGN[:, 0] @ (weights := np.linalg.solve(NOISE, DESIGN[:, 0]))
    assert bool(step.kernel.blocks[0].leapfrog) == leaps
    assert_matches(trace, {"beta": (weights @ ERRORS / precision, precision**-0.5)}, least_ess=150)


def test_a_skewed_scale_has_its_posterior_and_the_run_can_be_resumed():
    """The scale is all but unseen, and the design is large enough to be multiplied apart."""
    design = np.tile(DESIGN, (4, 1))
    with pm.Model() as model:
        mean = design @ pm.Normal("beta", shape=COUNT) + 1e-6 * pm.HalfNormal("scale")
        series(mean, np.tile(ERRORS, 4))
    whole, leapfrog = fit(model)
    assert list(leapfrog.skew.coordinates) == [COUNT]
    assert_matches(whole, {"scale": (stats.halfnorm.mean(), stats.halfnorm.std())})
    resumed = smc.resume(whole.isel(draw=slice(20)), 10, model=model, cores=1, progressbar=False)
    assert resumed.posterior["beta"].equals(whole.posterior["beta"][:, :30])

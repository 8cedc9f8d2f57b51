"""Exact posteriors on grids, and the check of draws against them."""

import arviz as az
import numpy as np
import pymc as pm
from scipy import signal

import pmc_smc as smc


def sample(model, **options):
    defaults = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    return pm.sample(model=model, compute_convergence_checks=False, **defaults | options)


def autoregression(phi, shocks):
    return signal.lfilter([1], [1, -phi], shocks)


def lgss_data(length, phi=0.7, sigma_v=1.0, sigma_e=0.5, seed=0):
    shocks, errors = np.random.default_rng(seed).standard_normal((2, length))
    return autoregression(phi, sigma_v * shocks) + sigma_e * errors


def lgss_loglik(y, phi, sigma_v, sigma_e, variance=0.0):
    """The Kalman likelihood, for arrays of parameters."""
    mean = total = 0.0
    for value in y:
        mean, variance = phi * mean, phi**2 * variance + sigma_v**2
        spread = variance + sigma_e**2
        total = total - 0.5 * (np.log(2 * np.pi * spread) + (value - mean) ** 2 / spread)
        mean, variance = mean + variance / spread * (value - mean), variance * sigma_e**2 / spread
    return total


def grid(count, **bounds):
    axes = [low + (high - low) * (np.arange(count) + 0.5) / count for low, high in bounds.values()]
    return dict(zip(bounds, np.meshgrid(*axes, indexing="ij"), strict=True))


def moments(points, log_density):
    """Each coordinate's mean and sd."""
    weights = np.exp(log_density - log_density.max())
    weights /= weights.sum()
    means = {name: (weights * values).sum() for name, values in points.items()}
    return {
        name: (mean, np.sqrt((weights * (points[name] - mean) ** 2).sum())) for name, mean in means.items()
    }


def phi_model(y, **options):
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), 1.0, 0.5, observed=y, **options)
    return model


def phi_posterior(y):
    points = grid(2_000, phi=(-1, 1))
    return moments(points, lgss_loglik(y, points["phi"], 1.0, 0.5))


def assert_matches(idata, exact, least_ess=400):
    """Means, and sds where given, are within four Monte Carlo standard errors of `exact`."""
    for name, (mean, sd) in exact.items():
        draws = idata.posterior[name]
        assert float(az.ess(draws).min()) > least_ess, name
        for estimate, truth, method in ((draws.mean, mean, "mean"), (draws.std, sd, "sd")):
            if truth is not None:
                errors = (estimate(("chain", "draw")) - truth) / az.mcse(draws, method=method)
                assert float(abs(errors).max()) < 4, f"{method} of {name}"

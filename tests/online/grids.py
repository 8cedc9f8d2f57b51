"""Exact posteriors through time, by summing exact likelihoods over a grid of parameters."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import special, stats

import pmc_smc as smc


def learner(model, **options):
    return smc.SMC2(model, **{"draws": 512, "random_seed": 1, "cores": 1, "progressbar": False} | options)


def ar1_series(length, phi=0.7, seed=0):
    rng, state, states = np.random.default_rng(seed), 0.0, []
    for shock in rng.standard_normal(length):
        states.append(state := phi * state + shock)
    return np.array(states) + 0.5 * rng.standard_normal(length)


def ar1_model(y, sigma_v=1.0, sigma_e=0.5, low=-1, **options):
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", low, 1), sigma_v, sigma_e, observed=y, **options)
    return model


def scalar_kalman(y, phi, sigma_v, sigma_e, mean=0.0, variance=0.0):
    """Log-likelihoods, filtered means and variances as (row, *grid), for parameters that broadcast."""
    rows, total = [], 0.0
    for value in y:
        mean, variance = phi * mean, phi**2 * variance + sigma_v**2
        if not np.isnan(value).any():
            spread = variance + sigma_e**2
            total = total - 0.5 * (np.log(2 * np.pi * spread) + (value - mean) ** 2 / spread)
            mean, variance = mean + variance / spread * (value - mean), variance * sigma_e**2 / spread
        rows.append(np.broadcast_arrays(total, mean, variance))
    return np.moveaxis(rows, 1, 0)


def midpoints(low, high, count):
    width = (high - low) / count
    return low + width * (np.arange(count) + 0.5), width


@dataclass
class Exact:
    log_joint: np.ndarray  # (row, *grid): the log of prior mass times likelihood.
    values: dict

    def log_evidence(self, n_rows):
        return special.logsumexp(self.log_joint[n_rows - 1])

    def moments(self, values, n_rows):
        weights = special.softmax(self.log_joint[n_rows - 1])
        mean = np.sum(weights * values)
        return mean, np.sqrt(np.sum(weights * (values - mean) ** 2))

    def check(self, fitted, times):
        """Within four standard errors. For moments, copies are taken to cut the ESS to a quarter."""
        for n_rows in times:
            history = fitted.history.isel({fitted.history["ess"].dims[0]: n_rows - 1})
            error, ess = float(history["log_evidence_error"]), float(history["ess"]) / 4
            assert error < 0.15
            assert abs(history["log_evidence"] - self.log_evidence(n_rows)) < 4 * error
            for name, values in self.values.items():
                mean, sd = self.moments(values, n_rows)
                assert abs(history["mean"][name] - mean) < 4 * sd / np.sqrt(ess)
                assert abs(history["sd"][name] / sd - 1) < 4 / np.sqrt(ess)


PHI, _WIDTH = midpoints(-1, 1, 400)


def exact_ar1(y, sigma_v=1.0, sigma_e=0.5):
    logliks = scalar_kalman(y, PHI, sigma_v, sigma_e)[0]
    return Exact(logliks + stats.uniform(-1, 2).logpdf(PHI) + np.log(_WIDTH), {"phi": PHI})

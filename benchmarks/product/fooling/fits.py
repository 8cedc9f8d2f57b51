"""Fit a family under default settings, and say how far each fit is from its exact posterior."""

import importlib
import warnings

import numpy as np
import pymc as pm
from arviz_stats.base import array_stats

from benchmarks.harness.clock import timed

LEVELS = (0.01, 0.99)


def errors(chains: np.ndarray, values: np.ndarray, masses: np.ndarray) -> list[float]:
    """Of the mean, and of the share of draws below each exact quantile, in Monte Carlo standard errors."""
    masses = masses / masses.sum()
    mean = masses @ values
    sd = np.sqrt(masses @ (values - mean) ** 2)
    found = [(chains.mean() - mean) / sd * np.sqrt(array_stats.ess(chains, method="mean"))]
    for level in LEVELS:
        share = np.mean(chains < np.interp(level, np.cumsum(masses) - masses / 2, values))
        # The ESS is at the same level, so a chain that stays long in a tail is judged by what it is worth.
        worth = array_stats.ess(chains, method="quantile", prob=level)
        found.append(2 * (np.arcsin(np.sqrt(share)) - np.arcsin(np.sqrt(level))) * np.sqrt(worth))
    return [float(each) for each in found]


def fit(module: str, title: str, seed: int) -> dict:
    build = importlib.import_module(f"benchmarks.product.fooling.{module}").FAMILIES[title]
    model, reference = build(np.random.default_rng(seed))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        trace, seconds = timed(
            lambda: pm.sample(model=model, chains=2, cores=1, random_seed=seed, progressbar=False, quiet=True)
        )
    draws = {name: trace.posterior[name].values for name in reference}
    return {
        "errors": [errors(draws[name], *exact) for name, exact in reference.items()],
        "ess": min(float(array_stats.ess(chains, method="bulk")) for chains in draws.values()),
        "seconds": seconds,
        "warned": any("PMH" in str(each.message) for each in caught),
        "filters": trace.sample_stats["pmh_filter"].values[:, 0].tolist(),
        "particles": trace.sample_stats["pmh_n_particles"].values[:, 0].tolist(),
    }


def fit_family(module: str, title: str, seeds: int) -> dict:
    return {"title": title, "fits": [fit(module, title, seed) for seed in range(1, seeds + 1)]}

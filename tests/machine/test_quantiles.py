"""Weighted quantiles by histograms equal those of a sort."""

import numpy as np

from pmc_smc.machine.quantiles import weighted_quantiles


def test_they_equal_numpys_whatever_the_spread_and_the_ties():
    rng, levels = np.random.default_rng(0), np.array([1e-9, 0.03, 0.5, 0.97, 1 - 1e-9])
    normal = rng.normal(size=3001)
    values = np.array(
        [
            normal,
            np.round(normal),
            0 * normal,
            np.exp(150 * normal),
            1e308 * np.tanh(normal),
            1 + 1e-15 * normal,
        ]
    )
    weights = rng.exponential(size=values.shape) * (rng.random(values.shape) < 0.7)
    weights /= weights.sum(axis=1, keepdims=True)
    expected = np.quantile(values, levels, axis=1, weights=weights, method="inverted_cdf").T
    weighted_quantiles(values, weights, levels, found := np.empty_like(expected))
    np.testing.assert_array_equal(found, expected)

"""A small run of the calibration benchmark, and of the test that judges it."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.product import calibration
from benchmarks.uniformity import Uniformity

DATA_SETS = 50


def rejected(run):
    found = {name: Uniformity.of(ranks) for name, ranks in run["ranks"].items()}
    return {name: each for name, each in found.items() if each.is_rejected(len(found))}


@pytest.mark.slow
def test_default_sampler_is_calibrated():
    assert not rejected(calibration.default_sampler("lgss", DATA_SETS))


def test_reestimating_the_current_likelihood_is_caught():
    """It favours quiet filters, and so a large sigma_e. Slow mixing alone would not shift the ranks."""
    found = rejected(calibration.reestimating_sampler("lgss", data_sets=20))
    assert found["sigma_e"].too_high > 4


def test_uniform_ranks_give_uniform_p_values():
    p_values = [Uniformity.of(ranks).p_value for ranks in np.random.default_rng(1).random((1000, DATA_SETS))]
    assert stats.kstest(p_values, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    ("posterior", "fault"), [(stats.norm(0.5, 1), "too_high"), (stats.norm(0, 1.5), "too_wide")]
)
def test_a_wrong_posterior_is_rejected_for_its_fault(posterior, fault):
    found = Uniformity.of(posterior.cdf(np.random.default_rng(1).normal(size=400)))
    assert found.is_rejected(4)
    assert getattr(found, fault) > 4

"""The two tables of Dahlin and Schön's tutorial, on its own data, by the example's own code."""

import numpy as np
import pytest

from examples import tutorial


@pytest.fixture(scope="module")
def series(reference_data):
    return reference_data("dahlin_lgss_T500")["y"].to_numpy()


def test_state_error_against_particle_count(series):
    table = tutorial.state_error(series[:250], runs=5)
    np.testing.assert_allclose(
        table.loc["log bias"], [-3.70, -3.96, -4.57, -4.85, -5.19, -5.67, -6.08], atol=0.15
    )
    np.testing.assert_allclose(
        table.loc["log MSE"], [-6.94, -7.49, -8.72, -9.29, -9.91, -10.87, -11.67], atol=0.3
    )


@pytest.mark.slow
def test_posterior_against_length(series):
    table = tutorial.posterior_against_length(series, [10, 20, 50, 100, 200, 500], draws=500)
    means = [0.5942, 0.7860, 0.7566, 0.7261, 0.6937, 0.7198]
    variances = np.array([0.04429, 0.01388, 0.00920, 0.00593, 0.00269, 0.00101])
    errors = table.loc["its error"]
    np.testing.assert_array_less(abs(table.loc["mean"] - means), 4 * errors)
    # A near-Gaussian's variance has the standard error sqrt(2) sd times that of its mean.
    np.testing.assert_array_less(abs(table.loc["variance"] - variances), 4 * np.sqrt(2 * variances) * errors)

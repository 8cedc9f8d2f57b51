"""`pit` and `residual` against exact answers, and under the true model."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from tests.analysis import references as known


@pytest.mark.parametrize("outlier", [60.0, -60.0])
def test_a_linear_models_residuals_are_statsmodels(outlier):
    y = np.append(known.Y, outlier)
    exact = known.linear_reference(y=y).standardized_forecasts_error[0] + 0 * y
    result = smc.filter_states({"phi": known.PHI}, model=known.linear_model("exact", y))
    np.testing.assert_allclose(result["residual"], exact, rtol=1e-6)
    np.testing.assert_allclose(result["pit"], stats.norm.cdf(exact), rtol=1e-3)
    model = known.linear_model("bootstrap", y, n_particles=4000)
    found = smc.filter_states({"phi": known.PHI}, model=model, random_seed=1)
    # A mean of 1,000 effective particles has an sd of 0.03, and their spread one of 2%.
    np.testing.assert_allclose(found["residual"], exact, atol=0.1, rtol=0.06)


def test_draws_mix_their_probabilities():
    model = known.linear_model("exact")
    each = [smc.filter_states({"phi": phi}, model=model)["pit"] for phi in (-0.5, 0.9)]
    mixed = smc.filter_states(known.trace_of(2, phi=[-0.5, 0.9]), model=model)["pit"]
    np.testing.assert_allclose(mixed, np.mean(each, axis=0))


def test_a_count_lies_within_its_own_step():
    result = smc.filter_states({}, model=known.markov_model(filter="exact"), random_seed=1)
    chances = result["predicted_probability"].values
    low, high = (
        np.vecdot(chances, stats.poisson.cdf(known.COUNTS[:, None] - k, known.RATES)) for k in (1, 0)
    )
    assert np.all((low < result["pit"]) & (result["pit"] < high))


def mixed_counts(observed=None):
    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(0.9 * x, 0.5),
            observation=lambda x: [
                pm.Poisson.dist(pt.exp(x - 1)),
                pm.Binomial.dist(3, pt.sigmoid(x)),
                pm.NegativeBinomial.dist(mu=pt.exp(x), alpha=2),
                pm.Censored.dist(pm.Normal.dist(x), 0, None),
            ],
            filter="bootstrap",
            n_particles=300,
            **({"steps": 600} if observed is None else {"observed": observed}),
        )
    return model


def test_the_true_models_residuals_are_independent_normals():
    y = smc.simulate({}, draws=1, model=mixed_counts(), random_seed=1).predictions["y"].values[0, 0]
    y[5, 0] = y[9] = np.nan
    result = smc.filter_states(known.trace_of(3), quantiles=(), model=mixed_counts(y), random_seed=1)
    np.testing.assert_array_equal(result["pit"].isnull(), np.isnan(y))
    for residuals in result["residual"].values[10:].T:
        assert stats.kstest(residuals, "norm").pvalue > 1e-3
        assert abs(residuals.std() - 1) < 4 / np.sqrt(2 * len(residuals))
        assert abs(np.corrcoef(residuals[1:], residuals[:-1])[0, 1]) < 4 / np.sqrt(len(residuals))


def test_the_plot_shows_the_residuals_their_order_and_their_autocorrelation():
    plt.switch_backend("Agg")
    result = smc.filter_states({"phi": -0.5}, model=known.linear_model("exact", known.COUNTS))
    residuals = result["residual"].values
    drawn = smc.plot_residuals(result, max_lag=2, backend="matplotlib").viz["dots"]
    centred = residuals - residuals.mean()
    correlations = [centred[lag:] @ centred[:-lag] / (centred @ centred) for lag in (1, 2)]
    for dots, expected in zip(drawn.values(), [residuals, np.sort(residuals), correlations], strict=True):
        np.testing.assert_allclose(dots.item().get_offsets()[:, 1], expected)
    plt.close("all")

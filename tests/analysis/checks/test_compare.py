"""`compare` ranks models by their one-step scores, with standard errors that match their spread."""

import numpy as np
import pymc as pm
import pytest
from scipy.signal import lfilter

import pmc_smc as smc
from pmc_smc.analysis.scores import variance_of_total
from tests.analysis import references as known


def series(rng, shape, phi):
    return lfilter([1], [1, -phi], rng.normal(size=shape))


def test_the_true_model_of_three_comes_first():
    rng = np.random.default_rng(1)
    y = known.SIGMA_V * series(rng, 1000, 0.8) + rng.normal(0, known.SIGMA_E, 1000)
    y[7], phis = np.nan, {"none": 0.0, "true": 0.8, "weak": 0.4}
    model = known.linear_model("exact", y)
    table = smc.compare({name: ({"phi": phi}, model) for name, phi in phis.items()})
    assert table["rank"].to_dict() == {"true": 0, "weak": 1, "none": 2}
    exact = np.array([known.linear_reference(phis[name], y).llf for name in table.index])
    np.testing.assert_allclose(table["elpd"], exact, rtol=1e-6)
    np.testing.assert_allclose(table["elpd_diff"], exact - exact[0], rtol=1e-5)
    assert np.all(table["p_worse"][1:] > 0.99)
    assert table["weight"].sum() == pytest.approx(1) and table["weight"]["true"] > 0.7


@pytest.mark.parametrize(("n_series", "phi", "shared"), [(1, 0.0, 0), (1, 0.8, 0), (8, 0.6, 0), (8, 0.0, 1)])
def test_the_standard_error_is_the_spread_of_the_total(n_series, phi, shared):
    rng = np.random.default_rng(1)
    scores = series(rng, (100, n_series, 1000), phi) + shared * rng.normal(size=(100, 1, 1000))
    exact = np.sqrt(1000 * (n_series / (1 - phi) ** 2 + shared * n_series**2))
    # The estimate errs on the side of caution.
    assert 0.95 < np.mean([np.sqrt(variance_of_total(each)) for each in scores]) / exact < 1.2


def test_intervals_cover_a_total_of_skewed_and_persistent_terms():
    """As the scores of a model that ignores persistence are. With no widening, 89% are covered."""
    terms = series(np.random.default_rng(1), (2000, 1, 300), 0.7)[..., 100:] ** 2
    errors = np.sqrt([variance_of_total(each) for each in terms])
    gaps = terms.sum(axis=(1, 2)) - 200 / (1 - 0.7**2)
    assert np.mean(np.abs(gaps) < 1.96 * errors) > 0.91
    assert errors.mean() < 1.3 * gaps.std()


def test_rows_that_a_diffuse_start_uses_up_count_for_no_model():
    fits = {}
    for name, start in {"flat": pm.Flat.dist(), "wide": pm.Normal.dist(0, 1e4)}.items():
        with pm.Model() as model:
            smc.LGSS(name, 1.0, 1.0, 1.0, x0=start, observed=known.Y, filter="exact")
        fits[name] = ({}, model)
    np.testing.assert_allclose(smc.compare(fits)["elpd_diff"], 0, atol=1e-5)


def test_fits_that_cannot_be_compared_are_refused():
    fit = ({"phi": 0.5}, known.linear_model("exact"))
    with pytest.raises(ValueError, match="'a' and 'b' observe different data"):
        smc.compare({"a": fit, "b": ({"phi": 0.5}, known.linear_model("exact", 2 * known.Y))})
    with pytest.raises(TypeError, match="does not hold its model"):
        smc.compare({"a": fit, "b": known.trace_of(2)})
    with pytest.raises(ValueError, match="two fits or more"):
        smc.compare({"a": fit})

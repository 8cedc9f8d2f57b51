"""Several state-space variables, and many parameters."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pmc_smc as smc
from tests.online.grids import PHI, Exact, ar1_series, exact_ar1, learner, midpoints, scalar_kalman

A, B = ar1_series(40), ar1_series(30, seed=1)


def two_variables(a, b):
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1)
        smc.LGSS("a", phi, 1.0, 0.5, observed=a, filter="exact")
        smc.LGSS("b", phi, 0.8, 0.7, observed=b, filter="bootstrap")
    return model


def test_several_variables_share_their_parameters(tmp_path):
    fitted = learner(two_variables(A[:10], B[:5])).update({"a": A[10:30], "b": B[5]})
    fitted.save(tmp_path / "learner.nc")
    resumed = smc.SMC2.load(tmp_path / "learner.nc", two_variables(A[:10], B[:5]), progressbar=False)
    tree, again = (each.update({"b": B[6:]}).update({"a": A[30:]}).forecast(2) for each in (fitted, resumed))
    xr.testing.assert_identical(tree, again)
    logliks, means, _ = scalar_kalman(B, PHI, 0.8, 0.7)
    exact = Exact(np.tile(exact_ar1(A).log_joint[-1] + logliks[-1], (70, 1)), {"phi": PHI})
    exact.check(fitted, [70])
    assert fitted.n_observations == 70
    assert abs(fitted.filtered_state["b_filtered_mean"] - exact.moments(means[-1], 70)[0]) < 4 / np.sqrt(512)
    assert np.array_equal(tree.observed_data["b"].dropna("time"), B)
    assert list(tree.predictions["b"].dropna("time")["time"]) == [31, 32]
    gaps = [tree.states[f"{name}_state"].dropna("time").values.ravel() for name in "ab"]
    assert abs(np.corrcoef(*gaps)[0, 1]) < 4 / np.sqrt(512)


def test_several_variables_are_told_apart_by_name():
    model = two_variables(A[:3], B[:3])
    with pytest.raises(ValueError, match=r"`y_new` as a dict by their names, \['a', 'b'\]"):
        learner(model, draws=64).update({"c": 1.0})
    with pytest.raises(NotImplementedError, match="follows one state-space variable"):
        learner(model, method="variational")


@pytest.mark.parametrize("is_centred", [False, True])
def test_a_hierarchy_is_exact_in_few_sweeps(is_centred):
    y = np.array([ar1_series(20, phi, seed) for seed, phi in enumerate(np.linspace(0.1, 0.9, 6))])
    with pm.Model() as model:
        spread = pm.HalfNormal("spread", 0.4)
        phi = pm.Normal("z", 0.5, spread, shape=6) if is_centred else 0.5 + spread * pm.Normal("z", shape=6)
        smc.LGSS("y", phi, 1.0, 0.5, observed=y, shape=y.shape, filter="exact")
    (spreads, width), (z, height) = midpoints(0, 2, 100), midpoints(-6, 6, 300)
    logliks = scalar_kalman(y.T[..., None, None], 0.5 + spreads[:, None] * z, 1.0, 0.5)[0]
    by_series = special.logsumexp(logliks + stats.norm.logpdf(z) + np.log(height), axis=-1)
    log_prior = stats.halfnorm.logpdf(spreads, scale=0.4) + np.log(width)
    fitted = learner(model, draws=1024)
    Exact(by_series.sum(axis=1) + log_prior, {"spread": spreads}).check(fitted, [10, 20])
    sweeps = fitted.history["sweeps"].values[2:]
    assert np.median(sweeps[sweeps > 0]) <= (4 if is_centred else 1)

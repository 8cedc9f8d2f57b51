"""Many series in one variable, in every form that they come in."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pmc_smc as smc
from pmc_smc.machine.simd import routine
from tests import oracles
from tests.building import INTERPRETED, data_logp, draw, estimates, exact, model_of, random_walk

pytestmark = pytest.mark.usefixtures("interpreted")

NAN = np.nan
RAGGED = [[0.3, -0.8, 1.1, 0.4, -0.2, 0.9, 0.1], [1.0, NAN, 0.5], [-0.4, 0.2, 0.6, 1.5, 0.0]]
PADDED = np.array([series + [NAN] * (7 - len(series)) for series in RAGGED])
NAMES, DAYS, PHI = ["a", "b", "c"], pd.date_range("2020-01-01", periods=7), np.array([0.2, -0.5, 0.9])
WIDE = pd.DataFrame(PADDED.T, DAYS, NAMES)
FORMS = {
    "padded": PADDED,
    "masked": np.ma.masked_invalid(PADDED),
    "ragged": RAGGED,
    "arrays": [np.array(series) for series in RAGGED],
    "dict": dict(zip(NAMES, RAGGED, strict=True)),
    "wide": WIDE,
    "long": WIDE.stack().swaplevel().sort_index(),
    "xarray": xr.DataArray(PADDED, {"site": NAMES, "time": DAYS}),
    "xarray, time first": xr.DataArray(PADDED.T, {"time": DAYS, "site": NAMES}),
}


def total(phi=PHI, shifts=(0, 0, 0), y=PADDED):
    return sum(
        oracles.kalman(series, slope, 1, 1, 1, 0, 0, c=np.reshape(shift, (-1, 1))).loglik
        for series, slope, shift in zip(y, phi, shifts, strict=True)
    )


def assert_likelihood(model, expected, **point):
    assert exact(model, **point) == pytest.approx(expected)
    assert data_logp(smc.exact_model(model), **point) == pytest.approx(expected)
    oracles.assert_unbiased(estimates(model, point, 200), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("phi", [np.array(0.6), PHI], ids=["pooled", "by series"])
def test_every_form_of_a_panel_gives_the_sum_of_its_series(form, phi):
    with pm.Model() as model:
        smc.LGSS("y", pm.Normal("phi", shape=phi.shape), 1.0, 1.0, observed=FORMS[form])
    assert exact(model, phi=phi) == pytest.approx(total(np.broadcast_to(phi, 3)))
    assert draw(model["y"]).shape == (3, 7)


def test_fifty_series_of_unequal_length_compile_once(monkeypatch):
    rng = np.random.default_rng(0)
    series = [rng.normal(size=length) for length in rng.integers(1, 12, 50)]
    programs, fingerprint = set(), routine._fingerprint
    monkeypatch.setattr(routine, "_fingerprint", lambda *args: programs.add(key := fingerprint(*args)) or key)
    for count in (50, 20):
        with pm.Model() as model:
            smc.LGSS("y", pm.Normal("phi"), 1.0, 1.0, observed=series[:count])
        assert_likelihood(model, total([0.6] * count, [0] * count, series[:count]), phi=0.6)
    assert len(programs) == 1


SPELLINGS = {
    "broadcast": lambda phi: lambda x: pm.Normal.dist(phi * x),
    "broadcast noise": lambda phi: lambda x: phi * x + pm.Normal.dist(),
    "broadcast noise with a shape": lambda phi: lambda x: phi * x + pm.Normal.dist(shape=3),
    "broadcast constants": lambda phi: lambda x: pm.Normal.dist(PHI * x),
    "series": lambda phi: lambda x, series: pm.Normal.dist(phi[series] * x),
    "series of constants": lambda phi: lambda x, series: pm.Normal.dist(pt.constant(PHI)[series] * x),
    "series of a group": lambda phi: (
        lambda x, series: pm.Normal.dist(phi[::-1][pt.constant([2, 1, 0])[series]] * x)
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_parameter_by_series(spelling):
    with pm.Model() as model:
        transition = SPELLINGS[spelling](pm.Normal("phi", shape=3))
        smc.StateSpace("y", **random_walk(transition=transition), observed=PADDED)
    assert_likelihood(model, total(), phi=PHI)


@pytest.mark.parametrize("spelling", ["vector", "distribution", "function"])
def test_each_series_may_have_its_own_start(spelling):
    start = np.array([10.0, 20.0, 30.0])
    initial = {
        "vector": start,
        "distribution": pm.Normal.dist(start, 1e-9),
        "function": lambda series: pt.constant(start)[series],
    }[spelling]
    model = model_of(**random_walk(initial=initial), observed=PADDED + start[:, None])
    assert_likelihood(model, total(np.ones(3)))


PUSH = np.arange(21.0).reshape(3, 7) / 20


@pytest.mark.parametrize("phi", [np.array(0.6), PHI], ids=["pooled", "by series"])
@pytest.mark.parametrize(
    ("observed", "push", "shifts"),
    [
        (PADDED, PUSH, PUSH),
        (PADDED, PUSH[0], [PUSH[0]] * 3),
        (RAGGED, [row[: len(series)] for row, series in zip(PUSH, RAGGED, strict=True)], PUSH),
        (WIDE, pd.DataFrame(PUSH.T, DAYS, NAMES), PUSH),
        (WIDE, pd.DataFrame(PUSH.T, DAYS, NAMES)[["c", "a", "b"]], PUSH),
        (WIDE, pd.Series(PUSH[0], DAYS), [PUSH[0]] * 3),
        (WIDE, PUSH.T, PUSH),
        (WIDE, PUSH, PUSH),
        (FORMS["dict"], pd.DataFrame(PUSH.T, columns=NAMES), PUSH),
        (FORMS["dict"], dict(zip(NAMES[::-1], PUSH[::-1], strict=True)), PUSH),
    ],
    ids=[
        "own",
        "shared",
        "ragged",
        "wide",
        "reordered",
        "dated",
        "turned",
        "unturned",
        "dict and wide",
        "dicts",
    ],
)
def test_covariates_shared_or_by_series(observed, push, shifts, phi):
    with pm.Model() as model:
        slope = pm.Normal("phi", shape=phi.shape)
        walk = random_walk(transition=lambda x, push: pm.Normal.dist(slope * x + push))
        smc.StateSpace("y", **walk, covariates={"push": push}, observed=observed)
    assert exact(model, phi=phi) == pytest.approx(total(np.broadcast_to(phi, 3), shifts))


def test_a_covariate_with_other_series_is_refused():
    push = pd.DataFrame(PUSH.T, DAYS, ["a", "b", "z"])
    with pytest.raises(ValueError, match=r"covariate 'push' lacks \['c'\]"):
        model_of(
            **random_walk(transition=lambda x, push: pm.Normal.dist(x + push)),
            covariates={"push": push},
            observed=WIDE,
        )


def test_a_covariate_by_series_may_be_an_expression():
    with pm.Model() as model:
        push = pm.Normal("b", shape=3)[:, None] * PUSH
        walk = random_walk(transition=lambda x, push: pm.Normal.dist(x + push))
        smc.StateSpace("y", **walk, covariates={"push": push}, observed=PADDED)
    assert_likelihood(model, total(np.ones(3), PHI[:, None] * PUSH), b=PHI)


def test_named_states_broadcast_over_series():
    with pm.Model() as model:
        phi = pm.Normal("phi", shape=3)
        smc.StateSpace(
            "y",
            initial={"level": 0.0, "error": 0.0},
            transition=lambda x: {"level": pm.Normal.dist(phi * x["level"]), "error": pm.Normal.dist(0, 0.6)},
            observation=lambda x: pm.Normal.dist(x["level"] + x["error"], 0.8),
            observed=PADDED,
        )
    assert_likelihood(model, total(), phi=PHI)


def test_vector_states_and_observations_by_series():
    y = np.stack([PADDED, -PADDED], axis=-1)
    with pm.Model() as model:
        phi = pm.Normal("phi", shape=(3, 2))
        walk = random_walk(initial=np.zeros(2), transition=lambda x, series: pm.Normal.dist(phi[series] * x))
        smc.StateSpace("y", **walk, observed=y)
    assert_likelihood(model, total() + total(-PHI), phi=np.stack([PHI, -PHI], axis=1))


def test_a_vector_state_as_long_as_the_panel_is_wide_stays_a_vector():
    model = model_of(
        **random_walk(initial=np.zeros(3), observation=lambda x: pm.Normal.dist(x.sum() / 3**0.5)),
        observed=PADDED,
    )
    assert_likelihood(model, total(np.ones(3)))


def test_named_matrix_models_take_panels():
    assert data_logp(model_of(smc.LinearGaussian, 0.6, 1, 1, 1, 0, 0, observed=PADDED)) == pytest.approx(
        total([0.6] * 3)
    )

    def chain(y, shift):
        return model_of(
            smc.HiddenMarkov, [[0.9, 0.1], [0.3, 0.7]], lambda k: pm.Normal.dist(k + shift), observed=y
        )

    expected = sum(data_logp(chain(y, shift)) for y, shift in zip(RAGGED, PHI, strict=True))
    assert_likelihood(chain(PADDED, PHI), expected)


def test_an_observation_that_only_pytensor_can_draw_uses_each_series_parameter():
    centres = np.array([-2.0, 0.0, 2.0])
    model = model_of(
        initial=0.0,
        transition=lambda x: x,
        observation=lambda x: pm.VonMises.dist(x + centres, 1e4),
        observed=PADDED,
    )
    np.testing.assert_allclose(draw(model["y"]) - centres[:, None], 0, atol=0.06)


@pytest.mark.parametrize("dims", [None, ("site", "day"), ("day", "site")])
def test_a_wide_table_keeps_its_labels(dims):
    with pm.Model():
        smc.LGSS("y", pm.Uniform("phi"), 1.0, 1.0, observed=WIDE, dims=dims)
        drawn = pm.sample_prior_predictive(2, compile_kwargs={"mode": INTERPRETED}).prior_predictive["y"]
    assert list(drawn[drawn.dims[2]].values) == NAMES and (drawn[drawn.dims[3]].values == DAYS).all()


def test_series_in_another_order_than_their_dim_are_refused():
    with pm.Model(coords={"site": NAMES}), pytest.raises(ValueError, match="dim 'site' in another order"):
        smc.LGSS(
            "y", pm.Normal("phi", dims="site"), 1.0, 1.0, observed=WIDE[["c", "a", "b"]], dims=("site", "day")
        )


def test_a_named_scalar_model_never_shares_its_state_between_columns():
    model = model_of(smc.LGSS, 0.6, 1.0, np.ones(3), observed=WIDE)
    assert_likelihood(model, total([0.6] * 3))


def test_each_series_has_its_own_scales_and_their_checks():
    with pm.Model() as model:
        scales = pm.Normal("scales", shape=3)
        smc.LGSS("y", 0.6, 2 * scales, scales, observed=PADDED)
    expected = sum(oracles.lgss(y, 0.6, 2 * s, s).loglik for y, s in zip(PADDED, (1, 2, 3), strict=True))
    assert_likelihood(model, expected, scales=np.array([1.0, 2, 3]))
    assert estimates(model, {"scales": [-1.0, 2, 3]}, 1, filter="bootstrap")[0] == -np.inf


@pytest.mark.parametrize(
    "observation",
    [
        lambda x, a: pm.Poisson.dist(a * pt.exp(x)),
        lambda x, a: pm.NegativeBinomial.dist(mu=pt.exp(x), alpha=a),
        lambda x, a: pm.ZeroInflatedPoisson.dist(a, pt.exp(x)),
        lambda x, a: pm.Binomial.dist(9, a * pm.math.invlogit(x)),
        lambda x, a: pm.OrderedLogistic.dist(a * x, cutpoints=[0, 1, 2]),
    ],
    ids=["Poisson", "NegativeBinomial", "ZeroInflatedPoisson", "Binomial", "OrderedLogistic"],
)
def test_counts_broadcast_over_series(observation):
    y, shares = np.array([[0, 1, 3, 2], [2, NAN, 0, 1], [3, 3, 1, NAN]]), np.array([0.3, 0.5, 0.9])

    def loglik(y, share):
        drift = {"initial": 0.1, "transition": lambda x: x + 0.2}
        return estimates(
            model_of(**drift, observation=lambda x: observation(x, share), observed=y), replicates=1
        )[0]

    assert loglik(y, shares) == pytest.approx(sum(map(loglik, y, shares, strict=True)))


def test_set_data_changes_the_length_of_a_panel():
    with pm.Model() as model:
        smc.LGSS("y", PHI, 1.0, 1.0, observed=pm.Data("data", np.ones((3, 7))))
        pm.set_data({"data": PUSH[:, :4]})
    assert_likelihood(model, total(y=PUSH[:, :4]))
    assert draw(model["y"]).shape == (3, 4)


def test_series_that_interact_are_refused():
    with pytest.raises(ValueError, match="mixes the series"):
        model_of(
            **random_walk(transition=lambda x: pm.Normal.dist((PHI * x)[::-1] - (PHI * x).mean())),
            observed=PADDED,
        )

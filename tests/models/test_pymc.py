"""The distributions behave as PyMC's own do."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pmc_smc as smc
from tests import oracles
from tests.building import INTERPRETED, data_logp, draw, estimates, exact, model_of, random_walk

Y = np.array([0.3, -0.8, 1.1, 0.4, -0.2, 0.9, 1.5])
QUICKLY = {"compile_kwargs": {"mode": INTERPRETED}, "random_seed": 1}


def lgss_model(observed=Y, **kwargs):
    with pm.Model() as model:
        smc.LGSS("y", pm.Normal("phi"), 1.0, 0.5, observed=observed, **kwargs)
    return model


def reference(y=Y, phi=0.5):
    return pytest.approx(oracles.lgss(y, phi, 1.0, 0.5).loglik)


@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        ({"steps": 7}, (7,)),
        ({"shape": 7}, (7,)),
        ({"shape": [7]}, (7,)),
        ({"shape": (3, 7)}, (3, 7)),
        ({"shape": (7, 2)}, (7, 2)),
        ({"shape": (4, 4)}, (4, 4)),
        ({"shape": (7, 1)}, (7, 1)),
        ({"steps": 7, "size": 3}, (3, 7)),
        ({"steps": 7, "size": (3,)}, (3, 7)),
        ({"steps": 7, "size": ()}, (7,)),
        ({"steps": 7, "shape": (3, 7)}, (3, 7)),
        ({"times": [1.0, 2.5, 3.0]}, (3,)),
    ],
)
def test_an_unnamed_series_has_the_shape_asked_for(lengths, shape):
    series = smc.LGSS.dist(0.5, 1.0, 0.5, **lengths)
    assert draw(series).shape == shape
    assert tuple(series.shape.eval(mode=INTERPRETED)) == shape


@pytest.mark.parametrize(
    "lengths", [{"steps": 5, "shape": 7}, {"size": 3, "shape": (2, 7)}, {"steps": 4, "size": (2, 3)}]
)
def test_lengths_that_cannot_be_met_are_refused(lengths):
    with pytest.raises(ValueError, match=r"`steps`|`size`"):
        smc.LGSS.dist(0.5, 1.0, 0.5, **lengths)


def test_draws_follow_the_seed_and_differ_from_one_another():
    series = smc.LGSS.dist(0.5, 1.0, 0.5, shape=(2, 7))
    first = draw(series, 3)
    np.testing.assert_array_equal(first, draw(series, 3))
    assert len(np.unique([first, draw(series, 3, seed=2)])) == 2 * first.size


def test_draws_have_the_covariance_of_the_model():
    count, phi = 4000, 0.8
    draws = draw(smc.LGSS.dist(phi, 1.0, 0.5, x0=2.0, shape=(count, 3)))
    loading = np.tril(phi ** np.subtract.outer(np.arange(3), np.arange(3)))
    root = np.linalg.cholesky(loading @ loading.T + 0.25 * np.eye(3))
    white = np.linalg.solve(root, (draws - 2 * phi ** np.arange(1, 4)).T)
    np.testing.assert_allclose(white.mean(axis=1), 0, atol=4 / count**0.5)
    np.testing.assert_allclose(np.cov(white), np.eye(3), atol=4 * (2 / count) ** 0.5)


def test_a_random_argument_of_a_named_model_is_drawn_once_a_series():
    draws = draw(smc.LGSS.dist(pm.Uniform.dist(0.5, 1), 1e-9, 1e-9, x0=1.0, steps=3), 5)
    np.testing.assert_allclose(draws, draws[:, :1] ** np.arange(1, 4), atol=1e-6)
    assert draws[:, 0].std() > 0.01


def test_an_unnamed_linear_series_has_a_log_density():
    assert pm.logp(smc.LGSS.dist(0.5, 1.0, 0.5, steps=7), Y).eval(mode=INTERPRETED) == reference()


def test_the_default_backend_draws_and_scores():
    model = lgss_model(n_particles=2000)
    assert pm.draw(model["y"], random_seed=1).shape == (7,)
    point = {"phi": 0.5, "y_seed": 0.3}
    value = model.compile_logp(model["y"])(point)
    assert value == pytest.approx(data_logp(model, **point))
    assert value == pytest.approx(oracles.lgss(Y, 0.5, 1.0, 0.5).loglik, abs=0.1)


def test_the_log_density_is_a_function_of_the_seed():
    model = lgss_model()
    assert data_logp(model, y_seed=0.3) == data_logp(lgss_model(), y_seed=0.3) != data_logp(model, y_seed=0.4)


def test_predictive_draws_use_each_draws_parameters_and_carry_the_labels():
    with pm.Model(coords={"day": list("abcdefg")}):
        smc.LGSS("y", pm.Uniform("phi"), 1e-9, 1e-9, x0=1.0, observed=Y, dims="day")
        idata = pm.sample_prior_predictive(5, **QUICKLY)
        idata["posterior"] = idata["prior"]
        after = pm.sample_posterior_predictive(idata, progressbar=False, **QUICKLY)
    expected = idata.prior["phi"].values[..., None] ** np.arange(1, 8)
    for group in (idata.prior_predictive, after.posterior_predictive):
        assert list(group["y"].coords["day"]) == list("abcdefg")
        np.testing.assert_allclose(group["y"], expected, atol=1e-6)
    np.testing.assert_array_equal(idata.observed_data["y"], Y)


def test_an_unobserved_series_takes_its_length_from_dims():
    with pm.Model(coords={"region": range(2), "time": range(5)}):
        smc.LGSS("y", pm.Uniform("phi"), 1.0, 1.0, dims=("region", "time"))
        assert pm.sample_prior_predictive(3, **QUICKLY).prior["y"].shape == (1, 3, 2, 5)


@pytest.mark.parametrize("name", ["exact", "adapted"])
def test_set_data_swaps_observations_and_covariates_of_a_new_length(name):
    with pm.Model(coords={"time": range(7)}) as model:
        push, data = pm.Data("push", np.zeros(7), dims="time"), pm.Data("data", Y, dims="time")
        smc.StateSpace(
            "y",
            **random_walk(transition=lambda x, u: pm.Normal.dist(u, 1.0)),
            covariates={"u": push},
            observed=data,
            dims="time",
            filter=name,
        )
        assert data_logp(model) == pytest.approx(oracles.kalman(Y, 0, 1, 1, 1, 0, 0).loglik)
        pm.set_data({"push": [1e3, 2e3, 3e3], "data": [1e3, 2e3, 3001]}, coords={"time": range(3)})
    expected = pytest.approx(oracles.kalman([0, 0, 1], 0, 1, 1, 1, 0, 0).loglik)
    assert data_logp(model) == expected
    assert exact(model) == expected
    np.testing.assert_allclose(draw(model["y"]), [1e3, 2e3, 3e3], atol=8)


@pytest.mark.parametrize("name", ["exact", "bootstrap"])
def test_set_data_is_checked_like_the_first_data(name):
    with pm.Model() as model:
        rates = pt.constant([1.0, 4.0])
        data = pm.Data("data", [1.0, 2.0, 3.0])
        smc.HiddenMarkov(
            "y", np.full((2, 2), 0.5), lambda k: pm.Poisson.dist(rates[k]), observed=data, filter=name
        )
        pm.set_data({"data": [1.0, 2.5, 3.0]})
    with pytest.raises(ValueError, match=r"row 1.*whole numbers"):
        estimates(model)


def test_set_data_swaps_a_parameter_and_the_times():
    with pm.Model() as model:
        scale, times = pm.Data("scale", 1.0), pm.Data("times", np.arange(1.0, 8))
        walk = random_walk(transition=lambda x, dt: pm.Normal.dist(x, scale * pt.sqrt(dt)))
        smc.StateSpace("y", **walk, times=times, observed=Y, filter="exact")
        pm.set_data({"scale": 0.5, "times": 9 * np.arange(1.0, 8)})
    assert data_logp(model) == pytest.approx(oracles.lgss(Y, 1.0, 1.5, 1.0).loglik)


def test_do_fixes_a_parameter():
    fixed = pm.do(lgss_model(), {"phi": 0.7})
    assert exact(fixed) == reference(phi=0.7)
    oracles.assert_unbiased(estimates(fixed), exact(fixed))
    assert data_logp(smc.exact_model(fixed)) == reference(phi=0.7)


@pytest.mark.parametrize("name", ["exact", "adapted"])
@pytest.mark.parametrize("data", [Y, np.where(Y < 0, np.nan, Y), np.arange(7)])
def test_observe_gives_data_to_an_unobserved_series(name, data):
    observed = pm.observe(lgss_model(None, steps=7, filter=name), {"y": data})
    assert exact(observed, phi=0.5) == reference(data)
    assert data_logp(observed) == pytest.approx(exact(observed, phi=0.5), abs=0.2)


def test_the_model_prints_and_draws_its_graph():
    model = lgss_model()
    assert "y ~ LGSS(" in model.str_repr() and "phi" in model["y"].str_repr()
    assert r"\operatorname{LGSS}" in model.str_repr(formatting="latex")
    assert pm.model_graph.ModelGraph(model).make_compute_graph()["y"] == {"phi", "y_seed"}
    assert "LGSS" in pm.model_to_mermaid(model)


def test_a_nested_model_prefixes_its_names_and_sees_outer_variables():
    with pm.Model() as model:
        phi = pm.Normal("phi")
        with pm.Model("inner"):
            scale = pm.HalfNormal("scale")
            smc.StateSpace(
                "y",
                initial=0.0,
                transition=lambda x: pm.Normal.dist(phi * x, 1.0),
                observation=lambda x: pm.Normal.dist(x, scale),
                observed=Y,
            )
    assert {"inner::y", "inner::y_seed"} <= set(model.named_vars)
    assert exact(model, **{"phi": 0.5, "inner::scale": 0.5}) == reference()
    assert data_logp(smc.exact_model(model), **{"inner::scale_log__": np.log(0.5)}) == reference()


def test_a_model_that_has_run_survives_pickling():
    model = lgss_model()
    before = estimates(model, {"phi": 0.5}, 3), data_logp(model), draw(model["y"])
    copy = cloudpickle.loads(cloudpickle.dumps(model))
    after = estimates(copy, {"phi": 0.5}, 3), data_logp(copy), draw(copy["y"])
    np.testing.assert_equal(before, after)


def test_single_precision_inputs_are_widened():
    with pm.Model() as model:
        phi = pm.Normal("phi", dtype="float32")
        single = np.float32
        smc.LGSS("y", phi, single(1), pt.constant(single(0.5)), x0=single(0), observed=pt.constant(single(Y)))
    assert exact(model, phi=0.5) == reference(single(Y))
    assert data_logp(smc.exact_model(model), phi=single(0.5)) == reference(single(Y))


def test_two_series_add_their_likelihoods():
    with lgss_model() as model:
        smc.LocalLevel("z", 0.3, pt.abs(model["phi"]), 1.0, observed=Y[:4])
    total = oracles.lgss(Y, 0.5, 1.0, 0.5).loglik + oracles.lgss(Y[:4], 1.0, 0.3, 0.5, 1.0).loglik
    oracles.assert_unbiased(estimates(model, {"phi": 0.5}), total)
    assert data_logp(smc.exact_model(model)) == pytest.approx(total)


def test_one_series_can_be_a_covariate_of_another():
    with lgss_model() as model:
        driven = random_walk(transition=lambda x, u: pm.Normal.dist(u, 1.0))
        smc.StateSpace("z", **driven, covariates={"u": model["y"]}, observed=Y + 1)
    total = oracles.lgss(Y, 0.5, 1.0, 0.5).loglik + oracles.kalman(np.ones(7), 0, 1, 1, 1, 0, 0).loglik
    assert exact(model, phi=0.5) == pytest.approx(total)
    assert data_logp(smc.exact_model(model)) == pytest.approx(total)


@pytest.mark.parametrize("free", ["phi", "sigma_v", "sigma_e", "x0"])
def test_any_parameter_may_be_the_only_one_that_is_not_constant(free):
    values = {"phi": 0.5, "sigma_v": 1, "sigma_e": 0.5, "x0": 2}
    with pm.Model() as model:
        smc.LGSS("y", **values | {free: pm.Deterministic(free, pm.Normal("root") ** 2)}, observed=Y)
    expected = oracles.lgss(Y, **values).loglik
    assert exact(model, root=values[free] ** 0.5) == pytest.approx(expected)
    oracles.assert_unbiased(estimates(model, {"root": values[free] ** 0.5}), expected)


def test_exact_model_keeps_the_rest_of_the_model():
    with pm.Model(coords={"time": range(7)}) as model:
        phi = pm.Uniform("phi", initval=0.25)
        pm.Deterministic("double", 2 * phi)
        pm.Potential("tilt", -phi)
        smc.LGSS("y", phi, 1.0, 0.5, observed=pm.Data("data", Y, dims="time"), dims="time")
    twin = smc.exact_model(model)
    assert set(twin.named_vars) == set(model.named_vars) - {"y_seed"}
    assert twin.named_vars_to_dims["y"] == ("time",) and twin.rvs_to_initial_values[twin["phi"]] == 0.25
    twin.set_data("data", Y[:3], coords={"time": range(3)})
    assert exact(twin, phi=0.5) == reference(Y[:3])
    assert exact(model, phi=0.5) == reference()


def test_a_count_series_draws_whole_numbers():
    draws = draw(
        model_of(**random_walk(observation=lambda x: pm.Poisson.dist(pt.exp(x))), observed=[1, None, 2])["y"],
        20,
    )
    assert (draws == np.round(draws)).all() and draws.max() > 0


def test_the_exact_graph_checks_counts_and_times_that_are_swapped():
    with pm.Model() as model:
        rates, times = pt.constant([1.0, 4.0]), pm.Data("times", [1.0, 2.0, 3.0])
        smc.HiddenMarkov(
            "y",
            np.full((2, 2), 0.5),
            lambda k, dt: pm.Poisson.dist(dt * rates[k]),
            times=times,
            observed=pm.Data("data", [1.0, 2.0, 3.0]),
        )
        compiled = model.compile_logp(mode=INTERPRETED)
        assert np.isfinite(compiled({}))
        pm.set_data({"data": [1.0, 2.5, 3.0]})
        with pytest.raises(ValueError, match="must hold counts"):
            compiled({})
        with pytest.raises(ValueError, match=r"row 1.*whole numbers"):
            model.logp()
        pm.set_data({"data": [1.0, 2.0, 3.0], "times": [1.0, 3.0, 2.0]})
        with pytest.raises(ValueError, match="no longer increase"):
            compiled({})


def test_draws_follow_swapped_covariates_and_times():
    with pm.Model() as model:
        push, times = pm.Data("push", [1.0, 0.0]), pm.Data("times", [1.0, 2.0])
        sharp = {"transition": lambda x, u, dt: x + u * dt, "observation": lambda x: pm.Normal.dist(x, 1e-9)}
        series = smc.StateSpace("y", **random_walk(**sharp), covariates={"u": push}, times=times)
    for swapped, expected in [({}, [1, 1]), ({"push": [0.0, 2.0]}, [0, 2]), ({"times": [1.0, 4.0]}, [0, 6])]:
        pm.set_data(swapped, model=model)
        np.testing.assert_allclose(draw(series), expected, atol=1e-7)


def test_compiled_draws_of_two_models_of_one_shape_stay_apart():
    """Their compiled code is cached, and differs only in the number by which it names the model."""

    def moving_to(level):
        return lambda x: pm.Normal.dist(level, 1)

    for level in (-50.0, 50.0):
        series = smc.StateSpace.dist(
            initial=0.0,
            transition=moving_to(level),
            observation=lambda x: pm.Normal.dist(x, 1),
            steps=3,
        )
        assert abs(pm.draw(series, random_seed=1) - level).max() < 10

"""PyMC's other tools either work on a state-space model or are refused."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc.sampling.mcmc import assign_step_methods
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.building import INTERPRETED, random_walk
from tests.online.grids import PHI, ar1_model, ar1_series, exact_ar1, learner

Y = ar1_series(20)
QUIETLY = {"progressbar": False, "compute_convergence_checks": False, "cores": 1, "chains": 1}
QUICKLY = {"progressbar": False, "compile_kwargs": {"mode": INTERPRETED}}


def test_log_densities_on_two_threads_equal_serial_ones():
    model, rng = ar1_model(np.tile(Y, 15), filter="bootstrap", n_particles=500), np.random.default_rng(1)
    functions = [model.compile_logp(mode=INTERPRETED) for _ in range(2)]
    points = [[{"phi_interval__": rng.normal(), "y_seed": rng.random()} for _ in range(40)] for _ in range(2)]

    def evaluate(function, own):
        return [float(function(point)) for point in own]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(evaluate, functions, points)) == list(
            map(evaluate, functions, points, strict=True)
        )


def test_steps_on_two_threads_equal_serial_ones():
    model = ar1_model(np.tile(Y, 15), filter="bootstrap", n_particles=500)
    steps = [smc.PMH(proposal_cov=0.1, iterations=1, model=model) for _ in range(2)]

    def run(step, seed):
        step.setup_chain(np.random.default_rng(seed), tune=0, draws=1_000)
        point = {"phi_interval__": np.array(0.0), "y_seed": np.array(0.5)}
        return [float((point := step.step(point)[0])["y_seed"]) for _ in range(40)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, steps, (1, 2))) == list(map(run, steps, (1, 2), strict=True))


@pytest.mark.parametrize(
    "use",
    [
        lambda model: pm.Potential("p", -0.9 * pm.logp(model["y"], Y)),
        lambda model: pm.Potential("p", pm.logp(model["y"], -Y)),
        lambda model: pm.Potential("p", -0.5 * model.observedlogp),
        lambda model: pm.Normal("z", pm.logp(model["y"], Y), 1, observed=-30.0),
        lambda model: pm.Normal("z", pm.logp(model["y"], Y), 1),
    ],
)
@pytest.mark.parametrize(
    "fit", [lambda: pm.sample(**QUIETLY), lambda: pm.Metropolis(blocked=True), lambda: smc.SMC2(cores=1)]
)
def test_a_second_use_of_the_estimate_is_refused(use, fit):
    with ar1_model(Y) as model:
        use(model)
        with pytest.raises(ValueError, match="enters the model once"):
            fit()


def test_an_exact_likelihood_may_be_tempered():
    with ar1_model(Y, filter="exact") as model:
        pm.Potential("p", -0.9 * pm.logp(model["y"], Y))
    value = model.compile_fn(model.datalogp, mode=INTERPRETED)({"phi_interval__": 0.0})
    assert value == pytest.approx(0.1 * oracles.lgss(Y, 0.0, 1.0, 0.5).loglik)


def test_functions_may_have_any_name():
    def find_MAP(model):
        return model.compile_logp(jacobian=False, mode=INTERPRETED)

    def sample(model, nuts_sampler="nutpie"):
        return find_MAP(model)({"phi_interval__": 0.0, "y_seed": 0.5})

    assert sample(ar1_model(Y)) == pytest.approx(oracles.lgss(Y, 0.0, 1.0, 0.5).loglik - np.log(2))


POSTERIOR = az.from_dict({"posterior": {"phi": [[0.2, 0.6]], "y_seed": [[0.3, 0.4]]}})


@pytest.mark.parametrize(
    ("data", "name"), [(Y, "auto"), (Y, "exact"), (np.array([Y, -Y]), "auto"), (Y[None], "exact")]
)
def test_a_series_has_no_pointwise_log_likelihood(data, name):
    model = ar1_model(data, filter=name)
    with pytest.raises(ValueError, match="predictive_scores"):
        pm.compute_log_likelihood(POSTERIOR.copy(), model=model, **QUICKLY)


def test_other_terms_and_the_series_of_an_exact_panel_are_pointwise():
    panel = pm.compute_log_likelihood(
        POSTERIOR.copy(), model=ar1_model(np.array([Y, 2 * Y]), filter="exact"), **QUICKLY
    )
    expected = [[oracles.lgss(y, phi, 1.0, 0.5).loglik for y in (Y, 2 * Y)] for phi in (0.2, 0.6)]
    np.testing.assert_allclose(panel.log_likelihood["y"][0], expected)
    with ar1_model(Y) as model:
        pm.Normal("z", model["phi"], observed=[0.2, 1.2])
        terms = pm.compute_log_likelihood(POSTERIOR.copy(), var_names=["z"], **QUICKLY).log_likelihood
    np.testing.assert_allclose(terms["z"][0, 0].diff(terms["z"].dims[-1]), -0.5)


def test_each_term_can_still_be_inspected(capsys):
    model, point = ar1_model(Y), {"phi_interval__": np.array(0.0), "y_seed": np.array(0.5)}
    expected = pytest.approx(oracles.lgss(Y, 0.0, 1.0, 0.5).loglik, abs=0.01)
    assert model.point_logps(point, mode=INTERPRETED)["y"] == expected
    assert model.compile_logp(sum=False, mode=INTERPRETED)(point)[-1] == expected
    model.debug(point)
    assert "No problems" in capsys.readouterr().out


def hierarchy(data, **options):
    with pm.Model(coords={"site": "ab"}) as model:
        pm.Normal("other")
        phi = pm.Normal("phi", pm.Normal("mu"), pm.Data("spread", 0.3), dims="site")
        smc.LGSS("y", phi if data.ndim == 2 else phi.mean(), 1.0, 0.5, observed=data, **options)
    return model


def rewired(model):
    return pm.do(model, {"phi": model["other"] * np.ones(2)})


@pytest.mark.parametrize(
    ("change", "data", "expected"),
    [
        (freeze_dims_and_data, Y, {"phi", "y_seed"}),
        (freeze_dims_and_data, np.array([Y, Y]), {"mu", "phi", "y_seed"}),
        (rewired, Y, {"other", "y_seed"}),
        (smc.exact_model, np.array([Y, Y]), set()),
    ],
)
def test_pmh_takes_the_parameters_of_a_transformed_model(change, data, expected):
    _, steps = assign_step_methods(change(hierarchy(data)))
    assert {value.name for value in steps.get(smc.PMH, ())} == expected


def test_pmh_takes_the_parameters_of_a_model_unpickled_in_a_new_process():
    script = """
import pickle, sys
from pymc.sampling.mcmc import assign_step_methods
_, steps = assign_step_methods(pickle.load(sys.stdin.buffer))
print({step.name: sorted(value.name for value in values) for step, values in steps.items()}["pmh"])
"""
    content = cloudpickle.dumps(hierarchy(Y))
    done = subprocess.run([sys.executable, "-c", script], input=content, capture_output=True, check=True)
    assert done.stdout.decode().strip() == "['phi', 'y_seed']"


def test_a_variable_with_named_dims_may_feed_a_filter():
    with pm.Model(coords={"site": ["only"]}) as model:
        phi = pmd.Beta("phi", 1, 1, dims="site")
        smc.LGSS("y", pmd.Deterministic("signed", 2 * phi.sum() - 1), 1.0, 0.5, observed=Y)
    exact = exact_ar1(Y)
    mean, _ = exact.moments(PHI, len(Y))

    trace = pm.sample(500, model=model, random_seed=1, **QUIETLY)
    assert abs(trace.posterior["signed"].mean() - mean) < 4 * az.mcse(trace)["signed"]
    assert smc.sample_states(trace, model=model, progressbar=False).states["y_state"].shape == (1, 500, 20)
    fitted = learner(model)
    assert abs(fitted.log_evidence - exact.log_evidence(len(Y))) < 4 * fitted.log_evidence_error
    assert fitted.idata.posterior["phi"].dims == ("chain", "draw", "site")


def test_a_covariate_with_named_dims_takes_new_rows():
    design = np.c_[np.cos(np.arange(20)), np.ones(20)]
    with pm.Model(coords={"time": range(15), "term": ["wave", "level"]}) as model:
        terms = pmd.Data("X", design[:15], dims=("time", "term")) * pmd.Normal("b", dims="term")
        functions = random_walk(observation=lambda x, effect: pm.Normal.dist(x + effect, 1.0))
        smc.StateSpace("y", **functions, covariates={"effect": terms.sum("term").values}, observed=Y[:15])
    named = learner(model).update(Y[15:], {"X": design[15:]})
    covariance = design @ design.T + np.minimum.outer(*[np.arange(1, 21)] * 2) + np.eye(20)
    assert (
        abs(named.log_evidence - stats.multivariate_normal.logpdf(Y, cov=covariance))
        < 4 * named.log_evidence_error
    )

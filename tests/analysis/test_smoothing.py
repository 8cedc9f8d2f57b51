import subprocess
import sys
import tracemalloc
from concurrent.futures import Future

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pmc_smc as smc
from pmc_smc.filters.choice import Choice
from pmc_smc.machine import progress
from pmc_smc.variables.terms import find_terms
from tests.analysis import references as ref
from tests.analysis.references import PHI, assert_mean, assert_moments, trace_of, weighted_seeds


def paths_of(trace, model, name="y", **options):
    sampled = smc.sample_states(trace, model=model, random_seed=1, progressbar=False, **options)
    return sampled.states[f"{name}_state"].values[0]


@pytest.mark.parametrize(
    ("filter", "options"),
    [
        ("bootstrap", {"noise": "independent", "resampling": "multinomial"}),
        ("bootstrap", {"noise": "lattice"}),
        ("adapted", {}),
        ("guided", {}),
        ("auxiliary", {}),
        ("twisted", {}),
    ],
)
def test_replay_is_exact_with_eight_particles(filter, options):
    model, exact = ref.linear_model(filter, **options), ref.linear_reference()
    trace, weights = weighted_seeds(model, {"phi": PHI})
    paths, mean = paths_of(trace, model), exact.smoothed_state[0]
    assert_moments(paths, mean, ref.variances(exact.smoothed_state_cov), weights)
    assert_mean(
        (paths - mean)[:, 1:] * (paths - mean)[:, :-1], exact.smoothed_state_autocov[0, 0, :-1], weights
    )
    if filter == "bootstrap":
        with pytest.raises(AssertionError):  # Any run but the seed's own would give this biased answer.
            assert_mean(paths, mean)


@pytest.mark.parametrize("filter", ["bootstrap", "twisted"])
def test_positive_state_matches_quadrature(filter):
    model = ref.count_model(filter=filter)
    trace, weights = weighted_seeds(model, {"phi": PHI})
    assert_moments(paths_of(trace, model), *ref.count_reference().moments("smoothed"), weights)


def test_without_a_seed_the_paths_are_still_right():
    paths = paths_of(trace_of(1500, phi=PHI), ref.count_model(filter="bootstrap", n_particles=2))
    assert_moments(paths, *ref.count_reference().moments("smoothed"))


def test_backward_sampling_keeps_early_times_diverse():
    model = ref.linear_model("bootstrap", np.sin(np.arange(300.0)), n_particles=50, noise="independent")
    one_run = weighted_seeds(model, {"phi": PHI}, count=1)[0].isel(draw=[0] * 200)
    assert 20 < len(np.unique(paths_of(one_run, model)[:, 0])) <= 50


def test_hidden_markov_paths_match_hmmlearn():
    paths = paths_of(trace_of(1500), ref.markov_model())
    assert paths.dtype == np.int64
    assert_chances(paths, ref.markov_smoothed(ref.COUNTS))
    model = ref.markov_model(filter="bootstrap")
    trace, weights = weighted_seeds(model, {})
    assert_chances(paths_of(trace, model), ref.markov_smoothed(ref.COUNTS), weights)


def assert_chances(paths, exact, weights=None):
    weights = np.ones(len(paths)) if weights is None else weights
    error = np.sqrt((exact * (1 - exact) + 1 / len(paths)) * (weights**2).sum()) / weights.sum()
    np.testing.assert_array_less(np.abs(np.average(paths, axis=0, weights=weights) - exact), 4.5 * error)


@pytest.mark.parametrize("filter", ["exact", "bootstrap"])
def test_vector_state_with_singular_noise_and_partly_missing_rows(filter):
    system = {"A": [[0.6, 0.3], [1, 0]], "Q": np.diag([0.5, 0]), "C": [[1, 0], [0.5, 1]]}
    system |= {"R": [[2, 0.5], [0.5, 2]], "m0": np.array([1.0, 0.0]), "P0": np.eye(2)}
    y = np.column_stack([ref.Y, np.roll(ref.Y, 1)])[:6]
    with pm.Model() as model:
        smc.LinearGaussian(
            "y", **{k: np.array(v, float) for k, v in system.items()}, observed=y, filter=filter
        )
    trace, weights = (trace_of(800), None) if filter == "exact" else weighted_seeds(model, {})
    paths, exact = paths_of(trace, model), ref.kalman(y, **system)
    assert_moments(paths, exact.smoothed_state.T, ref.variances(exact.smoothed_state_cov), weights)
    np.testing.assert_allclose(paths[:, 1:, 1], paths[:, :-1, 0], atol=1e-9)


def test_named_integer_states_without_a_density_over_substeps():
    def transition(x):
        left = pm.Binomial.dist(x["in"], 0.1)
        return {"in": x["in"] - left, "out": x["out"] + left}

    y = np.array([3, 9, 8, 14])
    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial={"in": 20, "out": 0},
            transition=transition,
            observation=lambda x: pm.Poisson.dist(x["out"] + 0.5),
            substeps=2,
            filter="bootstrap",
            observed=y,
        )
    trace, weights = weighted_seeds(model, {})
    states = smc.sample_states(trace, model=model, random_seed=1).states["y_state"].isel(chain=0)
    assert states.dtype == np.int64 and (states.sum("y_state_dim") == 20).all()
    out = np.arange(21)
    moves = stats.binom.pmf(out - out[:, None], 20 - out[:, None], 1 - 0.9**2)
    exact = ref.forward_backward(out, moves[0], moves, stats.poisson.pmf(y[:, None], out + 0.5))
    assert_moments(states.sel(y_state_dim="out").values, *exact.moments("smoothed"), weights)


@pytest.mark.parametrize(
    ("initial", "transition", "has_density"),
    [
        (np.zeros(2), lambda x: x + pm.Laplace.dist(0, 1), False),
        (np.zeros(2), lambda x: pm.Laplace.dist(x, 1), True),
        (
            {"a": 0.0, "b": 0.0},
            lambda x: {"a": (a := pm.Laplace.dist(x["a"], 1)), "b": pm.Laplace.dist(a, 1)},
            True,
        ),
    ],
)
def test_a_draw_that_moves_two_states_has_no_density(initial, transition, has_density):
    first = "a" if isinstance(initial, dict) else 0
    series = smc.StateSpace.dist(
        initial=initial, transition=transition, observation=lambda x: pm.Normal.dist(x[first]), steps=3
    )
    assert (series.owner.op.spec.description.log_transition is not None) == has_density


def test_panel_beside_another_variable_keeps_labels_and_each_draws_parameters():
    dates, count = pd.date_range("2024-01-01", periods=10, freq="MS"), 600
    table = pd.DataFrame({"north": ref.Y, "south": -ref.Y[::-1]}, dates)
    with pm.Model(coords={"site": ["north", "south"], "month": dates}) as model:
        phi = pm.Uniform("phi", -1, 1, dims="site")
        start = pm.Normal.dist(1, 0.5)
        smc.LGSS("y", phi, ref.SIGMA_V, ref.SIGMA_E, x0=start, observed=table, dims=("site", "month"))
        smc.LGSS("z", phi[0], ref.SIGMA_V, ref.SIGMA_E, x0=start, observed=ref.Y[:4], filter="exact")
    phis = np.tile([[0.9, -0.5], [-0.8, 0.3]], (count // 2, 1))
    seeds = Choice(find_terms(model)[0].spec.methods()[0], 512).fresh_seeds(
        np.random.default_rng(0), (count, 2)
    )
    states = smc.sample_states(trace_of(count, phi=phis, y_seed=seeds), model=model, random_seed=1).states
    assert states["y_state"].dims == ("chain", "draw", "site", "month")
    assert states.indexes["month"].equals(dates)
    for draw, (series, site) in zip([0, 1, 0, 1], [*enumerate(table)] * 2, strict=True):
        paths = states["y_state"].sel(site=site).values[0, (draw + series) % 2 :: 2]
        exact = ref.linear_reference(phis[(draw + series) % 2, series], table[site].to_numpy())
        assert_mean(paths, exact.smoothed_state)
    assert_mean(states["z_state"].values[0, 1::2], ref.linear_reference(-0.8, ref.Y[:4]).smoothed_state)


def test_replicates_are_drawn_given_the_paths(linear_fit):
    model, trace = linear_fit
    sampled = smc.sample_states(trace, model=model, posterior_predictive=True, random_seed=1)
    assert sampled.posterior_predictive["y"].dims[2:] == trace.observed_data["y"].dims
    errors = sampled.posterior_predictive["y"].values - sampled.states["y_state"].values
    assert_moments(errors.reshape(-1, len(ref.Y)), 0, ref.SIGMA_E**2)
    assert "states" not in trace


def test_a_real_fit_gives_the_joint_posterior(linear_fit):
    model, trace = linear_fit
    grid = np.linspace(-0.995, 0.995, 200)
    fits = [ref.linear_reference(phi) for phi in grid]
    weights = np.exp([fit.llf for fit in fits])
    states = smc.sample_states(trace, model=model, random_seed=1).states["y_state"]
    for factor, on_grid in ((1, np.ones(len(grid))), (trace.posterior["phi"], grid)):
        exact = np.average(
            [fit.smoothed_state[0] for fit in fits] * on_grid[:, None], axis=0, weights=weights
        )
        product = states * factor
        assert (abs(product.mean(["chain", "draw"]) - exact) < 4.5 * product.azstats.mcse()).all()


def test_seeds_are_not_replayed_on_other_data(linear_fit):
    _, trace = linear_fit
    other = ref.linear_model("bootstrap", ref.Y + 3, n_particles=8)
    fixed = trace.copy()
    fixed.posterior["phi"] = xr.full_like(trace.posterior["phi"], PHI)
    assert_mean(paths_of(fixed, other), ref.linear_reference(y=ref.Y + 3).smoothed_state)


def test_a_saved_trace_gives_the_same_paths_in_a_new_process(linear_fit, tmp_path):
    model, trace = linear_fit
    trace.to_netcdf(tmp_path / "fit.nc")
    (tmp_path / "model").write_bytes(cloudpickle.dumps(model))
    script = (
        "import pathlib, pickle, sys, xarray, pmc_smc\n"
        "model = pickle.loads(pathlib.Path('model').read_bytes())\n"
        "trace = pmc_smc.sample_states(xarray.open_datatree('fit.nc'), model=model, random_seed=1)\n"
        "pmc_smc.forecast(trace, 2, model=model).to_netcdf('states.nc')\n"
        "assert 'pmc_smc.plots' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    saved = xr.open_datatree(tmp_path / "states.nc")
    np.testing.assert_array_equal(saved.states["y_state"].values[0], paths_of(trace, model))
    assert saved.predictions["time"].values.tolist() == [11, 12]


class CopyingClient:
    """Runs each task on a copy, last first, as separate workers might."""

    def map(self, function, items, **_):
        futures = [Future() for _ in items]
        for future, item in zip(futures[::-1], items[::-1], strict=True):
            future.set_result(cloudpickle.loads(cloudpickle.dumps(function))(item))
        return futures

    def gather(self, futures):
        return [future.result() for future in futures]


@pytest.mark.parametrize("kept", [["phi", "y_seed"], ["phi"]])
def test_a_client_does_not_change_the_result(linear_fit, kept):
    model, trace = linear_fit
    few = trace.posterior.to_dataset()[kept].isel(draw=slice(20))
    paths = paths_of(few, model)
    np.testing.assert_array_equal(paths_of(few, model, client=CopyingClient()), paths)
    assert len(np.unique(paths, axis=0)) > 15


@pytest.mark.slow
def test_working_memory_does_not_grow_with_the_draws():
    model = ref.linear_model("adapted", np.sin(np.arange(200.0)))
    choice = Choice(find_terms(model)[0].spec.methods()[0], 8)

    def beyond_result(count):
        trace = trace_of(count, phi=PHI, y_seed=choice.fresh_seeds(np.random.default_rng(0), count))
        tracemalloc.start()
        size = paths_of(trace, model).nbytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - size

    paths_of(trace_of(2, phi=PHI, y_seed=choice.fresh_seeds(np.random.default_rng(0), 2)), model)
    assert beyond_result(8200) - beyond_result(4100) < 0.1 * 4100 * 200 * 8


def test_a_long_call_shows_progress(linear_fit, monkeypatch, capsys):
    model, trace = linear_fit
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    smc.sample_states(trace, model=model, progressbar=False)
    assert not capsys.readouterr().out
    smc.sample_states(trace, model=model)
    assert "Sampling states" in capsys.readouterr().out


def test_refusals(linear_fit):
    model, trace = linear_fit
    with pytest.raises(TypeError, match="Pass model="):
        smc.sample_states(trace)
    with pytest.raises(KeyError, match="lacks 'phi'"):
        smc.sample_states(trace_of(3), model=model)
    with pytest.raises(ValueError, match=r"Choose from \['y'\]"):
        smc.sample_states(trace, model=model, var_names="x")
    with pytest.raises(MemoryError, match="GB"):
        smc.sample_states(trace_of(10**6, phi=PHI), model=ref.linear_model(y=np.zeros(10**6)))


def test_observations_that_only_pytensor_can_draw():
    with pm.Model() as model:
        observation = lambda x: pm.Wald.dist(0.1 * pt.tanh(x) + 1, 50.0)  # noqa: E731
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(x),
            observation=observation,
            observed=[1.0, 1.1],
        )
    assert find_terms(model)[0].spec.description.observation is None
    sampled = smc.sample_states(trace_of(300), model=model, posterior_predictive=True, random_seed=1)
    assert_mean(
        sampled.posterior_predictive["y"].values[0] - 0.1 * np.tanh(sampled.states["y_state"].values[0]),
        [1, 1],
    )

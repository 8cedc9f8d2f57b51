"""A run that is resumed equals one that never stopped, and a long one says how it is getting on."""

import itertools
import json
import re
import signal
import subprocess
import sys
import zlib
from base64 import b64encode
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.backends.zarr import ZarrTrace

import pmc_smc as smc
from pmc_smc.mcmc.adaptation.warmup import Warmup
from pmc_smc.mcmc.long_runs import narration
from pmc_smc.mcmc.long_runs.encoding import decode
from tests.mcmc.posteriors import assert_matches, lgss_data, phi_model, phi_posterior, sample
from tests.mcmc.test_leapfrog import DESIGN, ERRORS, series

Y = lgss_data(20)
QUIETLY = {"progressbar": False, "compute_convergence_checks": False, "cores": 1}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def single(y=Y, lowest=-1.0, noise=0.5):
    with pm.Model() as model:
        phi = pm.Uniform("phi", lowest, 1)
        smc.LGSS("y", phi, pm.HalfNormal("sigma"), noise, filter="bootstrap", observed=pm.Data("data", y))
        pm.Deterministic("twice", 2 * phi)
    return model


def panel():
    with pm.Model(coords={"site": list("abc")}) as model:
        phi = pm.Uniform("phi", -1, 1, dims="site")
        smc.LGSS("y", phi, pm.HalfNormal("sigma"), 0.5, observed=np.array([Y, -Y, Y[::-1]]))
    return model


def in_company(counts="ab"):
    with pm.Model() as model:
        centre, noisy = pm.Normal("centre", 0, 0.5), pm.Bernoulli("noisy", 0.5, shape=2)
        phi = pm.Normal("phi", centre, 0.3)
        smc.LGSS("y", phi, 1.0, pt.switch(noisy[0], 0.8, 0.5), observed=Y)
        for name in counts:  # Two make a nested compound step, which a ZarrTrace cannot store.
            pm.Poisson(name, 3)
    return model


def regression():
    """Enough coefficients for leapfrog proposals."""
    with pm.Model() as model:
        series(DESIGN @ pm.Normal("beta", shape=DESIGN.shape[1]), ERRORS, filter="twisted")
    return model


def assert_same_draws(trace, expected):
    xr.testing.assert_equal(trace.posterior, expected.posterior)
    for name in expected.sample_stats.data_vars:
        if re.search("pmh_|step_size", name):
            xr.testing.assert_equal(trace.sample_stats[name], expected.sample_stats[name])


@pytest.fixture
def no_warmup(monkeypatch):
    return lambda: monkeypatch.setattr(Warmup, "plan", lambda *_: pytest.fail("A new warm-up began."))


@pytest.fixture(scope="module")
def fitted():
    return sample(model := single(), draws=60), model


@pytest.mark.parametrize("build", [single, panel, in_company, regression])
def test_a_resumed_run_equals_an_unbroken_one(build, no_warmup):
    short, whole = (sample(build(), draws=draws, tune=30) for draws in (12, 30))
    no_warmup()
    longer = smc.resume(short, 8, model=build(), **QUIETLY)
    assert_same_draws(
        smc.resume(longer, 10, model=build(), **QUIETLY | {"cores": 2, "mp_ctx": "fork"}), whole
    )
    assert short.posterior.sizes["draw"] == 12


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
@pytest.mark.parametrize("writer", ["to_netcdf", "to_zarr"])
def test_a_trace_goes_on_from_disk(fitted, writer, tmp_path):
    trace, model = fitted
    getattr(trace.isel(draw=slice(25)), writer)(tmp_path / "trace")
    assert_same_draws(smc.resume(tmp_path / "trace", 35, model=model, **QUIETLY), trace)
    assert_same_draws(smc.resume(str(tmp_path / "trace"), model=model, **QUIETLY), trace)


def test_a_selection_goes_on_and_loses_what_was_derived(fitted):
    trace, model = fitted
    part = smc.sample_states(trace.sel(chain=[1], draw=slice(8, 40, 4)), model=model, progressbar=False)
    result = smc.resume(part, 19, model=model, **QUIETLY)
    assert_same_draws(result, trace.sel(chain=[1], draw=[*range(8, 41, 4), *range(41, 60)]))
    assert set(result.children) == set(trace.children)


def test_another_seed_gives_other_draws_of_the_same_posterior():
    trace = sample(model := phi_model(Y), draws=5)
    own, other = (smc.resume(trace, 500, model=model, random_seed=seed, **QUIETLY) for seed in (None, 99))
    assert_matches(other, phi_posterior(Y))
    assert (own.posterior.phi != other.posterior.phi).mean() > 0.9


def renumbered(trace):
    later = trace.isel(draw=slice(20, None))
    return later.map_over_datasets(lambda g: g.assign_coords(draw=g.draw - 20) if "draw" in g.dims else g)


def test_snapshots_are_small_and_leave_the_stats_numeric(fitted):
    trace, _ = fitted
    assert all(stat.dtype.kind in "if" for stat in trace.sample_stats.values())
    assert max(map(len, trace.sampler_state["snapshots"].values)) < 10_000


@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        (None, lambda: single(-Y), "data '(y|data)' differ"),
        (None, lambda: single(noise=0.6), "log-likelihood is"),
        (None, lambda: phi_model(Y), r"do not both have \['sigma_log__'\]"),
        (None, panel, "has shape"),
        (renumbered, single, "renumbered"),
        (lambda trace: trace.isel(chain=0), single, "Select with lists"),
        (
            lambda trace: trace.drop_nodes("sampler_state"),
            single,
            "initvals",
        ),
    ],
)
def test_what_cannot_go_on_is_refused(fitted, change, model, message):
    with pytest.raises(ValueError, match=message):
        smc.resume(change(fitted[0]) if change else fitted[0], 5, model=model(), **QUIETLY)


@pytest.mark.parametrize("content", [["record", "Path", {}], ["record", "Chain", {}], ["array", "O", [], ""]])
def test_only_records_are_built_from_a_snapshot(content):
    with pytest.raises(ValueError, match="damaged"):
        decode(b64encode(zlib.compress(json.dumps(content).encode())).decode())


KILLED = """
import os, signal, sys
import pytensor
from pymc.backends.zarr import ZarrTrace
from tests.building import INTERPRETED
from tests.mcmc.test_long_runs import in_company, sample

def kill(trace, draw):
    if (draw.chain, draw.draw_idx) == (1, 47):
        os.kill(os.getpid(), signal.SIGKILL)

pytensor.config.mode = INTERPRETED
trace = ZarrTrace(sys.argv[1], draws_per_chunk=20)
sample(in_company("a"), chains=3, tune=30, draws=30, trace=trace, callback=kill)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGKILL.")
def test_a_killed_run_goes_on_from_its_last_chunk(tmp_path):
    """Chain 0 has ended, chain 1 is sampling, and chain 2 has not begun."""
    path, model = tmp_path / "run", in_company("a")
    child = subprocess.run([sys.executable, "-c", KILLED, path], cwd=Path(__file__).parents[2])
    assert child.returncode == -signal.SIGKILL
    whole = sample(model, chains=3, tune=30, draws=35)

    opened = xr.load_datatree(path, engine="zarr", consolidated=False)
    assert list(opened["_sampling_state"]["draw_idx"]) == [60, 40, 0]
    xr.testing.assert_equal(smc.resume(opened, 5, model=model, **QUIETLY).posterior, whole.posterior)
    assert smc.resume(path, model=model, **QUIETLY).posterior.sizes["draw"] == 30
    smc.resume(path, 5, model=model, **QUIETLY)
    xr.testing.assert_equal(xr.load_datatree(path, engine="zarr").posterior, whole.posterior)


def test_a_run_that_stopped_in_warm_up_begins_again(fitted):
    def stop(trace, draw):
        if draw.draw_idx == 55:
            raise MemoryError

    (expected, model), trace = fitted, ZarrTrace(draws_per_chunk=50)
    with pytest.raises(MemoryError):
        sample(model, draws=60, trace=trace, callback=stop)
    xr.testing.assert_equal(smc.resume(trace, model=model, **QUIETLY).posterior, expected.posterior)


def test_a_step_keeps_its_tuning_until_the_data_change(no_warmup, monkeypatch):
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), 1.0, 0.5, observed=pm.Data("data", -Y))
    steps = [smc.PMH(model=model) for _ in range(2)]
    sample(model, step=steps[0], draws=2)
    pm.set_data({"data": Y}, model=model)
    first = sample(model, step=steps[0], draws=2)
    assert_same_draws(sample(model, step=steps[1], draws=2, cores=2, mp_ctx="fork"), first)
    no_warmup()
    again = [sample(model, step=step, tune=0, draws=400) for step in steps]
    assert_same_draws(*again)
    assert_matches(again[0], phi_posterior(Y))
    assert (again[0].sample_stats.pmh_n_particles == first.sample_stats.pmh_n_particles[-1, -1]).all()


@pytest.mark.parametrize(
    ("tick", "quiet", "speaks"), [(1e3, False, True), (1e3, True, False), (1e-4, False, False)]
)
def test_only_a_long_fit_speaks_and_its_draws_are_the_same(fitted, tick, quiet, speaks, monkeypatch, caplog):
    clock = itertools.count(step=tick)
    monkeypatch.setattr(narration, "now", lambda: next(clock))
    with caplog.at_level("INFO", logger="pymc"):
        assert_same_draws(sample(fitted[1], draws=60, quiet=quiet), fitted[0])
    assert bool(re.search(r"PMH, chain 1: \d+ of 60 draws made; about \d+ \w+ to go", caplog.text)) == speaks
    assert ("PMH, chain 0: warming up" in caplog.text) == speaks == ("to go" in caplog.text)


@pytest.mark.parametrize("name", ["auto", "exact"])
@pytest.mark.parametrize("wanted", [True, ["y"]])
def test_a_pointwise_log_likelihood_is_refused_before_sampling(name, wanted):
    def fail(trace, draw):
        pytest.fail("Sampling began.")

    with pytest.raises(ValueError, match="predictive_scores"):
        sample(phi_model(Y, filter=name), idata_kwargs={"log_likelihood": wanted}, callback=fail)

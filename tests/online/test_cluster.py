import time

import arviz as az
import distributed
import pymc as pm
import pytest
import xarray as xr

import pmc_smc as smc
from tests.online.grids import PHI, ar1_model, ar1_series, exact_ar1, learner
from tests.online.worker_faults import EndOnce

Y = ar1_series(100)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_smc2_gives_the_serial_result_though_a_worker_ends(client, tmp_path):
    model = ar1_model(Y, filter="bootstrap")
    serial = learner(model).idata
    with distributed.get_task_stream(client) as stream:
        xr.testing.assert_identical(learner(model, client=client).idata, serial)
    assert len({task["worker"] for task in stream.data}) == 2

    client.register_plugin(EndOnce(tmp_path / "ended"), name="end-once")
    xr.testing.assert_identical(learner(model, client=client).idata, serial)
    assert (tmp_path / "ended").exists()


def test_ctrl_c_frees_the_workers(client, monkeypatch):
    def interrupt_once_sampling(_):
        assert distributed.Event("sampling").wait(timeout=120)
        raise KeyboardInterrupt

    def slowly(**_):
        distributed.Event("sampling").set()
        time.sleep(0.1)

    monkeypatch.setattr(distributed, "as_completed", interrupt_once_sampling)
    with pytest.raises(KeyboardInterrupt):
        smc.sample_on_cluster(client, 10_000, model=ar1_model(Y[:10]), callback=slowly, progressbar=False)
    for worker in client.nthreads():
        assert client.submit(abs, -1, workers=worker, pure=False).result(timeout=120) == 1


def test_each_chain_starts_from_its_own_initvals(client):
    with ar1_model(Y[:10], filter="adapted", n_particles=8) as model:
        options = {"step": smc.PMH(proposal_cov=1e-12, iterations=1), "tune": 0, "progressbar": False}
        starts = [{"phi": -0.5}, {model["phi"]: 0.25}]
        trace = smc.sample_on_cluster(client, 100, chains=2, initvals=starts, **options)
        with pytest.raises(ValueError, match="2 entries for 3 chains"):
            smc.sample_on_cluster(client, chains=3, initvals=starts)
    assert trace.posterior["phi"].mean("draw").values == pytest.approx([-0.5, 0.25], abs=1e-3)


def test_chains_cannot_share_a_trace_backend(client):
    with ar1_model(Y[:10]), pytest.raises(ValueError, match="share no `trace`"):
        smc.sample_on_cluster(client, trace=pm.backends.NDArray())


def test_chains_and_states_do_not_depend_on_the_workers(client):
    model = ar1_model(Y[:40])

    def fit():
        trace = smc.sample_on_cluster(client, 200, chains=3, model=model, random_seed=1, progressbar=False)
        return smc.sample_states(trace, model=model, client=client, random_seed=2, progressbar=False)

    client.wait_for_workers(2)
    on_two = fit()
    client.retire_workers(list(client.nthreads())[:1], close_workers=True)
    assert len(client.nthreads()) == 1
    on_one, serial = fit(), smc.sample_states(on_two, model=model, random_seed=2, progressbar=False)
    for group in ("posterior", "states", "observed_data"):
        xr.testing.assert_equal(on_one[group], on_two[group])
    xr.testing.assert_equal(serial["states"], on_two["states"])

    phi = on_two.posterior["phi"]
    assert len(set(phi.isel(draw=-1).values)) == 3
    assert abs(phi.mean() - exact_ar1(Y).moments(PHI, 40)[0]) < 4 * az.mcse(on_two, var_names="phi")["phi"]

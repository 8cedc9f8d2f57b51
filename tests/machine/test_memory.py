"""Raw addresses. `.ci/run` repeats the tests marked `memory` in the checked mode."""

import os
import signal
import subprocess
import sys
import weakref

import numpy as np
import pymc as pm
import pytest

import pmc_smc as smc
from pmc_smc.machine.memory import Records, fields

RECORD = np.dtype(fields("size") + fields("values", points_to=float))


@pytest.mark.parametrize(
    "wrong", [{"values": np.arange(3)}, {"values": np.ones(6)[::2]}, {"size": np.ones(1)}]
)
def test_a_field_refuses_an_array_of_another_type(wrong):
    with pytest.raises(TypeError, match="takes packed"):
        Records(RECORD).store(**wrong)


def test_records_keep_an_array_until_it_is_replaced():
    records, values = Records(RECORD), np.ones(3)
    records.store(values=values)
    held = weakref.ref(values)
    del values
    assert records.table["values"][0] == held().ctypes.data
    records.store(values=0)
    assert held() is None


@pytest.mark.skipif(os.name != "posix", reason="the checked mode needs mprotect")
def test_the_checked_mode_stops_a_read_past_the_end():
    script = (
        "import ctypes, numpy; from pmc_smc.machine.memory import fenced; a = fenced(numpy.arange(3.0))\n"
        "for i in range(4): print(ctypes.c_double.from_address(a.ctypes.data + 8 * i).value, flush=True)"
    )
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=False)
    assert run.stdout.split() == [b"0.0", b"1.0", b"2.0"]
    assert -run.returncode in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.memory
@pytest.mark.parametrize(("name", "shape"), [("twisted", (23,)), ("bootstrap", (3, 9))])
def test_every_loop_runs_at_sizes_that_fill_no_block_of_lanes(name, shape):
    y = np.random.default_rng(0).normal(size=shape)
    with pm.Model():
        smc.LGSS("y", pm.Uniform("phi", -1, 1), 1.0, 1.0, filter=name, n_particles=67, observed=y)
        trace = pm.sample(20, chains=1, random_seed=1, progressbar=False, compute_convergence_checks=False)
        for source in (trace, trace.posterior):  # Replayed, and by conditional SMC.
            assert np.isfinite(smc.sample_states(source, random_seed=1).states["y_state"]).all()
        assert np.isfinite(smc.filter_states({"phi": 0.5}, random_seed=1)["filtered_mean"]).all()
        assert np.isfinite(smc.SMC2(draws=64, cores=1, random_seed=1).log_evidence)

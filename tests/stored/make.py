"""Wrote `835d7bb.tar.xz`: traces and SMC2 checkpoints as commit 835d7bb stored them.

Run it as `python make.py 835d7bb`, with that commit's `pmc_smc` on the path. An archive is never written
again; a later release adds its own.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import pymc as pm
from cases import CASES, CHECKPOINTS, TRACES

import pmc_smc as smc


def write_trace(name, folder):
    with CASES[name].model():
        trace = pm.sample(150, chains=2, cores=1, random_seed=1, progressbar=False)
    trace.to_netcdf(folder / f"{name}.trace.nc")


def write_checkpoint(name, folder):
    method = "liu-west" if name == "liu_west" else "smc2"
    model = CASES[name].model(CHECKPOINTS[name])
    n_particles = 1 if name == "twisted" else 8  # One is so noisy that the learner turns to the twist.
    options = {"draws": 128, "n_particles": n_particles, "max_particles": 16, "method": method}
    smc.SMC2(model, random_seed=1, progressbar=False, **options).save(folder / f"{name}.checkpoint.nc")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for name in TRACES:
            write_trace(name, Path(temporary))
        for name in CHECKPOINTS:
            write_checkpoint(name, Path(temporary))
        with tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}.tar.xz"), "x:xz") as archive:
            for path in sorted(Path(temporary).iterdir()):
                archive.add(path, path.name)

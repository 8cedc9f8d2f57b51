"""R's stochvol, a sampler for the volatility model alone."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness.process import Unavailable
from benchmarks.workloads import WORKLOADS

_PACKAGE_ABSENT = 3


def sample(workload: str, draws: int, seed: int) -> dict:
    if not shutil.which("Rscript"):
        raise Unavailable("Rscript is not on PATH")
    spec = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder) / "y.txt", spec.load())
        command = ["Rscript", Path(__file__).with_suffix(".R"), workload, str(draws), folder, str(seed)]
        process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if process.returncode == _PACKAGE_ABSENT:
            raise Unavailable("R has no stochvol package")
        process.check_returncode()
        columns = np.loadtxt(Path(folder) / "draws.txt", unpack=True)
    seconds, version = process.stdout.split()[-2:]
    return {
        "draws": dict(zip(spec.parameters, columns[:, None], strict=True)),
        "loop_seconds": float(seconds),
        "setting": f"1 chain of {draws:,} draws",
        "versions": {"stochvol": version},
    }

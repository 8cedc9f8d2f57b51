"""Call a function in a fresh, pinned, single-threaded process.

Both ends are here. They need only the standard library, so that the far end runs in
a peer's own environment.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PROJECT_PYTHON = (sys.executable,)
# particles pins a NumPy that PyMC cannot use, and that has no wheels past Python 3.12.
_ISOLATED = ("uv", "run", "--quiet", "--no-project", "--isolated")
PARTICLES_PYTHON = (*_ISOLATED, "--python", "3.12", "--with", "particles", "python")
_LEAST_LIMIT, _PATIENCE = 420, 10  # Seconds, and a multiple of the time that is expected.

_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_X64": "1",
}


class Unavailable(Exception):
    """A data set, a peer or a core is absent, so the measurement is skipped."""


class Failed(Exception):
    """The process ended without a result."""


def available_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def call_in_process(
    target: str,
    arguments: dict,
    *,
    python: Sequence[str] = PROJECT_PYTHON,
    cores: Sequence[int] | None = None,
    variables: dict[str, str] | None = None,
    expected_seconds: float = 0,
) -> dict:
    """The result of `target(**arguments)`, on the caller's cores unless others are given."""
    limit = max(_LEAST_LIMIT, round(_PATIENCE * expected_seconds))
    request = {"target": target, "arguments": arguments, "cores": cores or available_cores(), "limit": limit}
    environment = os.environ | _ONE_THREAD | (variables or {})
    with tempfile.TemporaryDirectory() as folder:
        reply_file = Path(folder) / "reply.json"
        command = [*python, "-m", "benchmarks.harness", json.dumps(request), reply_file]
        try:
            process = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
        except FileNotFoundError:
            raise Unavailable(f"{python[0]} is not on PATH") from None
        if process.returncode == -signal.SIGALRM:
            raise Failed(f"No result within {limit} s.")
        if process.returncode:
            raise Failed(f"Exit status {process.returncode}.\n{process.stderr[-3000:]}")
        reply = json.loads(reply_file.read_text())
    if "unavailable" in reply:
        raise Unavailable(reply["unavailable"])
    return reply["result"]


def serve(request_json: str, reply_file: str) -> None:
    request = json.loads(request_json)
    # Before any import, because thread pools size themselves as they load.
    os.sched_setaffinity(0, request["cores"])
    signal.alarm(request["limit"])
    module, function = request["target"].split(":")
    try:
        reply = {"result": getattr(importlib.import_module(module), function)(**request["arguments"])}
    except Unavailable as reason:
        reply = {"unavailable": str(reason)}
    except ModuleNotFoundError as error:
        if error.name.startswith(("pmc_smc", "benchmarks")):
            raise
        reply = {"unavailable": f"{error.name} is not installed"}
    Path(reply_file).write_text(json.dumps(reply, default=lambda array: array.tolist()))

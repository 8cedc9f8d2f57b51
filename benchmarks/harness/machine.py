"""The hardware and versions behind a result."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

_PACKAGES = ("pmc_smc", "pymc", "pytensor", "numba", "nutpie", "jax", "pypomp", "statsmodels", "hmmlearn")


def hardware() -> str:
    details = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)$", details, re.MULTILINE)
    vectors = [flag.upper() for flag in ("avx512f", "avx2", "asimd") if flag in details.split()]
    processor = model[1] if model else platform.machine()
    return ", ".join([processor, *vectors[:1], f"{os.cpu_count()} cores", platform.system()])


def versions() -> dict[str, str]:
    installed = {package.name.replace("-", "_"): package.version for package in metadata.distributions()}
    return {"Python": platform.python_version()} | {
        name: installed[name] for name in _PACKAGES if name in installed
    }

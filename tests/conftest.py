import signal
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings

SHARED = Path(__file__).parents[2] / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def ctrl_c():
    """Makes SIGINT raise, which it does not in a job that a shell started in the background."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(scope="session")
def reference_data():
    """Reads a public series that is kept beside the checkout, and skips the test where it is absent."""

    def read(name):
        for folder in (SHARED / "data", SHARED / "peers" / "data", SHARED / "workloads" / "epidemics"):
            if (folder / f"{name}.csv").exists():
                return pd.read_csv(folder / f"{name}.csv")
        pytest.skip(f"the reference series {name} is not present")

    return read

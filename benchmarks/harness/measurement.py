"""What a section asks the runner for."""

from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.harness.process import PROJECT_PYTHON

PRODUCT = "pmc_smc"

type Results = dict[str, dict[str, dict]]
"""Finished results by section, then by measurement name."""


@dataclass(frozen=True)
class Measurement:
    """One call, in a fresh process, of a function that returns a dict of numbers, text and arrays."""

    name: str
    target: str
    """The function, as "module:name"."""
    arguments: dict = field(default_factory=dict)
    python: tuple[str, ...] = PROJECT_PYTHON
    digest: Callable[[dict], dict] = dict
    """Reduces the result to what is stored. It runs in the project's environment, off the clock."""
    cores: int = 1
    wall_clock: bool = False
    """Nothing else runs meanwhile."""
    expected_seconds: float = 10
    """The longest start first, so that the jobs finish together."""

"""Particle Metropolis-Hastings for state-space models, inside PyMC."""

from importlib import import_module
from typing import Any

import lazy_loader

# The names in __init__.pyi load on first use, because importing Numba takes a second.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    value = _load(name)
    import_module("pmc_smc.mcmc.pmh")  # It registers itself with pm.sample.
    return value

"""Particle Metropolis-Hastings for state-space models, inside PyMC."""

import lazy_loader

# The names in __init__.pyi load on first use, because importing Numba takes a second.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Numerics on NumPy and Numba alone: nothing here knows of PyMC."""

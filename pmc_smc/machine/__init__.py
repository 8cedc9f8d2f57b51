"""From expressions to machine code, on NumPy and Numba alone: nothing here knows of PyMC."""

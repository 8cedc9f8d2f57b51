"""Scalar expressions, their derivatives, and small matrices of them. NumPy alone."""

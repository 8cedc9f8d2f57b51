"""Paths that are drawn forwards: forecasts, simulations and scenarios."""

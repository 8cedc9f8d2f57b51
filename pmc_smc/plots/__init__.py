"""Plots on arviz-plots, one a file."""

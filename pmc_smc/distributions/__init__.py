"""The PyMC distributions, their likelihoods and their data."""

"""Particle Metropolis-Hastings."""

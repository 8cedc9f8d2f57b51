"""Samplers for the parameters: PMH and SMC2."""

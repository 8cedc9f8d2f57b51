"""Each filter as routines for the one loop, derived from a model's description."""

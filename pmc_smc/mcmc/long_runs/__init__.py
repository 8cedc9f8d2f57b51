"""Runs that take long: what they say meanwhile, what they store, and how they go on."""

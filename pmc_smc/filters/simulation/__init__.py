"""Run a model with no data to weigh, and check its draws."""

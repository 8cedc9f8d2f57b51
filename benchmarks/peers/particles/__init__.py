"""The models and calls of the `particles` package, which has its own environment."""

"""The particle filters of a model: which there are, how they are run, and how one is chosen."""

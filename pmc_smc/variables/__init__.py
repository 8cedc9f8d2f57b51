"""The PyMC variables: `StateSpace`, the named models, and their Ops."""

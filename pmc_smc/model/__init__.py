"""From a user's PyMC expressions to one `Description` of the model, and its structure."""

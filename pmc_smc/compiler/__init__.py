"""From PyMC expressions to structure, per-particle functions and machine code."""

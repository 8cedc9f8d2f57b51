"""A coordinate z as a mixture sees it: z itself, exp(rate z), or expit(z).

These undo PyMC's transforms. A scale near zero has a long, thin tail on the log scale, and a ridge that
is straight between natural parameters is bent there. The right choice removes both.
"""

import math

from pmc_smc.machine.jit import helper

EXPIT = -1.0  # In place of a rate. A rate of 0 leaves the coordinate as it is.


@helper
def reparameterise(z: float, rate: float) -> tuple[float, float]:
    """The reparameterised value, and the log of its slope."""
    if rate == EXPIT:
        small = math.exp(-abs(z))
        return (1.0 if z > 0 else small) / (1 + small), -abs(z) - 2 * math.log1p(small)
    return (math.exp(rate * z), rate * z + math.log(rate)) if rate else (z, 0.0)


@helper
def undo_reparameterisation(value: float, rate: float) -> float:
    """Not finite outside the range of `reparameterise`."""
    if rate == EXPIT:
        return math.log(value / (1 - value))
    return math.log(value) / rate if rate else value

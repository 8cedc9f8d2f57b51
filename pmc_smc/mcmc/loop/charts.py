"""A coordinate z as a mixture sees it: z itself, exp(rate z), or expit(z).

These undo PyMC's transforms. A scale near zero has a long, thin tail on the log scale, and a ridge that
is straight between natural parameters is bent there. Neither is so in the right chart.
"""

import math

from pmc_smc.machine.jit import helper

EXPIT = -1.0  # In place of a rate. A rate of 0 leaves the coordinate as it is.


@helper
def to_chart(z: float, rate: float) -> tuple[float, float]:
    """The value in the chart, and the log of its slope."""
    if rate == EXPIT:
        small = math.exp(-abs(z))
        return (1.0 if z > 0 else small) / (1 + small), -abs(z) - 2 * math.log1p(small)
    return (math.exp(rate * z), rate * z + math.log(rate)) if rate else (z, 0.0)


@helper
def from_chart(value: float, rate: float) -> float:
    """Not finite outside the chart's range."""
    if rate == EXPIT:
        return math.log(value / (1 - value))
    return math.log(value) / rate if rate else value

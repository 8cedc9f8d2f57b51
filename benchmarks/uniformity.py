"""Neyman's smooth test that ranks are uniform on (0, 1).

Each of the first four Legendre polynomials, summed over uniform ranks and scaled, is near N(0, 1), and they
are uncorrelated. The first sees a posterior that is shifted, and the second one of the wrong width.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

LEVEL = 0.01
"""The chance that a right sampler is rejected, over all the quantities of one model."""

_DEGREES = np.arange(1, 5)


@dataclass(frozen=True)
class Uniformity:
    too_high: float
    """In standard errors; negative if the draws lie too low."""
    too_wide: float
    p_value: float

    @classmethod
    def of(cls, ranks: Sequence[float]) -> Uniformity:
        polynomials = special.eval_legendre(_DEGREES, 2 * np.array(ranks)[:, None] - 1)
        scores = polynomials.sum(axis=0) * np.sqrt((2 * _DEGREES + 1) / len(ranks))
        return cls(-scores[0], -scores[1], stats.chi2.sf(scores @ scores, len(_DEGREES)))

    def is_rejected(self, quantities: int) -> bool:
        return self.p_value < LEVEL / quantities

"""The steps of the lattice that drives N sorted particles: particle i gets shift + i * step, modulo 1.

Any steps are unbiased. But if a small integer combination of them is nearly whole, rows of noise move
together across the particles, and the estimate is far noisier than with independent noise.
"""

import functools

import numpy as np

from pmc_smc.machine.particles.job import LATTICE_ROWS

_CANDIDATES = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71]) % 1
_MULTIPLES = np.arange(-5, 6)


def _generator(n_points: int) -> int:
    """The points (i / N, i g / N mod 1) are even when the continued fraction of g / N has small terms."""

    def unevenness(generator: int) -> tuple[int, int]:
        terms, a, b = [], n_points, generator
        while b:
            terms.append(a // b)
            a, b = b, a % b
        return (max(terms), sum(terms)) if a == 1 else (n_points + 1, 0)

    golden = round(0.382 * n_points)
    return min(range(max(1, golden - 20), min(n_points, golden + 20) + 1), key=unevenness)


@functools.cache
def lattice_steps(n_points: int, n_rows: int) -> tuple[int, ...]:
    """`LATTICE_ROWS` steps in 64-bit fixed point, of which the first `n_rows` are chosen, one at a time."""
    generator = _generator(n_points)
    steps, sizes = [(generator << 64) // n_points], np.maximum(np.abs(_MULTIPLES), 1)
    sums, weights = _MULTIPLES * generator / n_points, 1 / sizes
    for _ in range(1, min(n_rows, LATTICE_ROWS)):
        combined = sums[:, None] + _CANDIDATES[:, None, None] * _MULTIPLES
        weights = weights[:, None] / sizes
        gaps = np.maximum(n_points * np.abs(combined - np.rint(combined)), 1)
        best = np.argmin(((weights / gaps) ** 2).sum(axis=(1, 2)))
        steps.append(int(_CANDIDATES[best] * 2**64))
        sums, weights = combined[best].ravel(), weights.ravel()
    return tuple((step + 2**63) % 2**64 - 2**63 for step in steps) + (0,) * (LATTICE_ROWS - len(steps))

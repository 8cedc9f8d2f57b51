"""Exact Poisson and Binomial draws in lanes, each from one uniform.

A count with a small mean inverts its distribution function, all lanes stepping together until the last
is done. It rises with the uniform, so evenly spread noise gives evenly spread counts. Poisson is the
Binomial with p = 0 and infinitely many trials:

    P(k) / P(k - 1) = (mean + p) / ((1 - p) k) - p / (1 - p)

Larger means go lane by lane to a rejection sampler. Invalid parameters give NaN, unless there are no trials.
"""

import numpy as np

from pmc_smc.machine.simd.maths import exp_of_negative, rarely
from pmc_smc.symbolic.expr import ZERO, Expr, Value, apply, as_expr, at_most, equal, where

INVERSION_LIMIT = 100.0
LARGEST_INVERTED = 256  # The mass beyond this is below 1e-35 at every mean that is inverted.
_SHORT_OF_ONE = 1 - 1e-12  # So that rounding cannot leave the sum of the masses short of the uniform.


def _count(u: Expr, n: Value, p: Expr, mean: Expr, log_zero_mass: Expr, valid: Expr) -> Expr:
    small, spread = valid & (mean < INVERSION_LIMIT), 1 / (1 - p)
    masses = exp_of_negative(log_zero_mass), (mean + p) * spread, p * spread
    inverted = Expr("invert", (where(small, u * _SHORT_OF_ONE, -1), *masses))
    rejected = Expr("draw_large_count", (u, as_expr(n), p, where(valid & ~small, mean, np.nan)))
    return rarely(~small, where(equal(n, 0), 0, rejected), at_most(inverted, n))


def draw_poisson(u: Expr, rate: Expr) -> Expr:
    return _count(u, np.inf, ZERO, rate, -rate, (rate >= 0) & (rate < np.inf))


def draw_binomial(u: Expr, n: Expr, p: Expr) -> Expr:
    flipped = p > 0.5
    rarer = where(flipped, 1 - p, p)
    valid = (n >= 0) & (n < np.inf) & equal(n, apply("floor", n)) & (rarer >= 0)
    count = _count(u, n, rarer, n * rarer, n * apply("log1p", -rarer), valid)
    return where(flipped, n - count, count)

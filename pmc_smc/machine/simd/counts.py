"""Exact Poisson and Binomial draws in lanes, each the quantile of one uniform.

A count rises with its uniform, so evenly spread noise gives evenly spread counts. Poisson is the Binomial
with p = 0 and infinitely many trials. A small mean adds up the masses, all lanes stepping together:

    P(k) / P(k - 1) = (mean + p) / ((1 - p) k) - p / (1 - p)

A large mean takes the same time whatever its size. The count is the floor of a smooth variable, whose
Cornish-Fisher expansion in the normal quantile w is

    x = mean + 1/2 + sd w + (1 - 2p) (w^2 - 1) / 6 + O(1 / sd).

The error of the expansion matters only if an integer lies within it, and then the masses are added up after
all. Giles (2016), "Algorithm 955", does this for Poisson. Invalid parameters give NaN, if there are trials.
"""

import numpy as np

from pmc_smc.machine.simd.maths import exp_of_negative, normal_quantile, polynomial, rarely, twice_atanh
from pmc_smc.symbolic.expr import ZERO, Expr, Value, apply, as_expr, at_least, at_most, equal, sqrt, where

INVERSION_LIMIT = 10.0  # Near this mean the two ways cost the same.
LARGEST_INVERTED = 64  # The mass beyond this is below 1e-25 at every mean that is added up in lanes.
_SHORT_OF_ONE = 1 - 1e-12  # So that rounding cannot leave the sum of the masses short of the uniform.
_LOG_TERMS = 14  # They give log(1 - p) to 14 digits, for p up to a half.

# The terms in 1 / sd^0 to 1 / sd^3, from the Binomial's cumulants with Sheppard's corrections. Each is a
# polynomial in w^2 whose coefficients are polynomials in p (1 - p), times 1 - 2p and w by turns.
_TERMS = (
    ((-1 / 6,), (1 / 6,)),
    ((-1 / 36, 7 / 36), (-1 / 72, -1 / 36)),
    ((-8 / 405, -4 / 405), (7 / 810, 7 / 1620), (1 / 270, 1 / 540)),
    (
        (671 / 38880, -677 / 19440, -433 / 38880),
        (-137 / 38880, 403 / 38880, 8 / 1215),
        (-23 / 17280, 13 / 4320, 1 / 4320),
    ),
)
_ERROR = (0.008, 0.04, 0, 0.004)  # In w^2, over sd^4: about twice the worst error at any count.


def smooth_count(w: Expr, p: Expr, mean: Expr) -> tuple[Expr, Expr]:
    """x less the mean, and a bound on its error."""
    sd, square, spread = sqrt(mean * (1 - p)), w * w, p * (1 - p)
    inverse = 1 / sd
    first, second, third, fourth = (
        polynomial(square, [polynomial(spread, coefficient) for coefficient in term]) for term in _TERMS
    )
    small = inverse * inverse
    correction = (1 - 2 * p) * (first + small * third) + (w * inverse) * (second + small * fourth)
    return (0.5 + sd * w) + correction, small * small * polynomial(square, _ERROR)


def _large_count(u: Expr, n: Value, p: Expr, mean: Expr, is_large: Expr) -> Expr:
    excess, error = smooth_count(normal_quantile(u), p, mean)
    whole = apply("floor", mean)  # Apart, since a sum with a mean of 1e15 would be rounded.
    rest = excess + (mean - whole)
    steps = apply("floor", rest)
    in_doubt = is_large & (abs(rest - steps - 0.5) > 0.5 - error)
    added_up = Expr("draw_count_quantile", (u, as_expr(n), p, where(in_doubt, mean, np.nan)))
    return rarely(in_doubt, added_up, where(is_large, at_least(whole + steps, 0), np.nan))


def _count(u: Expr, n: Value, p: Expr, mean: Expr, log_zero_mass: Expr, valid: Expr) -> Expr:
    is_small, spread = valid & (mean < INVERSION_LIMIT), 1 / (1 - p)
    masses = exp_of_negative(log_zero_mass), (mean + p) * spread, p * spread
    small = at_most(Expr("invert", (where(is_small, u * _SHORT_OF_ONE, -1), *masses)), n)
    large = where(equal(n, 0), 0, _large_count(u, n, p, mean, valid & ~is_small))
    # Particles are alike, so most blocks of lanes need one way at most. The mass at 0 is over 1 - mean.
    return rarely(is_small & (u > 1 - mean), small, rarely(~is_small, large, ZERO))


def draw_poisson(u: Expr, rate: Expr) -> Expr:
    return _count(u, np.inf, ZERO, rate, -rate, (rate >= 0) & (rate < np.inf))


def draw_binomial(u: Expr, n: Expr, p: Expr) -> Expr:
    flipped = p > 0.5
    rarer = where(flipped, 1 - p, p)
    valid = (n >= 0) & (n < np.inf) & equal(n, apply("floor", n)) & (rarer >= 0)
    u = where(flipped, 1 - u, u)  # So that the count still rises with it.
    count = _count(u, n, rarer, n * rarer, n * twice_atanh(rarer / (rarer - 2), _LOG_TERMS), valid)
    return where(flipped, n - count, count)

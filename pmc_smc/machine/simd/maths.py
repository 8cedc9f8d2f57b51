"""Elementary functions as branch-free arithmetic, since a call to libm cannot be vectorised.

Each reduces its argument to a short interval and evaluates a polynomial there. exp, log, log1p and
expm1 are good to a few units in the last place over the whole float range, infinities and NaN
included. The normal quantile is good to 1e-9 for probabilities in [2^-53, 1 - 2^-53].
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy.special
from numpy.polynomial import Chebyshev, Polynomial

from pmc_smc.symbolic.expr import Expr, Value, apply, as_expr, at_least, at_most, equal, sqrt, where

_LN2_HIGH = float.fromhex("0x1.62e42feep-1")  # Its low bits are zero, so multiples of it are exact.
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_ROUNDER = 1.5 * 2.0**52  # Adding this leaves the nearest integer in the low bits.
_SMALLEST_NORMAL = 2.0**-1022
STREAM_STEP = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio.


def word(value: int) -> Expr:
    """A 64-bit integer constant."""
    return Expr("word", (), value % 2**64)


def _on_words(op: str, a: Expr, b: Expr | int) -> Expr:
    return Expr(op, (a, word(b) if isinstance(b, int) else b))


def _bits(x: Expr) -> Expr:
    return Expr("to_bits", (x,))


def _from_bits(bits: Expr) -> Expr:
    return Expr("from_bits", (bits,))


def _bits_of(value: float) -> int:
    return int(np.float64(value).view(np.uint64))


def rarely(condition: Expr, if_true: Value, if_false: Expr) -> Expr:
    """`where`, but `if_true` is computed only when some lane needs it."""
    return apply("rarely", condition, if_false, if_true)


def polynomial(x: Expr, coefficients: Sequence[Value]) -> Expr:
    """Estrin's scheme: at a few particles the latency of Horner's would dominate."""
    terms = [as_expr(c) for c in coefficients]
    while len(terms) > 1:
        terms = [
            terms[i] + x * terms[i + 1] if i + 1 < len(terms) else terms[i] for i in range(0, len(terms), 2)
        ]
        x = x * x
    return terms[0]


def _power_of_two(rounded: Expr) -> Expr:
    return _from_bits(_on_words("shl", _on_words("word_add", _bits(rounded), 1023), 52))


def _reduce_exp(x: Expr) -> tuple[Expr, Expr]:
    """`(k + _ROUNDER, e)` such that exp(x) = 2^k (1 + e)."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    k = rounded - _ROUNDER
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    return rounded, r + r * r * polynomial(r, [1 / math.factorial(n) for n in range(2, 14)])


def exp(x: Expr) -> Expr:
    rounded, excess = _reduce_exp(x)
    # Near the ends of the range 2^k is not a normal float, but its square root is.
    half_rounded, half_excess = _reduce_exp(0.5 * at_most(at_least(x, -750), 750))
    half = (1 + half_excess) * _power_of_two(half_rounded)
    return rarely(abs(x) > 708, half * half, (1 + excess) * _power_of_two(rounded))


def exp_of_negative(x: Expr) -> Expr:
    """exp(x) for x <= 0, flushed to zero below 1e-300 and for NaN: what a weight needs."""
    rounded, excess = _reduce_exp(x)
    return where(x > -690, (1 + excess) * _power_of_two(rounded), 0)


def expm1(x: Expr) -> Expr:
    rounded, excess = _reduce_exp(x)
    scale = _power_of_two(rounded)
    return rarely(abs(x) > 708, exp(x) - 1, scale * excess + (scale - 1))


def twice_atanh(s: Expr, terms: int) -> Expr:
    """log((1 + s) / (1 - s)) for a small s, to a relative error of about s^(2 terms) / (2 terms)."""
    return s * polynomial(s * s, [2 / (2 * n + 1) for n in range(terms)])


def _log_of_normal(x: Expr, terms: int = 10) -> Expr:
    """log(x) = k log 2 + 2 atanh((m - 1) / (m + 1)), for x = 2^k m with m near 1."""
    shifted = _on_words("word_add", _bits(x), _bits_of(1) - _bits_of(math.sqrt(0.5)))
    k = _from_bits(_on_words("word_or", _on_words("lshr", shifted, 52), _bits_of(2.0**52))) - (2.0**52 + 1023)
    m = _from_bits(_on_words("word_add", _on_words("word_and", shifted, 2**52 - 1), _bits_of(math.sqrt(0.5))))
    return k * _LN2_HIGH + (twice_atanh((m - 1) / (m + 1), terms) + k * _LN2_LOW)


def log(x: Expr) -> Expr:
    subnormal = _log_of_normal(x * 2.0**54) - 54 * math.log(2)
    edge = where(x > 0, where(x < 1, subnormal, x), where(equal(x, 0), -np.inf, np.nan))
    return rarely(~((x >= _SMALLEST_NORMAL) & (x < np.inf)), edge, _log_of_normal(x))


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + where(abs(x) < 1, lost, 0)


def expit(x: Expr) -> Expr:
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


def log_expit(x: Expr) -> Expr:
    return at_most(x, 0) - log1p(exp(-abs(x)))


def gammaln(x: Expr) -> Expr:
    """Stirling's series at x + 8, brought back by the recurrence."""
    small = x < 8
    z = where(small, x + 8, x)
    rising = where(small, polynomial(x, Polynomial.fromroots(-np.arange(8.0)).coef.tolist()), 1)
    bernoulli = scipy.special.bernoulli(14)
    series = polynomial(1 / (z * z), [bernoulli[n] / (n * (n - 1)) for n in range(2, 16, 2)]) / z
    stirling = (z - 0.5) * _log_of_normal(z) - z + 0.5 * math.log(2 * math.pi) + series
    return rarely(~((x > 1e-300) & (x < 1e300)), Expr("lgamma", (x,)), stirling - _log_of_normal(rising))


def maximum(a: Expr, b: Expr) -> Expr:
    return where(equal(b, b), at_least(a, b), b)


def minimum(a: Expr, b: Expr) -> Expr:
    return where(equal(b, b), at_most(a, b), b)


def _divided(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's `divmod`. Rounding may lift a / b to the next integer, which an exact product shows."""
    quotient = apply("floor", a / b)
    rest = where(equal(quotient, 0), a, Expr("fma", (-quotient, b, a)))
    overshot = where(b > 0, rest < 0, rest > 0) > 0
    return quotient - overshot, where(overshot, rest + b, rest)


def floor_divide(a: Expr, b: Expr) -> Expr:
    return _divided(a, b)[0]


def remainder(a: Expr, b: Expr) -> Expr:
    return _divided(a, b)[1]


def power(base: Expr, exponent: Expr) -> Expr:
    logarithm = exponent * log(base)
    return rarely(~(abs(logarithm) < np.inf), Expr("pow", (base, exponent)), exp(logarithm))


@functools.cache
def _quantile_fit(low: float, high: float, degree: int, root: bool) -> list[float]:
    """Coefficients of quantile / sqrt(w) in w = -log(4u(1 - u)) or its root, mapped to [-1, 1]."""

    def ratio(v: np.ndarray) -> np.ndarray:
        w = v * v if root else v
        return -scipy.special.ndtri(np.exp(-w) / (2 * (1 + np.sqrt(-np.expm1(-w))))) / np.sqrt(w)

    fit = Chebyshev.interpolate(ratio, degree, domain=(low, high))
    return np.polynomial.chebyshev.cheb2poly(fit.coef).tolist()


def tail_depth(u: Expr) -> Expr:
    """-log(4u(1 - u)), with the sign of u - 1/2: the first half of the normal quantile."""
    depth = _log_of_normal(4 * u * (1 - u), terms=6)
    return where(u < 0.5, depth, -depth)


def normal_at_depth(depth: Expr) -> Expr:
    """The normal quantile, given `tail_depth`."""

    def piece(v: Expr, low: float, high: float, degree: int, root: bool) -> Expr:
        mapped = v * (2 / (high - low)) - (high + low) / (high - low)
        return polynomial(mapped, _quantile_fit(low, high, degree, root))

    root = sqrt(abs(depth))
    size = rarely(abs(depth) > 7, piece(root, 2.6, 6.1, 15, True), piece(abs(depth), 0, 7, 11, False))
    return where(depth < 0, -root, root) * size


def normal_quantile(u: Expr) -> Expr:
    return normal_at_depth(tail_depth(u))


def scramble(bits: Expr) -> Expr:
    """The SplitMix64 output function: consecutive multiples of an odd number become random words."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = _on_words("word_multiply", _on_words("xor", bits, _on_words("lshr", bits, shift)), multiplier)
    return _on_words("xor", bits, _on_words("lshr", bits, 31))


def unit_interval(bits: Expr) -> Expr:
    """A word's top 52 bits as a float strictly inside (0, 1)."""
    return _from_bits(_on_words("word_or", _on_words("lshr", bits, 12), _bits_of(1))) - (1 - 2.0**-53)


def open_stream(u: Expr) -> Expr:
    """The start of a private stream of uniforms, keyed by the bits of `u`."""
    return scramble(_bits(u))


def next_uniform(stream: Expr) -> tuple[Expr, Expr]:
    stream = _on_words("word_add", stream, STREAM_STEP)
    return stream, unit_interval(scramble(stream))


def progression(start: Expr, step: Expr) -> Expr:
    """The words start, start + step, ... across the lanes, modulo 2^64."""
    return _on_words("word_add", start, _on_words("word_multiply", Expr("lane"), step))


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function
    for function in (
        exp,
        expm1,
        log,
        log1p,
        expit,
        log_expit,
        gammaln,
        maximum,
        minimum,
        floor_divide,
        remainder,
        power,
        normal_quantile,
    )
}

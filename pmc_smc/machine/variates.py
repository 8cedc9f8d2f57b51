"""Exact variates by rejection, each a function of one uniform `u` in (0, 1).

They draw on a private stream of uniforms, keyed by the bits of `u`. Invalid parameters give NaN. The
public functions are plain Python, to be compiled with `native`.
"""

import math

import numpy as np

from pmc_smc.machine.jit import helper, inlined

_STREAM_STEP = np.uint64(0x9E3779B97F4A7C15)


def large_count(u: float, n: float, p: float, mean: float) -> float:
    """A Binomial(n, p) count for p <= 0.5 and a mean of 10 or more. Poisson is n = inf, p = 0."""
    return _count_by_rejection(u, n, p, mean) if 10.0 <= mean < math.inf else math.nan


def gamma(u: float, shape: float) -> float:
    """A Gamma(shape, 1) variate. Shape 0 gives 0."""
    if not 0.0 <= shape < math.inf:
        return math.nan
    if shape > 1.0:
        return _gamma_by_rejection(u, shape)
    if shape == 1.0:
        return -math.log1p(-u)
    # Gamma(a) = Gamma(a + 1) U^(1/a), and the hashed stream is unrelated to the size of u.
    return _gamma_by_rejection(u, shape + 1.0) * math.exp(math.log(u) / abs(shape))


def log_gamma(u: float, shape: float) -> float:
    """The log of `gamma(u, shape)`, which stays finite where that underflows."""
    if not 0.0 <= shape < math.inf:
        return math.nan
    if shape > 1.0:
        return math.log(_gamma_by_rejection(u, shape))
    if shape == 1.0:
        return math.log(-math.log1p(-u))
    return math.log(_gamma_by_rejection(u, shape + 1.0)) + math.log(u) / abs(shape)


def student(u: float, degrees: float) -> float:
    """A Student t variate, by Bailey's (1994) polar form."""
    if not degrees > 0.0:
        return math.nan
    stream, radius = _next_uniform(_open_stream(u))
    square = degrees * math.expm1(-2.0 * math.log(radius) / degrees)
    return math.sqrt(square) * math.cos(math.pi * _next_uniform(stream)[1])


@helper
def _count_by_rejection(u: float, n: float, p: float, mean: float) -> float:
    """Hörmann's (1993) transformed rejection with a squeeze, BTRS."""
    sd = math.sqrt(mean * (1.0 - p))
    width = 1.15 + 2.53 * sd
    tails = -0.0873 + 0.0248 * width + 0.01 * p
    # Proposals are distances from the mode, as a sum with a mean of 1e15 would be rounded.
    mode = np.floor(mean + p)
    centre = (mean - mode) + 0.5
    stream = _open_stream(u)
    while True:
        stream, position = _next_uniform(stream)
        stream, height = _next_uniform(stream)
        position -= 0.5
        margin = 0.5 - abs(position)
        stretch = tails / margin
        distance = np.floor((2.0 * stretch + width) * position + centre)
        count = mode + distance
        if margin >= 0.07 and height * width <= 0.92 * width - 4.2:
            return count
        if 0.0 <= count <= n:
            hat = (2.83 + 5.1 / width) * sd / (stretch / margin + width)
            if height * hat <= _mass_over_mode(distance, mode, n, p, mean):
                return count


@inlined
def _mass_over_mode(distance: float, mode: float, n: float, p: float, mean: float) -> float:
    """P(mode + distance) / P(mode)."""
    if abs(distance) <= 32.0 and mode < 1e9:  # Few factors, whose products cannot overflow.
        k = mode + min(distance, 0.0)
        above = below = 1.0
        for _ in range(int(abs(distance))):
            above *= mean - k * p
            k += 1.0
            below *= k * (1.0 - p)
        return above / below if distance > 0.0 else below / above
    slope = math.log((mean - (mode - 1.0) * p) / ((mode + 1.0) * (1.0 - p)))
    log_ratio = distance * slope - _log_gamma_bend(mode + 1.0, distance)
    if n < math.inf:
        log_ratio -= _log_gamma_bend(n - mode + 1.0, -distance)
    return math.exp(log_ratio)


@inlined
def _log_gamma_bend(x: float, step: float) -> float:
    """lgamma(x + step) - lgamma(x) - step log(x), by Stirling's series with its large terms cancelled."""
    moved = x + step
    return (moved - 0.5) * math.log1p(step / x) - step + (_stirling_tail(moved) - _stirling_tail(x))


@inlined
def _stirling_tail(x: float) -> float:
    inverse = 1.0 / x
    square = inverse * inverse
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260)))


@helper
def _gamma_by_rejection(u: float, shape: float) -> float:
    """Marsaglia and Tsang's (2000) cube of a normal variate, for shape >= 1."""
    centre = shape - 1 / 3
    spread = 1.0 / (3.0 * math.sqrt(centre))
    stream = _open_stream(u)
    while True:
        stream, normal = _next_normal(stream)
        shift = spread * normal
        if shift <= -1.0:
            continue
        stream, height = _next_uniform(stream)
        square = normal * normal
        # Written in the shift, not the cube, which at large shapes is 1 to within rounding.
        if height < 1.0 - 0.0331 * square * square or math.log(height) < 0.5 * square + centre * (
            3.0 * math.log1p(shift) - shift * (3.0 + shift * (3.0 + shift))
        ):
            return centre * (1.0 + shift) ** 3


@inlined
def _next_normal(stream: np.uint64) -> tuple[np.uint64, float]:
    """Leva's (1992) ratio of uniforms, in which two ellipses settle all but 1% of points."""
    while True:
        stream, run = _next_uniform(stream)
        stream, rise = _next_uniform(stream)
        rise = 1.7156 * (rise - 0.5)
        x, y = run - 0.449871, abs(rise) + 0.386595
        ellipse = x * x + y * (0.196 * y - 0.25472 * x)
        if ellipse < 0.27597 or (ellipse <= 0.27846 and rise * rise <= -4.0 * run * run * math.log(run)):
            return stream, rise / run


@inlined
def _open_stream(u: float) -> np.uint64:
    return _scramble(np.float64(u).view(np.uint64))


@inlined
def _next_uniform(stream: np.uint64) -> tuple[np.uint64, float]:
    stream += _STREAM_STEP
    return stream, (float(np.int64(_scramble(stream) >> np.uint64(12))) + 0.5) * 2.0**-52


@inlined
def _scramble(bits: np.uint64) -> np.uint64:
    """The SplitMix64 hash."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))

"""Exact variates, one at a time, each a function of one uniform `u` in (0, 1).

Counts are quantiles. The others are drawn by rejection, on a private stream of uniforms that is keyed by the
bits of `u`. Invalid parameters give NaN. The public functions are plain Python, to be compiled with `native`.
"""

import math

import numpy as np

from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.simd.maths import STREAM_STEP

type Ratio = tuple[float, float, float, float, float, float]
"""P(k + 1) / P(k) = (a - b k) (c - d k) / ((k + 1) (e + f k))."""

_STREAM_STEP = np.uint64(STREAM_STEP)
_REACH = 10.0  # So many sds and so many counts from its mean, a count has no mass left in double precision.


def count_quantile(u: float, n: float, p: float, mean: float) -> float:
    """A Binomial(n, p) count. Poisson is n = inf, p = 0."""
    if not 0.0 <= mean < math.inf:
        return math.nan
    return _quantile(u, mean, mean * (1.0 - p), 0.0, n, (mean, p, 1.0, 0.0, 1.0 - p, 0.0))


def hypergeometric(u: float, good: float, bad: float, n: float) -> float:
    """How many good items are among n that are taken without replacement."""
    size = good + bad
    if not (good >= 0.0 and bad >= 0.0 and 0.0 <= n <= size < math.inf):
        return math.nan
    low, high = max(0.0, n - bad), min(n, good)
    if low == high:
        return low
    mean = n * good / size
    variance = mean * bad / size * (size - n) / (size - 1.0)
    return _quantile(u, mean, variance, low, high, (good, 1.0, n, 1.0, bad - n + 1.0, 1.0))


def von_mises(u: float, concentration: float) -> float:
    """An angle about zero, by Best and Fisher's (1979) wrapped Cauchy envelope, 1 / (r - cos(angle)).

    It is written in the tangent of half the angle, where nothing cancels at any concentration.
    """
    if not 0.0 <= concentration < math.inf:
        return 0.0 if concentration > 0.0 else math.nan
    least = 0.5 + 0.25 / (math.hypot(concentration, 0.5) + concentration)  # concentration (r - 1)
    scale, stream = math.sqrt(least / (least + 2.0 * concentration)), _open_stream(u)
    while True:
        stream, position = _next_uniform(stream)
        stream, height = _next_uniform(stream)
        tangent = scale * math.tan(math.pi * (position - 0.5))
        depth = least + 2.0 * concentration * tangent * tangent / (1.0 + tangent * tangent)
        if height <= depth * math.exp(1.0 - depth):
            return 2.0 * math.atan(tangent)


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
def _quantile(u: float, mean: float, variance: float, low: float, high: float, ratio: Ratio) -> float:
    """Of a count from `low` to `high`, by adding up its masses twice: for their total, and then to `u`."""
    reach = _REACH * (math.sqrt(variance) + 1.0)
    first, last = max(low, np.floor(mean - reach)), min(high, np.ceil(mean + reach))
    return _add_masses(first, last, u * _add_masses(first, last, math.inf, ratio)[1], ratio)[0]


@inlined
def _add_masses(k: float, last: float, target: float, ratio: Ratio) -> tuple[float, float]:
    """The count at which their sum reaches `target`, and that sum, in units of the first mass."""
    a, b, c, d, e, f = ratio
    mass = total = 1.0
    while total < target and k < last:
        mass *= (a - b * k) * (c - d * k) / ((k + 1.0) * (e + f * k))
        total += mass
        k += 1.0
    return k, total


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

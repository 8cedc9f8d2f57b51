"""Resampling: choose N ancestors so that particle i has N w_i / sum(w) offspring on average.

That mean is all that an unbiased likelihood needs. Ancestors come out in increasing order, always in
range, and never with zero weight, however the sum of the weights was rounded.
"""

from typing import Any

from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.particles.job import Scheme
from pmc_smc.machine.particles.noise import fill_exponential, fill_uniform, to_unit
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import blockwise, offset
from pmc_smc.symbolic.expr import Expr, at_most, where


@inlined
def _last_alive(weights: Any, n: int) -> int:
    last = n - 1
    while last > 0 and weights[last] == 0:
        last -= 1
    return last


@inlined
def _by_counting(ancestors: Any, weights: Any, n: int, total: float, shifts: Any, stratified: bool) -> None:
    """One point in each of n strata. Each particle marks its first offspring; a running maximum fills in."""
    for j in range(n):
        ancestors[j] = 0
    scale, cumulative, shift = n / total, 0.0, shifts[0]
    for i in range(_last_alive(weights, n)):
        cumulative += weights[i]
        position = cumulative * scale
        if stratified:
            shift = shifts[min(int(position), n - 1)]
        ancestors[min(int(position + shift), n)] = i + 1
    parent = 0
    for j in range(n):
        parent = max(parent, ancestors[j])
        ancestors[j] = parent


@helper
def _multinomial(
    ancestors: Any, count: int, weights: Any, n: int, total: float, scratch: Any, key: int
) -> None:
    """Sorted uniforms, as normalised sums of exponentials, merged with the cumulative weights."""
    fill_exponential(scratch, count + 1, key)
    for j in range(count):
        scratch[j + 1] += scratch[j]
    scale, last = total / scratch[count], _last_alive(weights, n)
    parent, cumulative = 0, weights[0]
    for j in range(count):
        while parent < last and cumulative <= scratch[j] * scale:
            parent += 1
            cumulative += weights[parent]
        ancestors[j] = parent


@helper
def _residual(ancestors: Any, weights: Any, n: int, total: float, scratch: Any, key: int) -> None:
    """The whole part of each expected count for certain, and the rest by multinomial draws."""
    remainders, drawn = offset(scratch, n + 2 * WIDTH), n
    for i in range(n):
        expected = weights[i] * (n / total)
        remainders[i] = expected - int(expected)
        drawn -= int(expected)
    _multinomial(offset(ancestors, n - drawn), drawn, remainders, n, float(drawn), scratch, key)
    filled, pending = 0, n - drawn
    for i in range(n):
        copies = int(weights[i] * (n / total))
        while pending < n and ancestors[pending] == i:
            copies += 1
            pending += 1
        for _ in range(copies):
            ancestors[filled] = i
            filled += 1


@helper
def resample(ancestors: Any, weights: Any, n: int, total: float, scheme: int, scratch: Any, key: int) -> None:
    """`ancestors` needs n + 1 slots, and `scratch` 2 n + 2 WIDTH."""
    if scheme == Scheme.SYSTEMATIC:
        scratch[0] = to_unit(key)
        _by_counting(ancestors, weights, n, total, scratch, False)
    elif scheme == Scheme.STRATIFIED:
        fill_uniform(scratch, n, key)
        _by_counting(ancestors, weights, n, total, scratch, True)
    elif scheme == Scheme.MULTINOMIAL:
        _multinomial(ancestors, n, weights, n, total, scratch, key)
    else:
        _residual(ancestors, weights, n, total, scratch, key)


@blockwise
def _add_weighted(so_far: Expr, weight: Expr, x: Expr) -> tuple[Expr]:
    return (so_far + where(weight > 0, weight * x, 0),)


@blockwise
def _add_deviation(so_far: Expr, weight: Expr, x: Expr, mean: Expr) -> tuple[Expr]:
    return (so_far + where(weight > 0, weight * abs(x - mean), 0),)


@blockwise
def _bucket(x: Expr, mean: Expr, scale: Expr, middle: Expr) -> tuple[Expr]:
    """A sigmoid of the standardised value, which fills buckets about evenly whatever the tails."""
    z = (x - mean) * scale
    position = middle + middle * z / (1 + abs(z))
    return (where(position > 0, at_most(position, 2 * middle - 1), 0),)


@inlined
def lane_sum(lanes: Any) -> float:
    return ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]))


@helper
def sort_roughly(order: Any, x: Any, weights: Any, n: int, total: float, counts: Any, scratch: Any) -> None:
    """A counting sort on n buckets. Any order is valid; a near-sorted one lowers the variance."""
    for lane in range(2 * WIDTH):
        scratch[lane] = 0.0
    sums, deviations = scratch, offset(scratch, WIDTH)
    for i in range(0, n, WIDTH):
        _add_weighted(sums, sums, offset(weights, i), offset(x, i))
    mean = lane_sum(sums) / total
    for i in range(0, n, WIDTH):
        _add_deviation(deviations, deviations, offset(weights, i), offset(x, i), mean)
    scale = 0.8 * total / (lane_sum(deviations) + 1e-300)
    for i in range(0, n, WIDTH):
        _bucket(offset(scratch, i), offset(x, i), mean, scale, 0.5 * n)
    for bucket in range(n):
        counts[bucket] = 0
    for i in range(n):
        counts[int(scratch[i])] += 1
    start = 0
    for bucket in range(n):
        start, counts[bucket] = start + counts[bucket], start
    for i in range(n):
        bucket = int(scratch[i])
        order[counts[bucket]] = i
        counts[bucket] += 1

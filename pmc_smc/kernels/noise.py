"""Random numbers for a step of a filter, as a pure function of a seed and the step's number.

Each particle's noise is marginally exact and independent of the past under all three kinds, which
is all that unbiasedness needs. Lattice and antithetic noise are negatively correlated across particles.
"""

import functools
import math
from typing import Any

import numpy as np

from pmc_smc.kernels.jit import helper, inlined
from pmc_smc.kernels.job import Noise
from pmc_smc.kernels.simd.emit import WIDTH
from pmc_smc.kernels.simd.expr import Expr, log
from pmc_smc.kernels.simd.intrinsics import blockwise, offset, on_words
from pmc_smc.kernels.simd.maths import normal_quantile, progression, scramble, unit_interval, word

GOLDEN = 0x9E3779B97F4A7C15 - 2**64
# Further lattice directions: the fractional parts of sqrt(2), sqrt(3) and sqrt(7).
_IRRATIONALS = tuple(int((math.sqrt(prime) - round(math.sqrt(prime))) * 2**64) for prime in (2, 3, 7))

hashed = on_words(scramble)
to_unit = on_words(unit_interval, float)


def _independent(counter: Expr) -> Expr:
    return unit_interval(scramble(progression(counter, word(GOLDEN))))


_uniform_block = blockwise(lambda counter: (_independent(counter),))
_exponential_block = blockwise(lambda counter: (-log(_independent(counter)),))
_lattice_block = blockwise(lambda start, step: (unit_interval(progression(start, step)),))
_normal_block = blockwise(lambda u: (normal_quantile(u),))


@inlined
def derive(key: int, label: int) -> int:
    """The key of an independent stream."""
    return hashed(key + label * GOLDEN)


@inlined
def fill_uniform(out: Any, count: int, key: int) -> None:
    for i in range(0, count, WIDTH):
        _uniform_block(offset(out, i), key + i * GOLDEN)


@inlined
def fill_exponential(out: Any, count: int, key: int) -> None:
    for i in range(0, count, WIDTH):
        _exponential_block(offset(out, i), key + i * GOLDEN)


@helper
def to_normal(values: Any, count: int) -> None:
    for i in range(0, count, WIDTH):
        _normal_block(offset(values, i), offset(values, i))


@helper
def fill_noise(job: Any, out: Any, scratch: Any, normals: int, uniforms: int, key: int) -> None:
    """Fill `normals` rows of standard normals, then `uniforms` rows of uniforms, one column a particle."""
    width = job.width
    if job.noise == Noise.ANTITHETIC:
        pairs = normals * width // 2
        fill_uniform(scratch, pairs, key)
        to_normal(scratch, pairs)
        for i in range(pairs):
            out[2 * i], out[2 * i + 1] = scratch[i], -scratch[i]
        fill_uniform(offset(out, normals * width), uniforms * width, key + pairs * GOLDEN)
        return
    on_lattice = min(normals + uniforms, 1 + len(_IRRATIONALS)) if job.noise == Noise.LATTICE else 0
    for row in range(on_lattice):
        step = _IRRATIONALS[row - 1] if row else job.lattice_step
        shift = derive(key, -1 - row)
        for i in range(0, width, WIDTH):
            _lattice_block(offset(out, row * width + i), shift + i * step, step)
    fill_uniform(offset(out, on_lattice * width), (normals + uniforms - on_lattice) * width, key)
    to_normal(out, normals * width)


@functools.cache
def lattice_step(n_points: int) -> int:
    """g / N in 64-bit fixed point, for the generator g of a well-spread rank-1 lattice.

    The points (i / N, i g / N mod 1) are even when the continued fraction of g / N has small terms.
    """

    def unevenness(generator: int) -> tuple[int, int]:
        terms, a, b = [], n_points, generator
        while b:
            terms.append(a // b)
            a, b = b, a % b
        return (max(terms), sum(terms)) if a == 1 else (n_points + 1, 0)

    golden = round(0.382 * n_points)
    generator = min(range(max(1, golden - 20), min(n_points, golden + 20) + 1), key=unevenness)
    return int(np.uint64((generator << 64) // n_points % 2**64).view(np.int64))

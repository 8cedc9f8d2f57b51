"""Random numbers for a step of a filter, as a pure function of a seed and the step's number.

Each particle's noise is marginally exact and independent of the past under all three kinds, which
is all that unbiasedness needs. Lattice and antithetic noise are negatively correlated across particles.
"""

from typing import Any

from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.particles.job import LATTICE_ROWS, Noise
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import blockwise, floats, offset, on_words
from pmc_smc.machine.simd.maths import normal_at_depth, progression, scramble, tail_depth, unit_interval, word
from pmc_smc.symbolic.expr import Expr, log

NOISE_BATCH = 512  # Values made at once: one step of a few particles is too little to fill the pipeline.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64

hashed = on_words(scramble)
to_unit = on_words(unit_interval, float)


def _independent(counter: Expr) -> Expr:
    return unit_interval(scramble(progression(counter, word(GOLDEN))))


_uniform_block = blockwise(lambda counter: (_independent(counter),))
_exponential_block = blockwise(lambda counter: (-log(_independent(counter)),))
_lattice_block = blockwise(lambda start, step: (unit_interval(progression(start, step)),))
_depth_block = blockwise(lambda u: (tail_depth(u),))
_normal_block = blockwise(lambda depth: (normal_at_depth(depth),))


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
    # In two passes, each short enough for the processor to overlap several blocks of it.
    for i in range(0, count, WIDTH):
        _depth_block(offset(values, i), offset(values, i))
    for i in range(0, count, WIDTH):
        _normal_block(offset(values, i), offset(values, i))


@helper
def _fill_rows(job: Any, out: Any, rows: int, first_row: int, first: int, steps: int, key: int) -> None:
    """Uniforms as (step, row, particle). Rows count from `first_row` towards the lattice's dimensions."""
    width = job.width
    on_lattice = min(rows, LATTICE_ROWS - first_row) if job.noise == Noise.LATTICE else 0
    if on_lattice < rows:
        fill_uniform(out, steps * rows * width, key + first * rows * width * GOLDEN)
    for row in range(on_lattice):
        spacing = job.lattice_steps[first_row + row]
        for step in range(steps):
            shift = hashed(key + ((first + step) * rows + row) * width * GOLDEN)
            for i in range(0, width, WIDTH):
                _lattice_block(offset(out, (step * rows + row) * width + i), shift + i * spacing, spacing)


@helper
def fill_noise(job: Any, normals: int, uniforms: int, first: int, steps: int, key: int) -> None:
    """Fill the job's buffers for `steps` steps from `first`. How steps are grouped changes nothing."""
    out, count = floats(job.normal_buffer), steps * normals * job.width
    if job.noise == Noise.ANTITHETIC:
        halves = floats(job.scratch)
        fill_uniform(halves, count // 2, key + first * normals * (job.width // 2) * GOLDEN)
        to_normal(halves, count // 2)
        for i in range(count // 2):
            out[2 * i], out[2 * i + 1] = halves[i], -halves[i]
    else:
        _fill_rows(job, out, normals, 0, first, steps, key)
        to_normal(out, count)
    if uniforms:
        _fill_rows(job, floats(job.uniform_buffer), uniforms, normals, first, steps, hashed(key))


@helper
def _fill_slice_of_row(job: Any, out: Any, row: int, start: int, first: int, count: int, key: int) -> None:
    """`start` is the place of the row's first value in the stream, and `row` counts as in `_fill_rows`."""
    if job.noise == Noise.LATTICE and row < LATTICE_ROWS:
        shift, spacing = hashed(key + start * GOLDEN), job.lattice_steps[row]
        for i in range(0, count, WIDTH):
            _lattice_block(offset(out, i), shift + (first + i) * spacing, spacing)
    else:
        fill_uniform(out, count, key + (start + first) * GOLDEN)


@helper
def fill_slice(job: Any, step: int, first: int, count: int, key: int) -> None:
    """What `fill_noise` gives `count` particles from `first` for one move. It touches no other's noise."""
    for row in range(job.normals):
        out = offset(floats(job.normal_buffer), row * job.width + first)
        start = (step * job.normals + row) * job.width
        if job.noise == Noise.ANTITHETIC:
            fill_uniform(out, count // 2, key + (start + first) // 2 * GOLDEN)
            to_normal(out, count // 2)
            for i in range(count // 2 - 1, -1, -1):
                out[2 * i], out[2 * i + 1] = out[i], -out[i]
        else:
            _fill_slice_of_row(job, out, row, start, first, count, key)
            to_normal(out, count)
    for row in range(job.uniforms):
        out = offset(floats(job.uniform_buffer), row * job.width + first)
        start = (step * job.uniforms + row) * job.width
        _fill_slice_of_row(job, out, job.normals + row, start, first, count, hashed(key))

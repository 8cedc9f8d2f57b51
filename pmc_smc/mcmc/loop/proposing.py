"""Proposals for one block: a random walk, a draw from a mixture of Student t's, or a climb along axes.

In a panel the blocks work on sheared coordinates, theta minus its regression on the shared parameters.
A shear has unit Jacobian, so nothing changes in the acceptance ratio, but a move of a shared parameter
carries every series' own parameters with it.
"""

import math
from typing import Any

from pmc_smc.exact.arrays.short_rows import dot
from pmc_smc.machine.jit import helper
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import floats, integers, offset
from pmc_smc.mcmc.loop.chain_records import MOST_DEGREES, Move, Task
from pmc_smc.mcmc.loop.mixture import (
    OUT_OF_RANGE,
    draw_independent,
    draw_opposite,
    draw_origin,
    fill_normal,
    log_mixture,
    squared_jump,
    uniform,
)

_SHORT_WALK_SHARE, _SHORT_WALK = 0.15, 0.3  # For the neck of a funnel.


@helper
def _draw_step(chain: Any, block: Any, step: Any, z: Any) -> None:
    size, root = block.size, floats(block.root)
    fill_normal(chain, z, size)
    if chain.move == Move.WALK:
        scale = block.walk_scale
        if block.n_components and uniform(chain) < _SHORT_WALK_SHARE:
            scale *= _SHORT_WALK
        for i in range(size):
            step[i] = scale * dot(offset(root, i * size), z, size)
    else:
        axis = block.next_axis
        length = floats(block.axis_scales)[axis] * z[0] if chain.move == Move.AXIS else 0.0
        for i in range(size):
            step[i] = length * root[i * size + axis] if length else 0.0


@helper
def choose_move(chain: Any, block: Any) -> None:
    if chain.task == Task.SAMPLE:
        chain.move = Move.INDEPENDENT if uniform(chain) < block.independent_share else Move.WALK
    elif chain.task == Task.CLIMB:
        chain.move = Move.AXIS if block.next_axis < block.size else Move.REESTIMATE
    else:
        chain.move = Move.GIVEN


@helper
def propose_given(chain: Any, block: Any) -> None:
    """Fill `chain.proposal` with the position, but for the block's coordinates, which `chain.given` holds."""
    proposal, row = floats(chain.proposal), offset(floats(chain.given), chain.n_trials * block.size)
    chain.log_proposal_ratio = 0.0
    for i in range(chain.size):
        proposal[i] = floats(chain.position)[i]
    for i in range(block.size):
        proposal[integers(block.coordinates)[i]] = row[i]


@helper
def propose(chain: Any, block: Any) -> None:
    """Fill `chain.proposal` for `chain.move`, and set its log proposal ratio and its squared length."""
    size, coordinates = block.size, integers(block.coordinates)
    position, proposal = floats(chain.position), floats(chain.proposal)
    shear, sheared_by, n_shared = floats(chain.shear), integers(chain.sheared_by), chain.n_sheared_by
    old = floats(chain.scratch)
    new, step, z = offset(old, size), offset(old, 2 * size), offset(old, 3 * size)
    for i in range(size):
        old[i] = position[coordinates[i]]
        for j in range(n_shared):
            old[i] -= shear[coordinates[i] * n_shared + j] * position[sheared_by[j]]

    chain.log_proposal_ratio = 0.0
    if chain.move == Move.INDEPENDENT:
        if block.partners:
            component = draw_origin(chain, block, old, step, z)
            if draw_opposite(chain, block, component, step, new, z) == OUT_OF_RANGE:
                chain.log_proposal_ratio = -math.inf
                return
        else:
            draw_independent(chain, block, new, z)
        chain.log_proposal_ratio = log_mixture(block, old, z) - log_mixture(block, new, z)
        for i in range(size):
            step[i] = new[i] - old[i]
    else:
        _draw_step(chain, block, step, z)
        for i in range(size):
            new[i] = old[i] + step[i]
    chain.jump = squared_jump(block, new, old)

    for i in range(chain.size):
        proposal[i] = position[i]
    for i in range(size):
        proposal[coordinates[i]] += step[i]
    if block.shears:
        for i in range(chain.size):
            proposal[i] += dot(offset(shear, i * n_shared), step, size)


def scratch_size(n_coordinates: int) -> int:
    return 5 * n_coordinates + MOST_DEGREES + WIDTH

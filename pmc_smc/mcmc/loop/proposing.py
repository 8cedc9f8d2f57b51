"""Proposals for one block: a random walk, an independent mixture of Student t's, or a climb along axes.

In a panel the blocks work on sheared coordinates, theta minus its regression on the shared parameters.
A shear has unit Jacobian, so nothing changes in the acceptance ratio, but a move of a shared parameter
carries every series' own parameters with it.
"""

import math
from typing import Any

from pmc_smc.exact.arrays.short_rows import dot
from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.particles.noise import GOLDEN, fill_uniform, hashed, to_normal, to_unit
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import floats, integers, offset
from pmc_smc.mcmc.loop.chain_records import COMPONENT_HEAD, MOST_DEGREES, Move, Task
from pmc_smc.mcmc.loop.reparameterisation import reparameterise, undo_reparameterisation

_SHORT_WALK_SHARE, _SHORT_WALK = 0.15, 0.3  # For the neck of a funnel.


@inlined
def next_word(chain: Any) -> int:
    chain.key += GOLDEN
    return hashed(chain.key)


@inlined
def uniform(chain: Any) -> float:
    return to_unit(next_word(chain))


@helper
def _normals(chain: Any, out: Any, count: int) -> None:
    fill_uniform(out, count, next_word(chain))
    to_normal(out, count)


@inlined
def _component(block: Any, k: int) -> Any:
    return offset(floats(block.components), k * (COMPONENT_HEAD + block.size * (1 + 2 * block.size)))


@helper
def _distance(block: Any, k: int, point: Any, origin: Any) -> float:
    """The squared distance between two points, in the metric of component k."""
    size = block.size
    inverse, result = offset(_component(block, k), COMPONENT_HEAD + size * (1 + size)), 0.0
    for i in range(size):
        white = 0.0
        for j in range(size):
            white += inverse[i * size + j] * (point[j] - origin[j])
        result += white * white
    return result


@helper
def log_mixture(block: Any, point: Any, transformed: Any) -> float:
    """The first `n_reparameterised` components live on another scale. `transformed` gets the point there."""
    top, scaled, log_slope = -math.inf, 0.0, 0.0
    for i in range(block.size):
        transformed[i], slope = reparameterise(point[i], floats(block.rates)[i])
        log_slope += slope
    for k in range(block.n_components):
        component, is_reparameterised = _component(block, k), k < block.n_reparameterised
        distance = _distance(
            block, k, transformed if is_reparameterised else point, offset(component, COMPONENT_HEAD)
        )
        term = component[1] - 0.5 * (component[2] + block.size) * math.log1p(distance / component[2])
        term += log_slope if is_reparameterised else 0.0
        if term > top:
            top, scaled = term, scaled * math.exp(top - term) + 1
        elif term > -math.inf:
            scaled += math.exp(term - top)
    return top + math.log(scaled)


@helper
def draw_independent(chain: Any, block: Any, new: Any, z: Any) -> None:
    """Draws that fall out of range are made again, which scales the density by a constant that cancels."""
    size, found = block.size, False
    while not found:
        pick, k, found = uniform(chain), 0, True
        while k < block.n_components - 1 and _component(block, k)[0] < pick:
            k += 1
        mean, degrees = offset(_component(block, k), COMPONENT_HEAD), int(_component(block, k)[2])
        _normals(chain, z, size + degrees)
        stretch = math.sqrt(degrees / dot(offset(z, size), offset(z, size), degrees))
        for i in range(size):
            new[i] = mean[i] + stretch * dot(offset(mean, size * (1 + i)), z, size)
            if k < block.n_reparameterised:
                new[i] = undo_reparameterisation(new[i], floats(block.rates)[i])
                found &= abs(new[i]) < math.inf


@helper
def _draw_step(chain: Any, block: Any, step: Any, z: Any) -> None:
    size, root = block.size, floats(block.root)
    _normals(chain, z, size)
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


@inlined
def squared_jump(block: Any, new: Any, old: Any) -> float:
    return _distance(block, block.n_components - 1, new, old) if block.n_components else 0.0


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
    return 4 * n_coordinates + MOST_DEGREES + WIDTH

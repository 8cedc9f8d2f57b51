"""The compiled part of a `Surface`: from points to positions and back, and the density's chain rule.

A state is a row of numbers: its point, its gradient and its position, and then three scalars.
"""

import math
from typing import Any

import numpy as np

from pmc_smc.exact.arrays.short_rows import copy
from pmc_smc.machine.callbacks import is_interrupted, make_call
from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.memory import fields
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset, record_at
from pmc_smc.mcmc.leapfrog.skew import bend, curl, straighten, uncurl
from pmc_smc.mcmc.loop.approximating import EVALUATION, Depth, evaluation_at

POINT, GRADIENT, POSITION, SCALARS = range(4)  # Where they start in a state, over the number of coordinates.
LOG_DENSITY, LOGLIK, LOG_JACOBIAN, N_SCALARS = range(4)
PRIORS, PRIORS_PULLBACK = range(2)  # The surface's `calls`.
FROM_POSITION = len(Depth)  # Added to one, it says that a state's position is given and not its point.

# `position` is the approximate target's argument, of length `whole` with the variables that are held.
# `priors` has the children's locations and then their scales. Their pullback reads `weighted`, which is a
# position and a weight for each of those, and writes `pulled`. `shapes` are a `Skew`'s.
SURFACE = np.dtype(
    fields("size whole n_children n_skewed evaluate states")
    + fields("children skewed calls", points_to="i8")
    + fields("position precisions priors weighted pulled shapes", points_to=float)
    + fields("evaluation", points_to=EVALUATION)
)
surface_at = record_at(SURFACE)
_bend, _straighten, _curl, _uncurl = inlined(bend), inlined(straighten), inlined(curl), inlined(uncurl)


@inlined
def _child(surface: Any, index: int) -> tuple[int, float, float, float]:
    """Its coordinate, and m, s and r."""
    location, scale = floats(surface.priors)[index], floats(surface.priors)[surface.n_children + index]
    width = scale / math.sqrt(1 + floats(surface.precisions)[index] * scale * scale)
    return integers(surface.children)[index], location, scale, width


@helper
def _skewed(surface: Any, index: int, point: Any) -> tuple[int, float, float, float]:
    """Its coordinate, and there w, its slope, and the slope of that one's log."""
    i, shape = integers(surface.skewed)[index], offset(floats(surface.shapes), 4 * index)
    v, slope, turn = _bend(point[i], shape[0], shape[1], shape[2])
    w, outer_slope, outer_turn = _curl(v, shape[0], shape[3]) if shape[3] else (v, 1.0, 0.0)
    return i, w, slope * outer_slope, turn + slope * outer_turn


@helper
def _enter(surface: Any, state: Any) -> None:
    """Give a state the point of its position."""
    copy(offset(state, POSITION * surface.size), floats(surface.position), surface.size)
    copy(floats(surface.position), state, surface.size)
    make_call(surface.calls, PRIORS)
    for index in range(surface.n_children):
        i, location, _, width = _child(surface, index)
        state[i] = (state[i] - location) / width
    for index in range(surface.n_skewed):
        i, shape = integers(surface.skewed)[index], offset(floats(surface.shapes), 4 * index)
        v = _uncurl(state[i], shape[0], shape[3]) if shape[3] else state[i]
        state[i] = _straighten(v, shape[0], shape[1], shape[2])


@helper
def _leave(surface: Any, point: Any) -> float:
    """Put the point's position in `surface.position`. Gives the log Jacobian."""
    position, log_jacobian = floats(surface.position), 0.0
    copy(point, position, surface.size)
    for index in range(surface.n_skewed):
        i, position[i], slope, _ = _skewed(surface, index, point)
        log_jacobian += math.log(slope)
    make_call(surface.calls, PRIORS)  # They depend on no child.
    for index in range(surface.n_children):
        i, location, _, width = _child(surface, index)
        floats(surface.weighted)[i] = position[i]
        position[i] = location + width * position[i]
        log_jacobian += math.log(width)
    return log_jacobian


@helper
def _pull_back(surface: Any, point: Any, gradient: Any) -> None:
    """Turn the gradient by the position that `_leave` gave into that by the point."""
    weighted, count = floats(surface.weighted), surface.n_children
    for index in range(count):
        i, _, scale, width = _child(surface, index)
        weighted[surface.whole + index] = gradient[i]
        weighted[surface.whole + count + index] = (gradient[i] * weighted[i] + 1 / width) * (
            width / scale
        ) ** 3
        gradient[i] *= width
    if count:
        copy(floats(surface.position), weighted, surface.whole)
        make_call(surface.calls, PRIORS_PULLBACK)
        for i in range(surface.size):
            gradient[i] += floats(surface.pulled)[i]
    for index in range(surface.n_skewed):
        i, _, slope, turn = _skewed(surface, index, point)
        gradient[i] = gradient[i] * slope + turn


@helper
def _complete(surface: Any, state: Any, depth: int, from_position: bool) -> None:
    size, evaluation = surface.size, evaluation_at(surface.evaluation)
    scalars = offset(state, SCALARS * size)
    if from_position:
        _enter(surface, state)
    scalars[LOG_JACOBIAN] = _leave(surface, state)
    if not from_position:
        copy(floats(surface.position), offset(state, POSITION * size), size)
    if depth:
        call(surface.evaluate, surface.evaluation, depth, 0)
        height = evaluation.log_density + scalars[LOG_JACOBIAN]
        scalars[LOG_DENSITY], scalars[LOGLIK] = height if height < math.inf else -math.inf, evaluation.loglik
    if depth == Depth.GRADIENT.value:
        copy(floats(evaluation.gradient), offset(state, GRADIENT * size), size)
        _pull_back(surface, state, offset(state, GRADIENT * size))


def complete(address: int, task: int, count: int) -> None:
    """Fill in `count` of `surface.states` to a `Depth`, from their points or their positions."""
    surface = surface_at(address)
    for row in range(count):
        if not is_interrupted():
            state = offset(floats(surface.states), row * (SCALARS * surface.size + N_SCALARS))
            _complete(surface, state, task % FROM_POSITION, task >= FROM_POSITION)

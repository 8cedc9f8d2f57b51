"""A block's mixture q of Student t's: its density, independent draws, and overrelaxed ones.

A draw is mean_k + root_k g / sqrt(chi^2 / nu), for a component k and a standard normal g. An overrelaxed draw
(Adler 1981) starts from the k and g of the current point, drawn from their distribution given that point:

    g' = rho g + sqrt(1 - rho^2) noise,    rho < 0,

with a fresh chi^2, and with k' from a table that favours the components across the centre from k. Each part
is reversible for q, so the proposal ratio is q(old) / q(new), as for an independent draw. But successive
draws lie on opposite sides of the posterior, and their errors partly cancel in a mean or a quantile.
"""

import math
from typing import Any

from pmc_smc.exact.arrays.short_rows import add_exponential, dot
from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.particles.noise import GOLDEN, fill_uniform, hashed, to_normal, to_unit
from pmc_smc.machine.simd.intrinsics import floats, offset
from pmc_smc.mcmc.loop.chain_records import COMPONENT_HEAD
from pmc_smc.mcmc.loop.reparameterisation import reparameterise, undo_reparameterisation

# Means gain in proportion to rho, and variances lose in proportion to its square.
_RHO = -0.65
OUT_OF_RANGE = -1  # In place of a component, for a draw that the reparameterisation cannot undo.


@inlined
def next_word(chain: Any) -> int:
    chain.key += GOLDEN
    return hashed(chain.key)


@inlined
def uniform(chain: Any) -> float:
    return to_unit(next_word(chain))


@helper
def fill_normal(chain: Any, out: Any, count: int) -> None:
    fill_uniform(out, count, next_word(chain))
    to_normal(out, count)


@inlined
def _component(block: Any, k: int) -> Any:
    return offset(floats(block.components), k * (COMPONENT_HEAD + block.size * (1 + 2 * block.size)))


@inlined
def _whitened(block: Any, k: int, i: int, point: Any, origin: Any) -> float:
    """Coordinate i of the gap between two points, in the frame of component k."""
    size = block.size
    inverse, white = offset(_component(block, k), COMPONENT_HEAD + size * (1 + size + i)), 0.0
    for j in range(size):
        white += inverse[j] * (point[j] - origin[j])
    return white


@helper
def _distance(block: Any, k: int, point: Any, origin: Any) -> float:
    """Squared, in the metric of component k."""
    result = 0.0
    for i in range(block.size):
        result += _whitened(block, k, i, point, origin) ** 2
    return result


@inlined
def squared_jump(block: Any, new: Any, old: Any) -> float:
    return _distance(block, block.n_components - 1, new, old) if block.n_components else 0.0


@helper
def _transform(block: Any, point: Any, transformed: Any) -> float:
    """Put the point on the scale of the first `n_reparameterised` components. Gives the log Jacobian."""
    log_slope = 0.0
    for i in range(block.size):
        transformed[i], slope = reparameterise(point[i], floats(block.rates)[i])
        log_slope += slope
    return log_slope


@inlined
def _log_term(block: Any, k: int, point: Any, transformed: Any, log_slope: float) -> float:
    component, is_reparameterised = _component(block, k), k < block.n_reparameterised
    distance = _distance(
        block, k, transformed if is_reparameterised else point, offset(component, COMPONENT_HEAD)
    )
    term = component[1] - 0.5 * (component[2] + block.size) * math.log1p(distance / component[2])
    return term + (log_slope if is_reparameterised else 0.0)


@helper
def log_mixture(block: Any, point: Any, transformed: Any) -> float:
    """`transformed` gets the reparameterised point."""
    top, scaled, log_slope = -math.inf, 0.0, _transform(block, point, transformed)
    for k in range(block.n_components):
        top, scaled = add_exponential(top, scaled, _log_term(block, k, point, transformed, log_slope))
    return top + math.log(scaled)


@helper
def _place(block: Any, k: int, z: Any, new: Any) -> bool:
    """Make component k's point from `z`, which holds g and then chi^2's normals. False if out of range."""
    size, mean, found = block.size, offset(_component(block, k), COMPONENT_HEAD), True
    degrees = int(_component(block, k)[2])
    stretch = math.sqrt(degrees / dot(offset(z, size), offset(z, size), degrees))
    for i in range(size):
        new[i] = mean[i] + stretch * dot(offset(mean, size * (1 + i)), z, size)
        if k < block.n_reparameterised:
            new[i] = undo_reparameterisation(new[i], floats(block.rates)[i])
            found &= abs(new[i]) < math.inf
    return found


@helper
def draw_independent(chain: Any, block: Any, new: Any, z: Any) -> None:
    """Draws that fall out of range are made again, which scales the density by a constant that cancels."""
    found = False
    while not found:
        pick, k = uniform(chain), 0
        while k < block.n_components - 1 and _component(block, k)[0] < pick:
            k += 1
        fill_normal(chain, z, block.size + int(_component(block, k)[2]))
        found = _place(block, k, z, new)


@helper
def draw_origin(chain: Any, block: Any, point: Any, origin: Any, z: Any) -> int:
    """Draw the component k and the normal g that made `point`. `origin` gets g."""
    size, log_q = block.size, log_mixture(block, point, origin)
    log_slope, pick, k = _transform(block, point, origin), uniform(chain), 0
    while k < block.n_components - 1:
        pick -= math.exp(_log_term(block, k, point, origin, log_slope) - log_q)
        if pick < 0:
            break
        k += 1
    mean, degrees = offset(_component(block, k), COMPONENT_HEAD), int(_component(block, k)[2])
    fill_normal(chain, z, size + degrees)
    chi_squared = dot(z, z, size + degrees)
    for i in range(size):
        z[i] = _whitened(block, k, i, origin if k < block.n_reparameterised else point, mean)
    shrinkage = math.sqrt(chi_squared / (degrees + dot(z, z, size)))
    for i in range(size):
        origin[i] = shrinkage * z[i]
    return k


@helper
def draw_opposite(chain: Any, block: Any, k: int, origin: Any, new: Any, z: Any) -> int:
    """An overrelaxed draw from component k and the normal `origin`. Gives k', and leaves g' in `z`."""
    partners, pick, partner = offset(floats(block.partners), k * block.n_components), uniform(chain), 0
    while partner < block.n_components - 1 and partners[partner] < pick:
        partner += 1
    fill_normal(chain, z, block.size + int(_component(block, partner)[2]))
    for i in range(block.size):
        z[i] = _RHO * origin[i] + math.sqrt(1 - _RHO**2) * z[i]
    return partner if _place(block, partner, z, new) else OUT_OF_RANGE

"""The surviving filter: a bootstrap filter that keeps some particles out of absorbing states.

While an outbreak smoulders unseen, the particles in which it has died out explain the zeros best, and soon
they are all that is left. When it then takes off, every run gives the same far too low estimate.

Here each particle counts its states that noise can no longer move. Before resampling, the loop raises the
weight of each group with a lower count to a share of any group with a higher one, and takes that off their
offspring again. The total at most doubles, so this is never much noisier than the bootstrap filter.
"""

from dataclasses import replace

import numpy as np

from pmc_smc.filters.programs.plain import Unsuitable, bootstrap, looking
from pmc_smc.filters.programs.stand_ins import count_moments, rebuilt, relaxed
from pmc_smc.machine.particles.filter_loop import MOST_STRATA
from pmc_smc.machine.program import Program, Steering
from pmc_smc.model.description import Description
from pmc_smc.symbolic.calculus import COUNTS
from pmc_smc.symbolic.expr import (
    NOISE,
    Expr,
    Source,
    as_expr,
    at_most,
    equal,
    total,
    walk,
    where,
)

_FAR_NORMAL, _FAR_UNIFORM = 3.0, 1e-12


def surviving(model: Description) -> Program:
    if _has_additive_noise(model):
        raise Unsuitable("needs moves whose noise depends on the state, such as counts")
    program, stratum = bootstrap(model), at_most(_n_absorbed(model), MOST_STRATA - 1)
    return replace(program, routines={**program.routines, "look": looking(stratum)}, steering=Steering.STRATA)


def _has_additive_noise(model: Description) -> bool:
    """Whether each move is a function of the state plus noise that is free of it, so that nothing absorbs."""

    def is_additive(node: Expr) -> bool:
        if Source.STATE not in node.sources or node.sources.isdisjoint(NOISE):
            return True
        is_fixed = [arg.sources.isdisjoint({Source.STATE, *NOISE}) for arg in node.args]
        is_scaled = (node.op == "multiply" and any(is_fixed)) or (
            node.op == "where" and Source.STATE not in node.args[0].sources
        )
        return is_scaled or node.op in ("add", "subtract", "negative")

    return all(map(is_additive, walk(model.transition.values)))


def _n_absorbed(model: Description) -> Expr:
    """How many states the next move takes to the same place whether its noise is very low or very high."""
    low, high = (far_move(model.transition.values, side) for side in (-1, 1))
    return total(where(equal(*pair), 1, 0) for pair in zip(low, high, strict=True))


def far_move(values: np.ndarray, side: int) -> np.ndarray:
    """The move with each draw far out to one `side`, by its own amount so that two do not cancel."""
    amounts = (side / (1 + 0.1 * np.sqrt(number)) for number in range(2**31))

    def change(node: Expr, *args: Expr) -> Expr | None:
        if node.op in COUNTS:
            mean, dispersion = count_moments(node, *args)
            variance = mean * dispersion
            return mean + next(amounts) * (0.5 * variance + (side > 0) * where(variance > 0, 1, 0))
        if node.op == "leaf" and node.value[0] is Source.NORMAL:
            return as_expr(_FAR_NORMAL * next(amounts))
        if node.op == "leaf" and node.value[0] is Source.UNIFORM:
            return as_expr(0.5 + side * (0.5 - _FAR_UNIFORM))
        return relaxed(node, *args)

    return rebuilt(values, change)

"""The log density of a transition or a proposal, where it has one."""

import math
import warnings

from pymc.logprob import conditional_logp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.type import TensorType

from pmc_smc.model.binding import NO_DENSITY, Binding
from pmc_smc.model.description import (
    StateLayout,
    leaves,
)
from pmc_smc.model.graphs import shape_of
from pmc_smc.model.lowering.degenerate import with_limits
from pmc_smc.model.lowering.scalar_ops import Unsupported
from pmc_smc.symbolic.expr import Expr, Source, total
from pmc_smc.symbolic.matrices import substituted
from pmc_smc.symbolic.rounding import less_rounding


def move_density(
    moves: list[Variable], binding: Binding, layout: StateLayout, restarted: dict[Expr, Expr]
) -> Expr | None:
    """The joint log density of a move, unless part of it is determined by the rest."""
    if not _have_own_draws(moves):
        return None
    # A continuous move at its limit has no density, which tells the filters and the smoother of the atom.
    moves = with_limits(moves, counts_only=True)
    values = [move.type() for move in moves]
    binding = binding.given(dict(zip(values, layout.split(leaves(Source.OTHER, layout.size)), strict=True)))
    try:
        with warnings.catch_warnings(action="ignore"):
            terms = conditional_logp(dict(zip(moves, values, strict=True)), warn_rvs=False)
        lowered = binding.lower([terms[value] for value in values])
    except (*NO_DENSITY, Unsupported):
        return None
    return less_rounding(
        substituted(total(entry for term in lowered for entry in term.flat), restarted).item()
    )


def _have_own_draws(moves: list[Variable]) -> bool:
    """PyMC would score a draw that moves two states as if it were two independent draws."""
    claimed: set[Variable] = set()
    for move in moves:
        others = [other for other in moves if other is not move]
        parts = (v for v in ancestors([move], blockers=others) if v.owner and v not in others)
        draws = {v for v in parts if isinstance(v.owner.op, RNGConsumerOp) and isinstance(v.type, TensorType)}
        if draws & claimed or sum(math.prod(shape_of(draw)) for draw in draws) < math.prod(shape_of(move)):
            return False
        claimed |= draws
    return True

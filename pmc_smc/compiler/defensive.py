"""The defensive filter, for a scalar state that is observed with additive noise: y = a x + b + e.

Half of the particles move by the transition f, and half are put at x = (y - b - e) / a, which has the
density |a| g(y | x). The weight, f g / (f / 2 + |a| g / 2), is at most twice the bootstrap filter's, and
stays even where that one collapses: after a large shock, or when the observation noise is small.
"""

import numpy as np

from pmc_smc.compiler.calculus import depends_on, is_affine, jacobian
from pmc_smc.compiler.description import Description, observed_leaves
from pmc_smc.compiler.draws import noise_of
from pmc_smc.compiler.filters import Unsuitable, assemble, moving
from pmc_smc.compiler.matrices import as_array, substituted
from pmc_smc.compiler.scalar_ops import log_add_exp
from pmc_smc.compiler.structure import STATE
from pmc_smc.kernels.program import Program
from pmc_smc.kernels.simd.expr import NOISE, ZERO, Expr, Source, leaf, log, walk, where

# A draw that is built from these alone puts no mass on any single value.
_ATOMLESS = {"leaf", "add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "rarely"}
_ATOMLESS |= {"exp", "expm1", "log", "log1p", "expit", "power", "tan"}


def _is_continuous(draw: Expr) -> bool:
    def random_parts(node: Expr) -> list[Expr]:
        parts = node.args[1:2] if node.op == "rarely" else node.args[1:] if node.op == "where" else node.args
        return [part for part in parts if depends_on([part], NOISE)]

    def atomless(node: Expr) -> bool:
        if node.op == "where":  # A check of parameters, or the two halves of a quantile function.
            fixed = [part for part in node.args[1:] if not depends_on([part], NOISE)]
            return all(part.op == "constant" and not np.isfinite(part.value) for part in fixed)
        return node.op in _ATOMLESS

    return depends_on([draw], NOISE) and all(map(atomless, walk([draw], random_parts)))


def defensive(model: Description) -> Program:
    needs = "needs a scalar, continuous state with a density, observed as a * x + b + noise"
    if model.layout.size != 1 or model.n_observed != 1 or model.observation is None:
        raise Unsuitable(needs)
    (moved,), (emitted,) = model.transition.values, model.observation.values
    slope = jacobian([emitted], model.states).item()
    additive = is_affine([emitted], STATE) and slope is not ZERO and not depends_on([slope], NOISE)
    if not (additive and _is_continuous(moved) and _is_continuous(emitted)) or model.log_transition is None:
        raise Unsuitable(needs)

    # Each particle uses one of the two draws, so they can share their noise.
    (observed,), (seen,) = observed_leaves(1)
    coin = leaf(Source.NORMAL, len(noise_of(as_array([moved, emitted]), Source.NORMAL)))
    invertible = seen & (abs(slope) > 0)
    inverted = (observed - model.at(emitted, np.zeros(1)).item()) / slope
    state = where(invertible & (coin < 0), inverted, moved)
    log_f = substituted(model.log_transition, {leaf(Source.OTHER, 0): state}).item()
    log_g = model.at(model.log_observation, as_array([state])).item()
    mixture = log_add_exp(log_f, log(abs(slope)) + log_g) - np.log(2)
    return assemble(model, {"move": moving(as_array([state]), log_g + where(invertible, log_f - mixture, 0))})

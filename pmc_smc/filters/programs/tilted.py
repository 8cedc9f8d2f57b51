"""The tilted filter: twisting for moves built from Binomial and Poisson draws, such as epidemics.

To find psi (see `newton.py`), each count is given a stand-in whose square root is normal. The
particles then use the true draws, exponentially tilted: P(k) exp(theta k) is again a Binomial or a Poisson,
and theta, the slope of log psi in that count, is linear in the particle's state. Normal noise is shifted
likewise, and other draws are left alone. The weights are exact, so the approximation only affects variance.
"""

from functools import cached_property

import numpy as np

from pmc_smc.filters.programs.newton import MAX_STATES, STEP_LENGTH, Table, backward_pass, lagged
from pmc_smc.filters.programs.plain import Unsuitable, assemble, looking_by_quadratic, moving
from pmc_smc.filters.programs.stand_ins import count_moments, rebuilt, relaxed
from pmc_smc.machine.program import Program
from pmc_smc.model.description import IS_START, Description
from pmc_smc.model.draws import noise_of
from pmc_smc.symbolic.calculus import COUNTS, jacobian
from pmc_smc.symbolic.expr import (
    ONE,
    Expr,
    Source,
    apply,
    at_least,
    at_most,
    finite_or,
    sqrt,
    total,
    walk,
    where,
)
from pmc_smc.symbolic.matrices import as_array, elementwise, product, substituted

_MOST_DRAWS = 30
_LEAST_MEAN = 0.002  # Keeps the stand-in for a count smooth where a compartment is empty.
# The fit knows nothing of extinction, so a stronger tilt leaves the weights heavy-tailed.
_LARGEST_TILT = 0.6


def _smoothed(values: np.ndarray, noise: dict[Expr, Expr]) -> tuple[np.ndarray, dict[Expr, Expr]]:
    """A differentiable stand-in for a random map, driven by `noise` for each draw, and each count's sd."""
    sds = {}

    def change(node: Expr, *args: Expr) -> Expr | None:
        if node.op in COUNTS:
            mean, kept = count_moments(node, *args)
            root = sqrt(at_least(mean, 0) + _LEAST_MEAN) + 0.5 * sqrt(abs(kept)) * noise.get(node, 0)
            sds[node] = at_least(abs(root) * sqrt(abs(kept)), sqrt(_LEAST_MEAN))
            return root * root - _LEAST_MEAN
        if node.op == "leaf" and node.value[0] in (Source.NORMAL, Source.UNIFORM):
            return as_array(noise.get(node, 0.5 * (node.value[0] is Source.UNIFORM))).item()
        return relaxed(node, *args)

    return rebuilt(values, change), sds


def _tilted(values: np.ndarray, tilts: dict[Expr, Expr]) -> tuple[np.ndarray, Expr]:
    """The map with its draws tilted, and the log of their true density over the tilted one."""
    ratios = []

    def change(node: Expr, *args: Expr) -> Expr | None:
        if node not in tilts:
            return None
        theta = tilts[node]
        if node.op == "leaf":
            ratios.append(-theta * (node + 0.5 * theta))
            return node + theta
        growth = apply("expm1", theta)
        if node.op == "draw_poisson":
            count, log_scale = apply(node.op, args[0], args[1] * (1 + growth)), args[1] * growth
        else:
            u, n, p = args
            count = apply(node.op, u, n, where(p < 1, at_most(p * (1 + growth) / (1 + p * growth), 1), p))
            log_scale = n * apply("log1p", p * growth)
        ratios.append(finite_or(log_scale - theta * count, 0))  # An invalid draw may go unused.
        return count

    return rebuilt(values, change), total(ratios)


class Tilting:
    """A model's tilted filter. Raises `Unsuitable` if it has none."""

    def __init__(self, model: Description) -> None:
        self.model, values = model, model.transition.values
        counts = [node for node in walk(values) if node.op in COUNTS]
        self.draws = [*counts, *noise_of(values, Source.NORMAL)]
        if not counts or model.layout.size > MAX_STATES or len(self.draws) > _MOST_DRAWS:
            raise Unsuitable(
                f"needs Binomial or Poisson moves, at most {MAX_STATES} states and {_MOST_DRAWS} draws"
            )

    @cached_property
    def program(self) -> Program:
        model, table = self.model, Table()
        path, shocks = table.columns(model.layout.size), table.columns(len(self.draws))
        smooth, sds = _smoothed(model.transition.values, dict(zip(self.draws, shocks, strict=True)))
        start = _smoothed(model.initial.values, {})[0]

        def along(expressions: object) -> np.ndarray:
            return model.at(expressions, lagged(path, 1))

        def advance(routine: str, noise: np.ndarray) -> None:
            moved = substituted(along(smooth), dict(zip(shocks, noise, strict=True)))
            table.assign(routine, [*path, *shocks], [*elementwise(where, IS_START, start, moved), *noise])

        advance("guess", as_array(np.zeros(len(shocks))))
        loading, dynamics = (
            table.keep("expand", elementwise(where, IS_START, 0, along(jacobian(smooth, by))))
            for by in (shocks, model.states)
        )
        scales = table.keep("expand", along([sds.get(draw, ONE) for draw in self.draws]))
        back = backward_pass(table, model, path, shocks, loading, dynamics, as_array(np.zeros(len(path))))
        parts = (back.newton, back.newton + shocks, product(back.tilt.feedback, dynamics), scales)
        newton, shift, feedback, scales = (table.keep("backward", part) for part in parts)
        before = lagged(back.reference, 1)
        advance("forward", shift - (1 - STEP_LENGTH) * newton + product(feedback, lagged(path, 1) - before))

        tables = (before, shift / scales, feedback / scales[:, None], back.later_curvature, back.later_slope)
        before, shift, feedback, curvature, slope = (
            table.keep("finish", elementwise(finite_or, part, 0)) for part in tables
        )
        gap = model.states - before
        tilts = (
            at_least(at_most(finite_or(t, 0), _LARGEST_TILT), -_LARGEST_TILT)
            for t in shift + product(feedback, gap)
        )
        states, ratio = _tilted(model.transition.values, dict(zip(self.draws, tilts, strict=True)))
        routines = {
            "move": moving(states, model.at(model.log_observation, states).item() + ratio),
            "look": looking_by_quadratic(gap, curvature, slope),
        }
        return assemble(model, routines | table.routines())

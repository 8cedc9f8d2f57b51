"""A table over the values of one small count, such as the animals at a site (Dail and Madsen 2011).

This writes a model's part of `machine/particles/count_table.py`. The bound on the count is the filter's
number of particles, so tuning raises it where the likelihood needs more, and turns to particles where they
are cheaper. The table serves the likelihood alone: states come from a particle filter.
"""

from functools import cached_property

import numpy as np

from pmc_smc.filters.beliefs.belief import Belief
from pmc_smc.filters.beliefs.exact import ExactBelief
from pmc_smc.filters.programs.plain import LOOK, Unsuitable
from pmc_smc.machine.jit import native
from pmc_smc.machine.particles.count_table import DRAW_ROWS, OFFSET_ROW, move_table
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import IS_START, Description, RandomMap, leaves
from pmc_smc.symbolic.calculus import COUNTS, depends_on, is_affine, jacobian
from pmc_smc.symbolic.expr import NOISE, ONE, ZERO, Expr, Source, apply, equal, every, exp, walk, where
from pmc_smc.symbolic.faults import checked
from pmc_smc.symbolic.matrices import as_array, substituted

_CONVOLUTIONS = 40.0  # Rough nanoseconds for a lane, of which about a third have mass.


class _TableProgram(Program):
    @cached_property
    def addresses(self) -> dict[str, int]:
        kernel = native(move_table, CALL_SIGNATURE).address
        return super().addresses | {"start": kernel, "move": kernel}

    def cost(self, name: str) -> float:
        return _CONVOLUTIONS + super().cost("emission") if name == "move" else super().cost(name)


class CountBelief(Belief):
    """Raises `Unsuitable` if the model has no such table."""

    loop_settings = ExactBelief.loop_settings
    has_states = False

    def __init__(self, model: Description) -> None:
        if model.layout.is_whole.tolist() != [True]:
            raise Unsuitable("needs a state that is one count")
        self.model, self.start, self.move = model, _as_sum(model.initial), _as_sum(model.transition)

    @cached_property
    def program(self) -> Program:
        model, (first, starting), (later, moving) = self.model, self.start, self.move
        # A draw of the other kind of step is a certain zero.
        idle = dict.fromkeys(DRAW_ROWS, ZERO) | {"zero_mass": ONE}
        pairs = [(draw, idle) for draw in starting] + [(idle, draw) for draw in moving]
        draws = [{name: where(IS_START, a[name], b[name]) for name in DRAW_ROWS[:-1]} for a, b in pairs]
        for draw in draws:
            draw["is_shared"] = ZERO if depends_on(draw.values(), {Source.STATE}) else ONE
        draws.sort(key=lambda draw: draw["is_shared"] is ONE)
        values = [where(IS_START, first, later), *(draw[name] for draw in draws for name in DRAW_ROWS)]
        rows = leaves(Source.STATE, len(values), OFFSET_ROW)
        routines = {
            "draws": Routine(Loop.PARTICLES, dict(zip(rows, values, strict=True))),
            "emission": Routine(Loop.PARTICLES, {LOOK: model.log_observation}),
        }
        return _TableProgram(routines, model.n_parameters, model.n_data, OFFSET_ROW + len(values))


def _as_sum(random: RandomMap) -> tuple[Expr, list[dict[str, Expr]]]:
    """The offset, which is NaN if a draw is invalid, and the rows of each draw."""
    laws: dict[Expr, tuple[Expr, ...]] = {n: n.args[1:] for n in walk(random.values) if n.op in COUNTS}
    laws |= {node: (ONE, chances[1]) for node, chances in random.choices if len(chances) == 2}
    marks = leaves(Source.OTHER, len(laws))
    value = substituted(random.values, dict(zip(laws, marks, strict=True)))
    arguments = (argument for law in laws.values() for argument in law)
    if depends_on([*value, *arguments], NOISE) or not is_affine(value, {Source.OTHER}):
        raise Unsuitable("needs a count that is a sum of independent Poisson, Binomial and Bernoulli draws")
    offset, draws, checks = substituted(value, dict.fromkeys(marks, 0)).item(), [], []
    for coefficient, law in zip(jacobian(value, marks)[0], laws.values(), strict=True):
        if len(law) == 1:
            (rate,) = law
            is_valid, rows = rate >= 0, [coefficient, exp(-rate), rate, 0, np.inf]
        else:
            n, p = law[0], where(equal(law[0], 0), 0, law[1])
            is_valid = (n >= 0) & equal(n, apply("floor", n)) & (p >= 0) & (p <= 1)
            # Past a half it counts the failures, so that the mass at zero stays in range.
            offset, q = offset + where(p > 0.5, coefficient * n, 0), where(p > 0.5, 1 - p, p)
            odds, sign = q / (1 - q), where(p > 0.5, -1, 1)
            rows = [sign * coefficient, exp(n * apply("log1p", -q)), (n + 1) * odds, odds, n]
        is_unused = equal(coefficient, 0)
        rows[1] = where(is_unused, 1, rows[1])
        draws.append(dict(zip(DRAW_ROWS, as_array(rows), strict=False)))
        checks.append(is_valid | is_unused)
    return checked(every(checks), offset), draws

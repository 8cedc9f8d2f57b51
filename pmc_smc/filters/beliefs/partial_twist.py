"""The twisted filter of states that set the spread of integrated ones, such as volatilities.

Each row's weight is a product of normal densities of innovations e with variances S. It is not log-concave in
the sampled states, so Newton's method takes for its curvature that of scoring, which is never negative:

    de de' / S + (1 + e^2 / S) / 4 * dlog S dlog S'.

The last factor lies halfway between its expected and its observed value, so it answers outliers and never
vanishes. A small belief counts as further states of the fit, which then sees how a volatility acts on later
rows. A large one is only run along the path, and taken as given at each row.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from pmc_smc.filters.beliefs.exact import GaussianBelief
from pmc_smc.filters.beliefs.partial import PartialBelief
from pmc_smc.filters.programs.newton import Sensor, lagged
from pmc_smc.filters.programs.plain import Unsuitable
from pmc_smc.filters.programs.twisted import Twist
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import IS_START, Description, leaves
from pmc_smc.model.structure import STATE, Gaussian
from pmc_smc.symbolic.calculus import depends_on, jacobian
from pmc_smc.symbolic.expr import PER_STEP, Expr, Source, exp, finite_or, substitute, walk, where
from pmc_smc.symbolic.matrices import as_array, elementwise, substituted, symmetric

_MOST_FOLLOWED = 8  # States of a fit that includes the belief. Its cost grows as the cube of their number.


class _Scoring(Sensor):
    """`innovations` has a row (e, S, seen) for each component."""

    def __init__(self, model: Description, innovations: np.ndarray) -> None:
        self._model, self._gradient = model, jacobian([model.log_observation], model.states)[0]
        self._curvature = as_array(np.zeros((model.layout.size,) * 2))
        for e, variance, seen in innovations:
            by_mean, by_variance = jacobian([e, variance], model.states)
            precision = where(seen, 1 / variance, 0)
            relative = by_variance * precision
            self._curvature += np.outer(by_mean * precision, by_mean)
            self._curvature += np.outer(relative * (0.25 * (1 + e * e * precision)), relative)

    def quadratic(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = (self._model.at(part, state) for part in (symmetric(self._curvature), self._gradient))
        curvature, slope = (elementwise(finite_or, part, 0) for part in parts)
        return curvature, slope


class PartialTwist(Twist):
    """Raises `Unsuitable` if the model has no such filter."""

    def __init__(self, natural: Description) -> None:
        self.belief = belief = PartialBelief(natural)
        system, given = belief.inner.system, set(belief.split.given)
        # Through a mean they could give sharp peaks, of which a fit would find one.
        if (
            not isinstance(belief.inner, GaussianBelief)
            or depends_on([belief.split.outer.log_observation], STATE)
            or not given.isdisjoint(walk(entry for name in "AcCd" for entry in getattr(system, name).flat))
        ):
            raise Unsuitable("needs linear Gaussian states, of which the others set only the spread")
        super().__init__(belief.model)
        self.linear = True  # A belief follows the data by itself, so the prior mean is a sound first guess.
        scales = as_array([exp(x) if i in self.logged else x for i, x in enumerate(self.model.states)])
        start, moved, _, self._innovations = (belief.model.at(part, scales) for part in belief.update)
        self._updated = elementwise(where, IS_START, start, moved)
        self._follows_belief = belief.n_sampled + len(belief.rows) <= _MOST_FOLLOWED
        if self._follows_belief:
            self._add_belief_to_states()

    def _add_belief_to_states(self) -> None:
        """A row reads the belief from before it, so a move makes the update of the step before."""
        read = as_array([n for n in walk(self._updated) if n.op == "leaf" and n.sources <= PER_STEP])
        late = substituted(self._updated, dict(zip(read, lagged(read, 1), strict=True)))
        blank, model = as_array(np.zeros(len(late))), self.model

        def extended(law: Gaussian, more: np.ndarray) -> Gaussian:
            return replace(law, mean=np.append(law.mean, more), values=np.append(law.values, more))

        self.move, self.start = extended(self.move, late), self.start and extended(self.start, blank)
        self.model = replace(
            model,
            layout=replace(model.layout, hidden=len(late)),
            initial=replace(model.initial, values=np.append(model.initial.values, blank)),
        )

    @cached_property
    def sensor(self) -> Sensor:
        return _Scoring(self.model, self._innovations)

    def _written(self, hedged: bool) -> Program:
        program = super()._written(hedged)
        # Scoring's curvature is not that of a peak, so it needs no widening.
        routines = {name: each for name, each in program.routines.items() if name not in ("spread", "widen")}
        rows = self.belief.rows
        if self._follows_belief:  # Particles have made that update already.
            made = dict(zip(self.move.mean[-len(rows) :], rows, strict=True))
            routines |= {name: _given(routines[name], made) for name in ("move", "look")}
        else:
            routines |= self._with_belief_on_path(
                routines, leaves(Source.TWIST, len(rows), program.columns(Source.TWIST))
            )
        return self.belief.added_to(replace(program, routines=routines))

    def _with_belief_on_path(self, routines: dict[str, Routine], columns: np.ndarray) -> dict[str, Routine]:
        """The solver's routines, where those that set the path also update the belief in `columns`."""
        path, before = self.expansion.path, dict(zip(self.belief.rows, lagged(columns, 1), strict=True))
        solver = {name: each for name, each in routines.items() if each.loop is not Loop.PARTICLES}
        for name, routine in solver.items():
            if path[0] in (known := dict(routine.assignments)):
                updated = self.model.at(self._updated, as_array([known[column] for column in path]))
                known |= dict(zip(columns, updated, strict=True))
            solver[name] = _given(Routine(routine.loop, known), before)
        return solver


def _given(routine: Routine, replacements: dict[Expr, Expr]) -> Routine:
    values = substitute(routine.assignments.values(), replacements)
    return Routine(routine.loop, dict(zip(routine.assignments, values, strict=True)))

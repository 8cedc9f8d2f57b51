"""The tilted filter for populations: compartments, stages and other states that are positive.

Their noise is multiplicative, so the later data's density is nearly Gaussian in their logs. This module
writes the model's part of the moment filter in `machine/moments/`: the mean of a move, its derivatives on
the log scale, and the observation density along a line. The matrix algebra is numeric, so the code grows
only with the entries that are not zero. One pass gives the twist, with no iteration that could fail, and a
likelihood that is smooth in the parameters.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from pmc_smc.filters.programs.newton import TwistTable, lagged
from pmc_smc.filters.programs.plain import LOG_WEIGHT, Hedgeable, Unsuitable
from pmc_smc.filters.programs.tilting.sensors import sensors_of
from pmc_smc.filters.programs.tilting.shocks import Shocks
from pmc_smc.filters.programs.tilting.tilted import MOST_NARROWED, Tilting, Tilts, shocks_of, tilted_program
from pmc_smc.machine.moments.plan import MomentColumns, Plan
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import Description, leaves, observed_leaves
from pmc_smc.model.signs import positive_states
from pmc_smc.symbolic.calculus import jacobian
from pmc_smc.symbolic.expr import (
    ONE,
    ZERO,
    Expr,
    Source,
    at_least,
    at_most,
    exp,
    finite_or,
    fold,
    leaf,
    total,
    where,
)
from pmc_smc.symbolic.matrices import as_array, elementwise, substituted, symmetric

_MOST_STATES = 100  # A particle's tilts then take 10,000 products a step.
_FEWEST_POSITIVE = 2  # Newton's method fits one as well, in less time.
_COUNT_OFFSET, _TINY = 1.0, 1e-100  # Added before the log: a count may well be zero, an amount hardly.
_MOST_BENT = 150  # Entries of the dynamics. With more, their derivatives would take long to compile.
_LARGEST_BEND = 0.3  # Of a mean. A larger term lies beyond its expansion.
_NODE = leaf(Source.STATE, 0)


def _nonzero(*matrices: np.ndarray) -> np.ndarray:
    return np.argwhere(np.any([matrix != ZERO for matrix in matrices], axis=0))


class MomentTilting(Hedgeable):
    """A population model's tilted filter. Raises `Unsuitable` for any other model."""

    def __init__(self, model: Description) -> None:
        self.model, (self.move, self.start) = model, shocks_of(model)
        if model.layout.size > _MOST_STATES:
            raise Unsuitable(f"takes at most {_MOST_STATES} states")
        self._covariances: dict[tuple[int, int], Expr] = {}  # Stand-ins for those that the mean reads.
        self._is_positive = positive_states(model)
        if self._is_positive.sum() < _FEWEST_POSITIVE:
            raise Unsuitable("needs several positive states")
        self._offsets = np.where(
            self._is_positive, np.where(model.layout.is_whole, _COUNT_OFFSET, _TINY), np.nan
        )

    @cached_property
    def by_newton(self) -> Tilting | None:
        """The general fit, whose approximation has a gradient for many parameters."""
        with suppress(Unsuitable):
            return Tilting(self.model)
        return None

    def _by_sign(self, if_positive: object, otherwise: object) -> np.ndarray:
        return as_array(np.where(self._is_positive, if_positive, otherwise))  # type: ignore[call-overload]

    def _scales(self, state: np.ndarray) -> np.ndarray:
        """The change in each state that a unit of the solver's scale makes."""
        return self._by_sign(state + self._offsets, ONE)

    def _moments(self, draws: Shocks, n_shocks: int) -> tuple[np.ndarray, ...]:
        """The move's mean, its derivatives by the state and by the shocks, and the shocks' units."""
        states, shocks = self.model.states, leaves(Source.OTHER, n_shocks)
        (smooth, units), still = draws.stand_in(shocks), dict.fromkeys(shocks, 0)
        loading, mean = jacobian(smooth, shocks), draws.stand_in(as_array([0] * n_shocks))[0]
        dynamics = jacobian(mean, states)
        mean = mean + self._bend(mean, dynamics)
        for index in range(len(draws.plain)):  # Other draws' stand-ins have their mean at a shock of zero.
            bend = substituted(jacobian(loading[:, index], shocks[[index]])[:, 0], still)
            mean = mean + 0.5 * elementwise(lambda x: x if x is ZERO else finite_or(x, 0), bend)
        mean = self._by_sign(elementwise(at_least, mean, 0), mean)
        shrink = 1 / self._scales(mean)
        dynamics, loading = (
            shrink[:, None] * dynamics * self._scales(states),
            substituted(loading.T, still) * shrink,
        )
        return mean, dynamics, loading, substituted([*units, *[1] * (n_shocks - len(units))], still)

    def _bend(self, mean: np.ndarray, dynamics: np.ndarray) -> np.ndarray:
        """What the states' covariance adds to a positive state's mean, as through a product S I."""
        states, entries, terms = self.model.states, _nonzero(dynamics), as_array(np.zeros(len(mean)))
        if len(entries) > _MOST_BENT:
            return terms
        scales, bends = self._scales(states), jacobian(dynamics[*entries.T], states)
        for entry, k in _nonzero(bends):
            i, j = entries[entry]
            if self._is_positive[i] and j <= k:
                covariance = self._covariances.setdefault((j, k), leaf(Source.WEIGHT, len(self._covariances)))
                terms[i] += (0.5 if j == k else 1) * bends[entry, k] * (scales[j] * scales[k] * covariance)
        bounds = _LARGEST_BEND * mean
        return elementwise(
            lambda x, b: x if x is ZERO else at_least(at_most(finite_or(x, 0), b), -b), terms, bounds
        )

    @cached_property
    def _fit(self) -> tuple[Plan, TwistTable, dict[str, Routine], Tilts]:
        model, table, sensors = self.model, TwistTable(), sensors_of(self.model)
        n, m = model.layout.size, max(len(self.move.all), len(self.start.all))
        narrowed = max(
            (len(each.plain) for each in (self.move, self.start) if len(each.plain) <= MOST_NARROWED),
            default=0,
        )
        moves = {"begin": self._moments(self.start, m), "predict": self._moments(self.move, m)}
        gradients = jacobian(sensors, model.states)
        dynamics_at, loading_at = (_nonzero(*(move[part] for move in moves.values())) for part in (1, 2))
        aims_at = _nonzero(gradients)

        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(MomentColumns.__dataclass_fields__, (n,))
        shapes |= {
            "site": (len(sensors), 2),
            "loglik": (1,),
            "is_seen": (1,),
            "shift": (m,),
            "feedback": (m, n),
        }
        shapes |= {"covariance": (narrowed, narrowed), "curvature": (n * (n + 1) // 2,)}
        shapes |= {"dynamics": (len(dynamics_at),), "loading": (len(loading_at),), "aims": (len(aims_at),)}
        shapes["pairs"] = (len(self._covariances),)
        firsts, own = {}, {}
        for name, shape in shapes.items():
            firsts[name], own[name] = table.used, table.columns(math.prod(shape)).reshape(shape)
        acts = (moves["predict"][1] != ZERO) & ~np.eye(n, dtype=bool)
        members = 1.0 * (self._is_positive & acts.any(axis=0))
        plan = Plan(
            MomentColumns(**firsts),
            self._offsets,
            members,
            dynamics_at,
            loading_at,
            aims_at,
            np.array([*self._covariances], np.int64).reshape(-1, 2),
            m,
            narrowed,
            len(sensors),
        )

        mean, units, routines = own["mean"], table.columns(m), {}
        is_seen = where(fold("logical_or", observed_leaves(model.n_observed)[1], 0), 1, 0)
        paired = dict(zip(self._covariances.values(), lagged(own["pairs"], 1), strict=True))
        for name, (moved, dynamics, loading, unit) in moves.items():
            moved, dynamics, loading = (substituted(x, paired) for x in (moved, dynamics, loading))
            entries = [*dynamics[*dynamics_at.T], *loading[*loading_at.T], *unit]
            values = model.at([*moved, *(finite_or(entry, 0) for entry in entries), is_seen], lagged(mean, 1))
            targets = [*mean, *own["dynamics"], *own["loading"], *units, *own["is_seen"]]
            routines[name] = Routine(Loop.PARTICLES, dict(zip(targets, values, strict=True)))
        aims = model.at(as_array([self._aim(row) for row in gradients])[*aims_at.T], mean)
        routines["aim"] = Routine(Loop.PARTICLES, dict(zip(own["aims"], aims, strict=True)))
        line = own["line"]
        grown = mean + self._scales(mean) * (elementwise(exp, line * (_NODE - 0.5 * line)) - 1)
        on_line = self._by_sign(elementwise(at_least, grown, 0), mean + line * _NODE)
        for index, sensor in enumerate(model.at(sensors, on_line)):
            routines[f"sensor{index}"] = Routine(Loop.PARTICLES, {LOG_WEIGHT: sensor})
        is_read = np.any(moves["predict"][1] != ZERO, axis=0)
        units = elementwise(
            lambda column, *each: ONE if set(each) == {ONE} else column,
            units,
            *(move[3] for move in moves.values()),
        )
        return plan, table, routines, self._tilts(table, own, units, is_read)

    def _aim(self, gradient: np.ndarray) -> np.ndarray:
        """The direction in which a sensor sees the state. On a floor it is taken to see the states' sum."""
        is_read = gradient != ZERO
        if is_read.sum() < 2:
            return as_array(is_read)
        slopes = elementwise(finite_or, gradient, 0)
        aim = elementwise(where, total(map(abs, slopes)) > 0, slopes, is_read) * self._scales(
            self.model.states
        )
        return aim / total(map(abs, aim))

    def _tilts(
        self, table: TwistTable, own: dict[str, np.ndarray], units: np.ndarray, is_read: np.ndarray
    ) -> Tilts:
        states, (mean, variance, gap) = (
            self.model.states,
            (own[name] for name in ("mean", "variance", "reference")),
        )
        centre = self._by_sign(self._scales(mean) * elementwise(exp, gap - 0.5 * variance), mean + gap)
        before = lagged(table.keep("finish", elementwise(finite_or, centre, 1)), 1)
        shifted = elementwise(abs, states) + self._offsets
        # Close to the log of their ratio, yet cheaper, and bounded where a state has died out.
        gap = self._by_sign(2 * (shifted - before) / (shifted + before), states - before)
        curvature = np.empty((len(states),) * 2, object)
        curvature[np.tril_indices(len(states))] = own["curvature"]
        gap = gap * as_array(is_read)
        return Tilts(
            gap,
            own["shift"],
            own["feedback"],
            symmetric(own["covariance"]),
            units,
            symmetric(curvature),
            own["slope"],
        )

    def _written(self, hedged: bool) -> Program:
        plan, table, routines, tilts = self._fit
        program = tilted_program(self.model, self.move, self.start, table, tilts, hedged)
        return replace(program, routines=routines | dict(program.routines), moments=plan)

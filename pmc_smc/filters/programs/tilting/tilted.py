"""The tilted filter: twisting for any move, whatever its draws and however its spread depends on the state.

`shocks.py` writes the move as x_t = F(x_{t-1}, e), smooth in standard normal shocks e. Newton's method
finds the likeliest shocks and, about them, the quadratic psi of `newton.py`. Each particle then draws

    e ~ N(mu_t + G_t (x_{t-1} - r_{t-1}), S_t),

and psi steers half of the resampling. The other half ignores it, because a fit that is made along one path
knows little of the rest. The weights are exact, so the approximation only affects their variance.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmc_smc.filters.programs.laplace import Expansion
from pmc_smc.filters.programs.newton import (
    MAX_STATES,
    STEP_LENGTH,
    Jumps,
    Sensor,
    Tilt,
    TwistTable,
    backward_pass,
    kalman_correction,
    lagged,
)
from pmc_smc.filters.programs.plain import Hedgeable, Unsuitable, assemble, looking_by_quadratic, moving
from pmc_smc.filters.programs.tilting.shocks import Shocks, observation_moments
from pmc_smc.filters.programs.widening import write_widening
from pmc_smc.machine.program import Program, Steering
from pmc_smc.model.description import IS_START, Description, observed_leaves
from pmc_smc.symbolic.calculus import depends_on, is_affine, jacobian
from pmc_smc.symbolic.expr import Source, apply, every, finite_or, where
from pmc_smc.symbolic.matrices import (
    as_array,
    cholesky,
    dot,
    elementwise,
    identity,
    inverse,
    product,
    substituted,
    symmetric,
)

_MOST_DRAWS = 30
MOST_NARROWED = 6  # Among more shocks each is narrowed little, and their joint root is dear.
_FINEST_ROOT = 1e-9  # A narrower shock would be lost to rounding.
_LARGEST_FALL = 0.7  # The share of a positive state that one observation may take off the first guess.


@dataclass(frozen=True)
class Tilts:
    """What the particles need of a fit."""

    gap: np.ndarray  # x_{t-1} - r_{t-1}, on the fit's scale.
    shift: np.ndarray
    feedback: np.ndarray
    covariance: np.ndarray
    units: np.ndarray
    curvature: np.ndarray  # With `slope`, psi's integral over the shocks.
    slope: np.ndarray


def shocks_of(model: Description) -> tuple[Shocks, Shocks]:
    """Those of the move and of the start."""
    move = Shocks(model.transition.values)
    if not (move.all and move.has_stand_in) or (move.has_choices and not move.counts):
        raise Unsuitable("needs moves that are made of continuous, Binomial or Poisson draws")
    return move, Shocks(model.initial.values)


def tilted_program(
    model: Description, move: Shocks, start: Shocks, table: TwistTable, tilts: Tilts, hedged: bool
) -> Program:
    """With the routines that `table` has collected."""
    table = copy.copy(table)

    def root(draws: Shocks) -> np.ndarray:
        if not 0 < (n_plain := len(draws.plain)) <= MOST_NARROWED:
            return identity(n_plain)
        lower = cholesky(tilts.covariance[:n_plain, :n_plain])
        is_sound = every(entry > _FINEST_ROOT for entry in lower.diagonal())
        return table.keep("finish", elementwise(where, is_sound, lower, identity(n_plain)))

    centres = tilts.shift + product(tilts.feedback, tilts.gap)
    states, ratio = move.tilted(centres, root(move), tilts.units, hedged)
    routines = {
        "start": moving(*start.tilted(tilts.shift, root(start), tilts.units, hedged)),
        "move": moving(states, model.at(model.log_observation, states).item() + ratio),
        "look": looking_by_quadratic(tilts.gap, tilts.curvature, tilts.slope),
    }
    return assemble(model, table.routines() | routines, steering=Steering.DEFENSIVE)


@dataclass(frozen=True)
class _Fit:
    """The solver's table, and its result before it is made finite."""

    expansion: Expansion
    before: np.ndarray  # r_{t-1}
    shift: np.ndarray
    feedback: np.ndarray
    precision: np.ndarray
    units: np.ndarray
    curvature: np.ndarray
    slope: np.ndarray


class Tilting(Hedgeable):
    """A model's tilted filter. Raises `Unsuitable` if it has none."""

    def __init__(self, model: Description) -> None:
        self.model, (self.move, self.start) = model, shocks_of(model)
        if model.layout.size > MAX_STATES or len(self.move.all) > _MOST_DRAWS:
            raise Unsuitable(f"takes at most {MAX_STATES} states and {_MOST_DRAWS} draws a step")

    @property
    def expansion(self) -> Expansion:
        return self._fit.expansion

    @cached_property
    def _fit(self) -> _Fit:
        model, table, sensor = self.model, TwistTable(), Sensor(self.model, _information(self.model))
        path, shocks = (
            table.columns(model.layout.size),
            table.columns(max(len(self.move.all), len(self.start.all))),
        )
        (smooth, units), (first, first_units) = self.move.stand_in(shocks), self.start.stand_in(shocks)

        def by_step(at_the_start: object, later: object) -> np.ndarray:
            return elementwise(where, IS_START, at_the_start, model.at(later, lagged(path, 1)))

        def given(expressions: np.ndarray, values: np.ndarray) -> np.ndarray:
            return substituted(expressions, dict(zip(shocks, values, strict=True)))

        moved, loading = by_step(first, smooth), by_step(jacobian(first, shocks), jacobian(smooth, shocks))
        dynamics, still = by_step(0, jacobian(smooth, model.states)), np.zeros(len(shocks))
        # A linear model starts from its prior mean. Others may run far from the data, so they follow them.
        mean, correction = given(moved, still), as_array(np.zeros(len(path)))
        if not is_affine(given(smooth, still), {Source.STATE}):
            correction = kalman_correction(table, sensor, mean, given(dynamics, still), given(loading, still))
            floors = np.where(self._is_positive, -_LARGEST_FALL * abs(mean), correction)
            correction = elementwise(lambda a, b: a if a is b else apply("maximum", a, b), correction, floors)
        table.assign("guess", [*path, *shocks], [*(mean + correction), *still])
        jumps = Jumps.of(table, correction)

        padded = (as_array([*each, *[1] * (len(shocks) - len(each))]) for each in (first_units, units))
        loading, dynamics, scales = (
            table.keep("expand", part) for part in (loading, dynamics, by_step(*padded))
        )
        back = backward_pass(table, sensor, path, shocks, loading, dynamics, jumps)
        pull = back.tilt.feedback
        parts = (*back.psi, back.newton, back.newton + shocks, pull, product(pull, dynamics), scales, loading)
        curvature, slope, newton, shift, pull, feedback, scales, loading = (
            table.keep("backward", p) for p in parts
        )
        before = lagged(back.reference, 1)
        stepped = shift - (1 - STEP_LENGTH) * newton + product(feedback, lagged(path, 1) - before)
        table.assign("forward", [*path, *shocks], [*(given(moved, stepped) + jumps.after_step), *stepped])
        fit = replace(back, psi=(curvature, slope), newton=newton), loading, dynamics, pull
        write_widening(table, sensor, *fit)
        expansion = Expansion(model, table, sensor, path, shocks, moved, jumps.sizes, *fit)
        precision = Tilt(curvature, slope, loading).precision
        return _Fit(
            expansion, before, shift, feedback, precision, scales, back.later_curvature, back.later_slope
        )

    @property
    def _is_positive(self) -> np.ndarray:
        """The states that are counts, or that the move keeps above a bound."""
        layout = self.model.layout
        is_whole = np.repeat(layout.integer, [np.prod(shape, dtype=int) for shape in layout.shapes])
        return is_whole | [value.op == "maximum" for value in self.model.transition.values]

    def _written(self, hedged: bool) -> Program:
        model, fit = self.model, self._fit
        table = copy.copy(fit.expansion.table)
        before, shift, feedback, units, curvature, slope = (
            table.keep("finish", elementwise(finite_or, part, 0))
            for part in (fit.before, fit.shift, fit.feedback, fit.units, fit.curvature, fit.slope)
        )
        tilts = Tilts(model.states - before, shift, feedback, inverse(fit.precision), units, curvature, slope)
        return tilted_program(model, self.move, self.start, table, tilts, hedged)


def _information(model: Description) -> np.ndarray | None:
    """H' R^-1 H, for a normal observation whose spread depends on the state, which is not log-concave."""
    if model.observation is None or depends_on(model.observation.values, {Source.UNIFORM}):
        return None
    mean, loading = observation_moments(model)
    if not depends_on(loading.flat, {Source.STATE}):
        return None
    slopes = jacobian(mean, model.states)
    seen = observed_leaves(model.n_observed)[1]
    precisions = as_array(
        [where(flag, 1 / dot(row, row), 0) for flag, row in zip(seen, loading, strict=True)]
    )
    return symmetric(product(slopes.T * precisions, slopes))

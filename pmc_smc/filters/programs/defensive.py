"""The defensive and linearised filters, for a continuous scalar state.

A quarter of the particles move by the transition f. A quarter come from a law s that the observation alone
gives for the state. Half come from a normal q that is fitted to f s. The weight,
f g / (f / 4 + s / 4 + q / 2), is at most four times the bootstrap filter's however poor the fit, and stays
even where that filter collapses: after a large shock, or when the observation is sharp.

Where y = a x + b + e, s is the law of (y - b - e) / a. Its density is |a| g(y | x), so it has all of g's
peaks. Otherwise s is a normal that is fitted to one of them.
"""

from functools import cached_property

import numpy as np

from pmc_smc.filters.programs.laws import NEW, Law, has_no_atom, normal_law, transition_law
from pmc_smc.filters.programs.newton import Sensor, TwistTable, lagged, nearest_peak
from pmc_smc.filters.programs.plain import (
    GUESSED_LOOK_RANGE,
    Unsuitable,
    assemble,
    looking,
    proposing,
    typical,
)
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.maths import rarely
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import IDLE, IS_START, Description, observed_leaves
from pmc_smc.model.lowering.draws import checked
from pmc_smc.model.lowering.scalar_ops import log_add_exp
from pmc_smc.model.structure import STATE
from pmc_smc.symbolic.calculus import depends_on, is_affine, jacobian
from pmc_smc.symbolic.expr import (
    NOISE,
    ZERO,
    Expr,
    Source,
    Value,
    exp,
    finite_or,
    leaf,
    log,
    sqrt,
    truth,
    where,
)
from pmc_smc.symbolic.matrices import as_array
from pmc_smc.symbolic.rounding import FINEST_SPREAD

_LOOK_DEGREES = 6  # The look-ahead is a Student t in the residual, so that a shock does not swamp it.
_ROUGH_STEPS, _FINE_STEPS = 2, 8  # The rough ones run one row at a time, and the fine ones in lanes.
_FIRST_RADIUS = 0.5
_LOOSENESS = 4.0  # The path that g is fitted along takes the moves to be this much wider, to follow shocks.


def _routines(model: Description, move: Law, sensor: Law, informed: Expr) -> dict[str, Routine]:
    """Where `informed` is false, `sensor` means nothing and all particles move by the transition."""
    informed = informed & ~truth(IDLE) if model.idles else informed
    gap = sensor.centre - move.centre
    residual = gap * (1 / sqrt(move.variance + sensor.variance))
    before, error = move.variance_at(residual), sensor.variance_at(-residual)
    gain = before / (before + error)
    mean, sd = move.centre + gain * gap, sqrt(gain * error)
    fit = normal_law(mean, checked(_is_usable(mean, sd), sd))

    # One uniform both picks the law and drives its draw, so that a lattice spreads the particles evenly.
    u = leaf(Source.UNIFORM, 0)
    level = where(informed, where(u < 0.25, 4 * u, where(u < 0.75, 1.5 - 2 * u, 4 * u - 3)), u)
    by_transition = (u < 0.25) | ~informed
    guided = where(u < 0.75, fit.drawn_at(level), sensor.drawn_at(level))
    state = where(by_transition, move.drawn_at(level), guided)

    # Where its own draw has no finite density, the transition has an atom or a pole.
    log_f = where(by_transition, finite_or(move.log_density, np.inf), move.log_density)
    odds = [finite_or(fit.log_density, -np.inf) + np.log(2) - log_f, sensor.log_density - log_f]
    mixture = 1 + exp(odds[0]) + exp(odds[1])
    log_mixture = rarely(~(mixture < np.inf), log_add_exp(*odds), log(mixture)) - np.log(4)
    log_weight = _log_g(model, NEW) - where(informed, log_mixture, 0)
    look = -0.5 * (_LOOK_DEGREES + 1) * log(_LOOK_DEGREES + residual * residual)
    return {
        "move": proposing(as_array([state]), log_weight),
        "look": looking(where(informed, finite_or(look, 0), 0)),
    }


def _is_usable(mean: Expr, sd: Expr) -> Expr:
    return (sd > FINEST_SPREAD * abs(mean)) & (sd < np.inf)


def _log_g(model: Description, state: Expr) -> Expr:
    return model.at(model.log_observation, as_array([state])).item()


def defensive(model: Description) -> Program:
    needs = "needs a scalar, continuous state with a density, observed as a * x + b + noise"
    if model.layout.size != 1 or model.n_observed != 1 or model.observation is None:
        raise Unsuitable(needs)
    (emitted,) = model.observation.values
    slope = jacobian([emitted], model.states).item()
    additive = is_affine([emitted], STATE) and slope is not ZERO and not depends_on([slope], NOISE)
    if not (additive and has_no_atom(emitted) and (move := transition_law(model))):
        raise Unsuitable(needs)
    (observed,), (seen,) = observed_leaves(1)
    inverted = (observed - model.at(emitted, np.zeros(1)).item()) * (1 / slope)
    routines = _routines(
        model, move, Law(inverted, _log_g(model, NEW) + log(abs(slope))), seen & (abs(slope) > 0)
    )
    return assemble(model, routines, look_range=GUESSED_LOOK_RANGE)


class Linearisation:
    """A model's linearised filter. Raises `Unsuitable` if it has none."""

    def __init__(self, model: Description) -> None:
        if (move := transition_law(model)) is None:
            raise Unsuitable("needs a scalar, continuous state with a density")
        self.model, self.move = model, move

    @cached_property
    def program(self) -> Program:
        model, (path, centre, sd) = self.model, TwistTable().columns(3)
        (before,) = earlier = lagged(as_array([path]), 1)
        expected, variance = model.at([self.move.centre, _LOOSENESS**2 * self.move.variance], earlier)
        expected = finite_or(expected, before)
        spread = sqrt(variance)

        def peak_from(start: Value, steps: int) -> list[Expr]:
            """The peak of g times the loosened move, with log g's curvature and slope."""
            arrays = as_array([expected]), as_array([[spread]]), as_array([start])
            peak = nearest_peak(Sensor(model), *arrays, _FIRST_RADIUS, steps)
            return [peak.state.item(), peak.curvature.item(), peak.slope.item()]

        rough = where(IS_START, typical(model.initial).item(), peak_from(0, _ROUGH_STEPS)[0])
        peak, bend, pull = peak_from((path - expected) / spread, _FINE_STEPS)
        routines = _routines(model, self.move, normal_law(centre, sd), _is_usable(centre, sd))
        routines["guess"] = Routine(Loop.FORWARDS, {path: rough})
        routines["finish"] = Routine(Loop.STEPS, {centre: peak + pull / bend, sd: 1 / sqrt(bend)})
        return assemble(model, routines, look_range=GUESSED_LOOK_RANGE)

"""The textbook filters, and the pieces from which every filter's routines are made.

A particle moves by a proposal q and gains the weight f(x_t | x_{t-1}) g(y_t | x_t) / q(x_t). The bootstrap
filter takes q = f (Gordon, Salmond and Smith 1993), the guided one the user's q, and the adapted one
p(x_t | x_{t-1}, y_t). An auxiliary weight, or look-ahead, steers resampling (Pitt and Shephard 1999).
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import Description, RandomMap, leaves, observed_leaves
from pmc_smc.model.lowering.draws import noise_of
from pmc_smc.model.structure import gaussian_form, linear_form
from pmc_smc.symbolic.calculus import is_continuous
from pmc_smc.symbolic.expr import NOISE, ZERO, Expr, Source, Value, at_most, equal, every, leaf, where
from pmc_smc.symbolic.matrices import (
    as_array,
    dot,
    elementwise,
    identity,
    inverse,
    inverse_root,
    normal_logpdf,
    product,
    substituted,
    symmetric,
    without_missing,
)

LOG_WEIGHT, LOOK = leaf(Source.WEIGHT, 0), leaf(Source.OTHER, 0)
GUESSED_LOOK_RANGE = 4.0
_LARGEST_LOOK = 1e6


class Unsuitable(ValueError):
    """The filter does not suit the model. The message says what it needs."""


class Hedgeable(ABC):
    """A fit to all the rows, which gives a steered filter and a hedged one."""

    @abstractmethod
    def _written(self, hedged: bool) -> Program: ...

    @cached_property
    def program(self) -> Program:
        return self._written(hedged=False)

    @cached_property
    def hedged(self) -> Program:
        """A check on the steered filter, and its fallback: half of the particles ignore the fit.

        Half of the offspring likewise ignore the look-ahead. So its weights are at most four times the
        bootstrap filter's and it finds the modes which that one finds, yet it is quiet on the fit's.
        """
        return self._written(hedged=True)


def moving(states: np.ndarray, log_weight: Expr = ZERO) -> Routine:
    """Set the state and add to the log weight. NaN, from an invalid parameter or state, gives zero weight."""
    updated = LOG_WEIGHT + log_weight
    alive = (updated < np.inf) & every(equal(state, state) for state in states)
    assignments = dict(zip(leaves(Source.STATE, len(states)), states, strict=True))
    return Routine(Loop.PARTICLES, assignments | {LOG_WEIGHT: where(alive, updated, -np.inf)})


@dataclass(frozen=True)
class Proposal(Routine):
    """A move that can also weigh a state that it did not draw, as conditional SMC needs to go backwards."""

    log_weight: Expr  # Of moving from `STATE` to `OTHER`.


def proposing(draw: np.ndarray, log_weight: Expr) -> Proposal:
    """Move to `draw`, and add the `log_weight` of a move from `STATE` to `OTHER`."""
    drawn = dict(zip(leaves(Source.OTHER, len(draw)), draw, strict=True))
    move = moving(draw, substituted(log_weight, drawn).item())
    # Noise may tell a weight that its own draw has no density. Such a move is never weighed again.
    return Proposal(move.loop, move.assignments, typical(RandomMap(as_array([log_weight]))).item())


def looking(log_weight: Expr) -> Routine:
    return Routine(Loop.PARTICLES, {LOOK: where(log_weight < np.inf, log_weight, -np.inf)})


def looking_by_quadratic(
    gap: np.ndarray, curvature: np.ndarray, slope: np.ndarray, level: Value = 0
) -> Routine:
    """Bounded, as it is added and later taken away: a huge one would leave its rounding in the estimate."""
    height = level + dot(gap, slope - 0.5 * product(curvature, gap))
    return looking(where(height > -_LARGEST_LOOK, at_most(height, _LARGEST_LOOK), -_LARGEST_LOOK))


def assemble(model: Description, routines: Mapping[str, Routine], **options: object) -> Program:
    routines = {"start": moving(model.initial.values), **routines}
    n_states = len(routines["move"].assignments) - 1
    return Program(routines, model.n_parameters, model.n_data, n_states, **options)  # type: ignore[arg-type]


def typical(random: RandomMap) -> np.ndarray:
    """The map at the median of its noise."""
    medians = {Source.NORMAL: 0.0, Source.UNIFORM: 0.5}
    return substituted(random.values, {z: medians[s] for s in medians for z in noise_of(random.values, s)})


def _after(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`second`, on noise of its own that follows the noise of `first`."""
    shifts = {source: len(noise_of(first, source)) for source in NOISE}
    return substituted(
        second, {z: leaf(s, z.value[1] + shifts[s]) for s in NOISE for z in noise_of(second, s)}
    )


def _log_observation(model: Description) -> Expr:
    """At the state after the move."""
    return model.at(model.log_observation, leaves(Source.OTHER, model.layout.size)).item()


def _bootstrap_move(model: Description) -> Routine:
    return proposing(model.transition.values, _log_observation(model))


def bootstrap(model: Description) -> Program:
    """Move by the transition, and weigh by the observation density."""
    return assemble(model, {"move": _bootstrap_move(model)})


def simulator(model: Description) -> Program:
    """No weights. Where the observation can be drawn here, it follows the state in extra rows."""
    states = model.transition.values
    drawn = []
    if model.observation and not model.layout.hidden:  # Hidden states begin with the observation.
        drawn = list(model.at(_after(states, model.observation.values), states))
    start = as_array([*model.initial.values, *[0] * len(drawn)])
    targets = leaves(Source.STATE, len(start))
    routines = {
        name: Routine(Loop.PARTICLES, dict(zip(targets, values, strict=True)))
        for name, values in (("start", start), ("move", [*states, *drawn]))
    }
    return Program(routines, model.n_parameters, model.n_data, len(start))


def _guided_move(model: Description) -> Routine:
    if model.proposal is None:
        raise Unsuitable("needs `proposal=`, a function of the state and the coming observation `y`")
    if model.log_transition is None or model.log_proposal is None:
        raise Unsuitable("needs a density for every state, in both `transition` and `proposal`")
    proposed = model.proposal.values
    if list(map(is_continuous, proposed)) != list(map(is_continuous, model.transition.values)):
        raise Unsuitable("needs a `proposal` that is discrete in just the states where `transition` is")
    ratio = model.log_transition - model.log_proposal
    # The proposal is written for a whole observation. Without one the transition takes over.
    complete = every(observed_leaves(model.n_observed)[1])
    blind = _after(proposed, model.transition.values)
    states = elementwise(lambda guided, free: where(complete, guided, free), proposed, blind)
    return proposing(states, _log_observation(model) + where(complete, ratio, 0))


def guided(model: Description) -> Program:
    """Move by the user's proposal q, and weigh by f g / q."""
    return assemble(model, {"move": _guided_move(model)})


def auxiliary(model: Description) -> Program:
    """Resample by a guess at the next observation's density: the user's, or that of a typical move."""
    if model.lookahead is None:
        # Halved, because it ignores the spread of the move.
        look = 0.5 * model.at(model.log_observation, typical(model.transition)).item()
    else:
        look = where(every(observed_leaves(model.n_observed)[1]), model.lookahead, 0)
    move = _guided_move(model) if model.proposal else _bootstrap_move(model)
    return assemble(model, {"move": move, "look": looking(look)}, look_range=GUESSED_LOOK_RANGE)


def adapted(model: Description) -> Program:
    """Draw from p(x_t | x_{t-1}, y_t), and resample by p(y_t | x_{t-1}).

    With x = m + L e and y = C x + d + N(0, R), the noise e given y is Gaussian with precision
    I + B' R^-1 B, for B = C L.
    """
    move, sensor = gaussian_form(model.transition), linear_form(model, model.observation)
    if move is None or sensor is None:
        raise Unsuitable(
            "needs a Gaussian transition, and a Gaussian observation that is linear in the state"
        )
    if ZERO in list(sensor[2].diagonal()):
        raise Unsuitable("needs noise in every observed component")
    (slope, intercept, error), (observed, seen) = sensor, observed_leaves(model.n_observed)
    noise = leaves(Source.NORMAL, move.loading.shape[1])
    residual, loading = observed - product(slope, move.mean) - intercept, product(slope, move.loading)

    def conditioned(seen: np.ndarray) -> np.ndarray:
        visible = elementwise(where, seen[:, None], loading, 0)
        weighted = product(visible.T, inverse(without_missing(error, seen)))
        precision = symmetric(identity(len(noise)) + product(weighted, visible))
        gain = product(inverse(precision), weighted)
        shock = product(gain, elementwise(where, seen, residual, 0)) + product(
            inverse_root(precision)[0], noise
        )
        predictive = normal_logpdf(residual, symmetric(product(loading, loading.T) + error), seen)
        return as_array([*(move.mean + product(move.loading, shock)), predictive])

    # With one component the two cases are written out, so that their matrices leave the loop.
    both = (conditioned(as_array([case])) for case in (1, 0))
    *states, predictive = elementwise(where, seen, *both) if len(seen) == 1 else conditioned(seen)
    return assemble(model, {"move": proposing(as_array(states), predictive), "look": looking(predictive)})

"""One Newton step towards the most likely path of states and noise, as routines over a table.

Around a path r, the density of all observations from step t on is approximated by

    psi_t(x) = exp(-d' A d / 2 + b' d),   d = x - r_t.

Under psi, standard normal noise e that moves the state to m + L e has mean mu + G (m - r_t).
Integrating psi over the noise gives the backward recursion for A and b.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmc_smc.machine.particles.twist_solver import GAIN_COLUMN, MERIT_COLUMN, UNEVEN_COLUMN
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import IS_START, Description, leaves
from pmc_smc.symbolic.calculus import depends_on, jacobian
from pmc_smc.symbolic.expr import (
    ZERO,
    Expr,
    Source,
    Value,
    apply,
    at_least,
    at_most,
    finite_or,
    fold,
    leaf,
    total,
    where,
)
from pmc_smc.symbolic.matrices import (
    as_array,
    cholesky,
    dot,
    elementwise,
    factorise,
    identity,
    inverse,
    product,
    substituted,
    symmetric,
)

MAX_STATES = 20
STEP_LENGTH = leaf(Source.OTHER, 0)  # What the solver tells `forward`.
_IMPOSSIBLE = -1e100  # Finite, so that paths with fewer impossible steps still compare as better.
_JUMP_PENALTY = 30.0  # For a step. Closing a jump takes noise that costs about 1 near the posterior.
_MOST_SQUARED_SLOPES = 4.0  # A curvature of this many squared slopes holds the gain of a step to 1/8.
_LOOSENESS = 2.0  # The first guess takes the noise to be this much larger, so as not to lose the data.
_GUESS_STEPS, _GUESS_RADIUS = 3, 1.0
_LOOPS = {"guess": Loop.FORWARDS, "expand": Loop.STEPS, "backward": Loop.BACKWARDS}
_LOOPS |= {"forward": Loop.FORWARDS, "spread": Loop.FORWARDS, "widen": Loop.STEPS, "finish": Loop.STEPS}
_LOOPS |= {"value": Loop.STEPS, "covary": Loop.FORWARDS, "sources": Loop.STEPS}  # Those of `laplace.py`.
_LOOPS |= {"adjoint": Loop.BACKWARDS, "respond": Loop.FORWARDS, "slopes": Loop.STEPS}


class TwistTable:
    """Hands out columns of the twist table, and collects each routine's assignments to them."""

    def __init__(self) -> None:
        self.used = 1 + max(MERIT_COLUMN, GAIN_COLUMN, UNEVEN_COLUMN)
        self.assignments: dict[str, dict[Expr, Expr]] = {}

    def __copy__(self) -> TwistTable:
        twin = TwistTable()
        twin.used, twin.assignments = self.used, {name: dict(each) for name, each in self.assignments.items()}
        return twin

    def columns(self, count: int) -> np.ndarray:
        self.used += count
        return leaves(Source.TWIST, count, self.used - count)

    def assign(self, routine: str, targets: object, values: object) -> None:
        pairs = zip(as_array(targets).flat, as_array(values).flat, strict=True)
        self.assignments.setdefault(routine, {}).update(pairs)

    def keep(self, routine: str, values: object) -> np.ndarray:
        """Have `routine` store the entries that depend on the path, and give what to read them by."""
        values = as_array(values)
        varying = list(dict.fromkeys(value for value in values.flat if Source.TWIST in value.sources))
        stored = dict(zip(varying, self.columns(len(varying)), strict=True))
        self.assign(routine, list(stored.values()), varying)
        return elementwise(lambda value: stored.get(value, value), values)

    def routines(self) -> dict[str, Routine]:
        return {name: Routine(_LOOPS[name], dict(assigned)) for name, assigned in self.assignments.items()}


def lagged(columns: np.ndarray, lag: int) -> np.ndarray:
    return elementwise(lambda column: leaf(column.value[0], column.value[1], lag), columns)


def _concave(curvature: np.ndarray) -> np.ndarray:
    """The part of minus a Hessian that curves downwards."""
    lower, pivots, _ = factorise(elementwise(finite_or, curvature, 0), semidefinite=True)
    return symmetric(product(lower * pivots, lower.T))


class Tilt:
    """The noise e under psi, where it moves the state to m + L e, and psi integrated over that noise.

    e has mean `shift` + `feedback` (m - r) and this `precision`. The integral is a quadratic in m - r.
    Each part is written when it is first asked for, as most callers need few of them.
    """

    def __init__(self, curvature: np.ndarray, slope: np.ndarray, loading: np.ndarray) -> None:
        self._curvature, self._slope, self._loading = curvature, slope, loading
        self._pulled = product(loading.T, curvature)
        self.precision = symmetric(identity(loading.shape[1]) + product(self._pulled, loading))
        if len(loading) == 1:  # One state needs no inverse, however many noises it has.
            damping = 1 / (1 + dot(loading[0], loading[0]) * curvature[0, 0])
            self.precision = identity(loading.shape[1]) + np.outer(loading, loading) * curvature
            self.curvature, self.slope = curvature * damping, slope * damping
            self.shift, self.feedback = loading[0] * self.slope, -loading.T * self.curvature

    @cached_property
    def _covariance(self) -> np.ndarray:
        return inverse(self.precision)

    @cached_property
    def shift(self) -> np.ndarray:
        return product(self._covariance, product(self._loading.T, self._slope))

    @cached_property
    def feedback(self) -> np.ndarray:
        return -product(self._covariance, self._pulled)

    @cached_property
    def _closed(self) -> np.ndarray:
        return identity(len(self._loading)) + product(self._loading, self.feedback)

    @cached_property
    def curvature(self) -> np.ndarray:
        """In Joseph's form, which rounding cannot make indefinite."""
        remaining = product(product(self._closed.T, self._curvature), self._closed)
        return symmetric(remaining + product(self.feedback.T, self.feedback))

    @cached_property
    def slope(self) -> np.ndarray:
        return product(self._closed.T, self._slope)


class Sensor:
    """The log observation density as a function of the state.

    Where that is not concave, its curvature is made up to the expected one, `information`, but no further
    than its slope warrants. Without it, nothing would hold Newton's step there.
    """

    def __init__(self, model: Description, information: np.ndarray | None = None) -> None:
        self._model, self._information = model, information
        self._gradient = jacobian([model.log_observation], model.states)[0]
        self._curvature = symmetric(-jacobian(self._gradient, model.states))

    def height(self, state: np.ndarray) -> Expr:
        return self._model.at(self._model.log_observation, state).item()

    def quadratic(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The curvature and the slope at `state`."""
        at = self._model.at
        curvature, slope = (
            _concave(at(self._curvature, state)),
            elementwise(finite_or, at(self._gradient, state), 0),
        )
        if self._information is not None:
            expected = elementwise(finite_or, at(self._information, state), 0)
            whole = total(expected.diagonal())
            lacking = apply("minimum", whole, _MOST_SQUARED_SLOPES * dot(slope, slope)) - total(
                curvature.diagonal()
            )
            curvature = curvature + at_least(finite_or(lacking / whole, 0), 0) * expected
        return curvature, slope


class SensorPeak(NamedTuple):
    """A state and the noise that leads to it, with the sensor's quadratic there."""

    state: np.ndarray
    noise: np.ndarray
    curvature: np.ndarray
    slope: np.ndarray
    height: np.ndarray


def nearest_peak(
    sensor: Sensor, mean: np.ndarray, root: np.ndarray, start: np.ndarray, radius: Value, steps: int
) -> SensorPeak:
    """The peak of g(mean + root z) N(z; 0, I), by Newton's method in a trust region from z = `start`."""

    def at(noise: np.ndarray) -> SensorPeak:
        state = mean + product(root, noise)
        height = as_array(sensor.height(state) - 0.5 * dot(noise, noise))
        return SensorPeak(state, noise, *sensor.quadratic(state), elementwise(finite_or, height, -np.inf))

    best = at(start)
    for _ in range(steps):
        slope = best.slope + product(best.curvature, product(root, best.noise))
        step = Tilt(best.curvature, slope, root).shift - best.noise
        length = fold("maximum", map(abs, step), 0)
        limited = (
            [at_least(at_most(step[0], radius), -radius)]  # The same, with no division to wait for.
            if len(step) == 1
            else step * at_most(radius / length, 1)
        )
        tried = at(best.noise + limited)
        better = tried.height.item() > best.height.item()
        best = SensorPeak(*(elementwise(where, better, *pair) for pair in zip(tried, best, strict=True)))
        radius = at_most(length, radius) * where(better, 2, 0.3)
    return best


def kalman_correction(
    table: TwistTable, sensor: Sensor, mean: np.ndarray, slopes: np.ndarray, loading: np.ndarray
) -> np.ndarray:
    """What an iterated extended Kalman filter adds to its prediction `mean`."""
    n_states = len(mean)
    covariance = symmetric(table.columns(n_states**2).reshape(n_states, n_states))
    carried = elementwise(finite_or, product(product(slopes, lagged(covariance, 1)), slopes.T), 0)
    root = cholesky(symmetric(carried + _LOOSENESS**2 * product(loading, loading.T)), semidefinite=True)
    peak = nearest_peak(sensor, mean, root, as_array(np.zeros(n_states)), _GUESS_RADIUS, _GUESS_STEPS)
    precision = Tilt(peak.curvature, peak.slope, root).precision
    table.assign("guess", covariance, symmetric(product(product(root, inverse(precision)), root.T)))
    return product(root, peak.noise)


@dataclass(frozen=True)
class Jumps:
    """The part of each step that no noise explains, which a first guess leaves and Newton's steps close.

    A short step closes only its share of them, so that unstable dynamics cannot carry the path away.
    """

    sizes: np.ndarray
    share: Expr  # What is left of the first guess's.
    after_step: np.ndarray  # The sizes, as `forward` sets them.

    @classmethod
    def of(cls, table: TwistTable, guessed: np.ndarray) -> Jumps:
        if all(size is ZERO for size in guessed):
            return cls(guessed, ZERO, guessed)
        columns = table.columns(1 + len(guessed))
        table.assign("guess", columns, [where(total(map(abs, guessed)) > 0, 1, 0), *guessed])
        left = (1 - STEP_LENGTH) * table.keep("backward", columns)
        table.assign("forward", columns, left)
        return cls(columns[1:], columns[0], left[1:])


@dataclass(frozen=True)
class Backward:
    """What the backward pass knows at a step. `later_*` give psi's integral, in the state before."""

    reference: np.ndarray
    observed: tuple[np.ndarray, np.ndarray]  # The row's own part of psi.
    psi: tuple[np.ndarray, np.ndarray]
    tilt: Tilt  # Of a move. It may be wrong at the start.
    newton: np.ndarray  # The change in the noise that a full step makes.
    later_curvature: np.ndarray
    later_slope: np.ndarray


def _keep_observed(
    table: TwistTable, curvature: np.ndarray, slope: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """If the curvature varies, each entry gets a column of its own, where widening can change it."""
    if not depends_on(curvature.flat, {Source.TWIST}):
        return curvature, table.keep("expand", slope)
    bend, pull = (
        elementwise(lambda x: x if x is ZERO else table.columns(1)[0], a) for a in (curvature, slope)
    )
    for stored, values in ((bend := symmetric(bend), curvature), (pull, slope)):
        table.assign("expand", stored[stored != ZERO], values[stored != ZERO])
    return bend, pull


def backward_pass(
    table: TwistTable,
    sensor: Sensor,
    path: np.ndarray,
    shocks: np.ndarray,
    loading: np.ndarray,
    dynamics: np.ndarray,
    jumps: Jumps,
) -> Backward:
    """Write `expand` and `backward`, given the move's derivatives along the path by noise and by state."""
    n_states = len(path)
    fit = sensor.height(path) - 0.5 * dot(shocks, shocks)
    fit = fit - _JUMP_PENALTY * jumps.share
    table.assign("expand", leaf(Source.TWIST, MERIT_COLUMN), finite_or(fit, _IMPOSSIBLE))
    bend, pull = _keep_observed(table, *sensor.quadratic(path))

    later_bend = symmetric(table.columns(n_states**2).reshape(n_states, n_states))
    later_pull, reference = table.columns(n_states), table.columns(n_states)
    psi = bend + lagged(later_bend, -1), pull + lagged(later_pull, -1)
    whole, gap = Tilt(*psi, loading), -product(loading, shocks) - jumps.sizes
    # A start may have a noise for each state where a move has few. Nothing comes before it to feed back.
    moving = substituted(loading, {IS_START: 0})
    if (moving != ZERO).any(axis=0).all():
        tilt, newton = whole, whole.shift + product(whole.feedback, gap) - shocks
    else:
        tilt, newton = (
            Tilt(*psi, moving),
            Tilt(psi[0], psi[1] + product(psi[0], -gap), loading).shift - shocks,
        )
    earlier_bend = symmetric(product(product(dynamics.T, tilt.curvature), dynamics))
    if n_states == 1:  # The same, in fewer operations that must wait for the step before.
        earlier_bend = dynamics * dynamics * psi[0] / (1 + dot(loading[0], loading[0]) * psi[0])
    table.assign("backward", later_bend, earlier_bend)
    table.assign("backward", later_pull, product(dynamics.T, tilt.slope - product(tilt.curvature, gap)))
    table.assign("backward", reference, path)
    table.assign(
        "backward", leaf(Source.TWIST, GAIN_COLUMN), 0.5 * dot(newton, product(whole.precision, newton))
    )
    return Backward(reference, (bend, pull), psi, tilt, newton, later_bend, later_pull)

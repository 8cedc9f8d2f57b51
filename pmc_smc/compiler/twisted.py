"""The twisted filter, derived from the expressions for x_t = m(x_{t-1}) + L e_t with Gaussian e.

Around a reference path r, the density of all observations from t on is approximated by

    psi_t(x) = exp(-d' A d / 2 + b' d),   d = x - r_t.

Noise is drawn from N(0, I) tilted by psi: e = mu + G (m - r_t) + S z, with m exact. The weight is
the exact ratio of densities, so the estimate is unbiased however poor the approximation. Integrating
psi over the noise gives the look-ahead, and the recursion for A and b. Step 0 twists x_0 alike.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmc_smc.compiler.calculus import depends_on, is_affine, jacobian
from pmc_smc.compiler.description import IS_START, Description, leaves
from pmc_smc.compiler.filters import Unsuitable, assemble, looking, moving, typical
from pmc_smc.compiler.matrices import (
    as_array,
    dot,
    elementwise,
    factorise,
    identity,
    inverse,
    inverse_root,
    product,
    symmetric,
)
from pmc_smc.compiler.structure import STATE, gaussian_form, on_log_scale
from pmc_smc.kernels.program import Program
from pmc_smc.kernels.simd.expr import Expr, Source, at_least, at_most, finite_or, leaf, total, where
from pmc_smc.kernels.simd.routine import Loop, Routine
from pmc_smc.kernels.twist_solver import GAIN_COLUMN, MERIT_COLUMN

MAX_STATES = 20
_STEP_LENGTH = leaf(Source.OTHER, 0)
_IMPOSSIBLE = -1e100  # Finite, so that paths with fewer impossible steps still compare as better.
_GREEDY_STEPS, _LONGEST_GREEDY_STEP = 3, 3.0


class _Table:
    """Hands out columns of the twist table, and collects each routine's assignments to them."""

    def __init__(self) -> None:
        self.used = 1 + max(MERIT_COLUMN, GAIN_COLUMN)
        self.assignments: dict[str, dict[Expr, Expr]] = {}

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


def _lagged(columns: np.ndarray, lag: int) -> np.ndarray:
    return elementwise(lambda column: leaf(*column.value[:2], lag), columns)


def _concave(curvature: np.ndarray) -> np.ndarray:
    """The part of minus a Hessian that curves downwards."""
    lower, pivots, _ = factorise(elementwise(finite_or, curvature, 0), semidefinite=True)
    return symmetric(product(lower * pivots, lower.T))


@dataclass(frozen=True)
class _Tilt:
    """The noise under psi, and psi integrated over the noise as a quadratic in m - r."""

    precision: np.ndarray
    shift: np.ndarray
    feedback: np.ndarray
    curvature: np.ndarray
    slope: np.ndarray


def _tilt(curvature: np.ndarray, slope: np.ndarray, loading: np.ndarray) -> _Tilt:
    n_states, n_noise = loading.shape
    if n_states == 1:
        damping = 1 / (1 + dot(loading[0], loading[0]) * curvature[0, 0])
        precision = identity(n_noise) + np.outer(loading, loading) * curvature
        curvature, slope = curvature * damping, slope * damping
        return _Tilt(precision, loading[0] * slope, -loading.T * curvature, curvature, slope)
    pulled = product(loading.T, curvature)
    precision = symmetric(identity(n_noise) + product(pulled, loading))
    covariance = inverse(precision)
    feedback = -product(covariance, pulled)
    closed = identity(n_states) + product(loading, feedback)
    # Joseph's form, which rounding cannot make indefinite.
    remaining = symmetric(product(product(closed.T, curvature), closed) + product(feedback.T, feedback))
    shift = product(covariance, product(loading.T, slope))
    return _Tilt(precision, shift, feedback, remaining, product(closed.T, slope))


class Twist:
    """A model's twisted filter. Raises `Unsuitable` if it has none."""

    def __init__(self, natural: Description) -> None:
        self.model, self.logged = model, _ = on_log_scale(natural)
        move, start = gaussian_form(model.transition), gaussian_form(model.initial)
        if move is None or not move.loading.size or depends_on(move.loading.flat, STATE):
            raise Unsuitable("needs Gaussian or log-normal moves whose spread does not depend on the state")
        if model.layout.size > MAX_STATES:
            raise Unsuitable(f"takes at most {MAX_STATES} states")
        self.move, self.start = move, start
        self.linear = is_affine(move.mean, STATE)
        self.gradient = jacobian([model.log_observation], model.states)[0]

    @cached_property
    def program(self) -> Program:
        model, move, start, table = self.model, self.move, self.start, _Table()
        n_states = model.layout.size
        start_mean = start.mean if start else typical(model.initial)
        loadings = [start.loading if start else np.empty((n_states, 0), object), move.loading]
        n_noise = max(matrix.shape[1] for matrix in loadings)
        wide = [as_array(np.pad(matrix, [(0, 0), (0, n_noise - matrix.shape[1])])) for matrix in loadings]
        loading = elementwise(where, IS_START, *wide)
        curvature = symmetric(-jacobian(self.gradient, model.states))
        path, shocks = table.columns(n_states), table.columns(n_noise)
        mean = elementwise(where, IS_START, start_mean, model.at(move.mean, _lagged(path, 1)))

        def local(at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return _concave(model.at(curvature, at)), elementwise(finite_or, model.at(self.gradient, at), 0)

        # A linear model starts from its prior mean. Chaos would make that useless, so others follow the data.
        greedy = as_array(np.zeros(n_noise))
        for _ in range(0 if self.linear else _GREEDY_STEPS):
            bend, pull = local(mean + product(loading, greedy))
            target = _tilt(bend, pull + product(bend, product(loading, greedy)), loading).shift
            greedy = greedy + elementwise(_limited, target - greedy)
        table.assign("guess", [*path, *shocks], [*(mean + product(loading, greedy)), *greedy])

        fit = model.at(model.log_observation, path).item() - 0.5 * dot(shocks, shocks)
        table.assign("expand", leaf(Source.TWIST, MERIT_COLUMN), finite_or(fit, _IMPOSSIBLE))
        bend, pull = (table.keep("expand", part) for part in local(path))
        dynamics = table.keep("expand", model.at(jacobian(move.mean, model.states), _lagged(path, 1)))

        later_bend = table.columns(n_states**2).reshape(n_states, n_states)
        later_pull, reference = table.columns(n_states), table.columns(n_states)
        psi = bend + symmetric(_lagged(later_bend, -1)), pull + _lagged(later_pull, -1)
        tilt, gap = _tilt(*psi, loading), -product(loading, shocks)
        newton = tilt.shift + product(tilt.feedback, gap) - shocks
        lower = np.tril_indices(n_states)
        table.assign(
            "backward", later_bend[lower], product(product(dynamics.T, tilt.curvature), dynamics)[lower]
        )
        table.assign("backward", later_pull, product(dynamics.T, tilt.slope - product(tilt.curvature, gap)))
        table.assign("backward", reference, path)
        table.assign(
            "backward", leaf(Source.TWIST, GAIN_COLUMN), 0.5 * dot(newton, product(tilt.precision, newton))
        )
        psi = table.keep("backward", psi[0]), table.keep("backward", psi[1])
        shift, feedback, newton = (
            table.keep("backward", part) for part in (tilt.shift, tilt.feedback, newton)
        )

        stepped = (shift - (1 - _STEP_LENGTH) * newton) + product(feedback, mean - reference)
        table.assign("forward", [*path, *shocks], [*(mean + product(loading, stepped)), *stepped])

        routines = self._particle_routines(table, _tilt(*psi, loading), reference, wide)
        loops = {"guess": Loop.FORWARDS, "expand": Loop.STEPS, "backward": Loop.BACKWARDS}
        loops |= {"forward": Loop.FORWARDS, "finish": Loop.STEPS}
        routines |= {name: Routine(loop, table.assignments[name]) for name, loop in loops.items()}
        return assemble(model, routines, logged_states=self.logged)

    def _particle_routines(
        self, table: _Table, tilt: _Tilt, reference: np.ndarray, loadings: list[np.ndarray]
    ) -> dict[str, Routine]:
        root, log_determinant = inverse_root(tilt.precision)
        parts = [
            root,
            as_array(log_determinant),
            reference,
            tilt.shift,
            tilt.feedback,
            tilt.curvature,
            tilt.slope,
        ]
        # Where the solver overflowed, the step falls back to the untwisted move.
        sound = abs(total(entry for part in parts for entry in part.flat)) < np.inf
        plain = [identity(len(root)), *[0] * (len(parts) - 1)]
        root, log_determinant, reference, shift, feedback, curvature, slope = (
            table.keep("finish", elementwise(where, sound, part, fallback))
            for part, fallback in zip(parts, plain, strict=True)
        )

        def tilted(mean: np.ndarray, loading: np.ndarray, used: int) -> tuple[np.ndarray, Expr]:
            z = leaves(Source.NORMAL, used)
            shock = (shift + product(feedback, mean - reference))[:used] + product(root[:used, :used], z)
            ratio = log_determinant.item() + 0.5 * dot(z - shock, z + shock)
            return mean + product(loading[:, :used], shock), ratio

        states, ratio = tilted(self.move.mean, loadings[1], self.move.loading.shape[1])
        gap = self.move.mean - reference
        routines = {
            "move": moving(states, self.model.at(self.model.log_observation, states).item() + ratio),
            "look": looking(dot(gap, slope - 0.5 * product(curvature, gap))),
        }
        if self.start:
            routines["start"] = moving(*tilted(self.start.mean, loadings[0], self.start.loading.shape[1]))
        return routines


def _limited(step: Expr) -> Expr:
    return at_least(at_most(finite_or(step, 0), _LONGEST_GREEDY_STEP), -_LONGEST_GREEDY_STEP)

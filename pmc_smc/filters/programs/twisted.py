"""The twisted filter, derived from the expressions for x_t = m(x_{t-1}) + L e_t with Gaussian e.

With psi as in `newton.py`, noise is drawn from N(0, I) tilted by psi: e = mu + G (m - r_t) + S z, with m
exact. The weight is the exact ratio of densities, so the estimate is unbiased however poor the
approximation. The integral of psi over the noise is the look-ahead. Step 0 twists x_0 alike.

Where L depends on the state, as in a diffusion, each particle works out mu, G and S for its own L.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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
from pmc_smc.filters.programs.plain import (
    Hedgeable,
    Proposal,
    Unsuitable,
    assemble,
    looking_by_quadratic,
    moving,
    typical,
)
from pmc_smc.filters.programs.widening import write_widening
from pmc_smc.machine.program import Program, Steering
from pmc_smc.machine.simd.routine import Routine
from pmc_smc.model.description import IS_START, Description, leaves
from pmc_smc.model.structure import STATE, Gaussian, gaussian_form, linear_form, on_log_scale
from pmc_smc.symbolic.calculus import depends_on, is_affine, jacobian
from pmc_smc.symbolic.expr import (
    Expr,
    Source,
    Value,
    apply,
    every,
    finite_or,
    leaf,
    total,
    where,
)
from pmc_smc.symbolic.matrices import (
    as_array,
    dot,
    elementwise,
    identity,
    inverse,
    inverse_root,
    left_inverse,
    product,
    solve_triangular,
)
from pmc_smc.symbolic.rounding import FINEST_SPREAD

_LARGEST_OWN_LOADING = 9  # Entries. With more, a particle's own algebra costs more than it saves.


class Twist(Hedgeable):
    """A model's twisted filter. Raises `Unsuitable` if it has none."""

    def __init__(self, natural: Description) -> None:
        model, self.logged = on_log_scale(natural)
        self.model: Description = model
        move, start = gaussian_form(model.transition), gaussian_form(model.initial)
        if move is None or not move.loading.size:
            raise Unsuitable("needs Gaussian or log-normal moves")
        self.is_steady = not depends_on(move.loading.flat, STATE)
        if not self.is_steady and (
            move.loading.size > _LARGEST_OWN_LOADING or not linear_form(natural, natural.observation)
        ):
            raise Unsuitable(
                "needs moves whose spread does not depend on the state, "
                "or at most three states with a linear Gaussian observation"
            )
        if model.layout.size > MAX_STATES:
            raise Unsuitable(f"takes at most {MAX_STATES} states")
        self.move, self.start = move, start
        self.linear = self.is_steady and is_affine(move.mean, STATE)

    @cached_property
    def sensor(self) -> Sensor:
        return Sensor(self.model)

    @property
    def expansion(self) -> Expansion:
        return self._solver[0]

    def _written(self, hedged: bool) -> Program:
        expansion, *fit = self._solver
        table = copy.copy(expansion.table)
        routines = self._particle_routines(hedged, table, *fit)
        steering = Steering.DEFENSIVE if hedged else Steering.DIRECT
        return assemble(self.model, table.routines() | routines, logged_states=self.logged, steering=steering)

    @cached_property
    def _solver(self) -> tuple:
        """The routines that fit psi, and the arguments that `_particle_routines` takes."""
        model, move, start, table = self.model, self.move, self.start, TwistTable()
        n_states, sensor = model.layout.size, self.sensor
        start_mean = start.mean if start else typical(model.initial)
        loadings = [start.loading if start else np.empty((n_states, 0), object), move.loading]
        n_noise = max(matrix.shape[1] for matrix in loadings)
        wide = [as_array(np.pad(matrix, [(0, 0), (0, n_noise - matrix.shape[1])])) for matrix in loadings]
        path, shocks = table.columns(n_states), table.columns(n_noise)
        on_path = [wide[0], model.at(wide[1], lagged(path, 1))]
        loading = elementwise(where, IS_START, *on_path)
        mean = elementwise(where, IS_START, start_mean, model.at(move.mean, lagged(path, 1)))

        slopes = model.at(jacobian(move.mean, model.states), lagged(path, 1))
        # A linear model starts from its prior mean. Chaos would make that useless, so others follow the data.
        if self.linear:
            table.assign("guess", [*path, *shocks], [*mean, *[0] * n_noise])
            jumps = Jumps.of(table, as_array(np.zeros(n_states)))
        else:
            correction = kalman_correction(table, sensor, mean, slopes, loading)
            undo = elementwise(where, IS_START, *map(left_inverse, on_path))
            guess = elementwise(finite_or, product(undo, correction), 0)
            table.assign("guess", [*path, *shocks], [*(mean + correction), *guess])
            # With fewer noises than states, no noise leads along that guess.
            unreached = correction - product(loading, guess)
            jumps = Jumps.of(table, elementwise(_unless_rounding, unreached, correction))

        slopes = model.at(jacobian(move.mean + product(wide[1], shocks), model.states), lagged(path, 1))
        dynamics, kept = table.keep("expand", slopes), table.keep("expand", loading)
        back = backward_pass(table, sensor, path, shocks, kept, dynamics, jumps)
        reference, psi = (
            back.reference,
            (table.keep("backward", back.psi[0]), table.keep("backward", back.psi[1])),
        )
        old_shocks, reached, feedback, newton = (
            table.keep("backward", part)
            for part in (shocks, path - jumps.sizes, back.tilt.feedback, back.newton)
        )
        departure = mean + (product(loading, old_shocks) - reached)
        stepped = (old_shocks + STEP_LENGTH * newton) + product(feedback, departure)
        table.assign(
            "forward", [*path, *shocks], [*(mean + product(loading, stepped) + jumps.after_step), *stepped]
        )

        fit = replace(back, psi=psi, newton=newton), kept, dynamics, feedback
        write_widening(table, sensor, *fit)
        expansion = Expansion(
            model, table, sensor, path, shocks, mean + product(loading, shocks), jumps.sizes, *fit
        )

        resolved = every(bend < FINEST_SPREAD**-2 for bend in psi[0].diagonal() * reference * reference)
        return expansion, psi, reference, resolved

    def _particle_routines(
        self,
        hedged: bool,
        table: TwistTable,
        psi: tuple[np.ndarray, np.ndarray],
        reference: np.ndarray,
        resolved: Expr,
    ) -> dict[str, Routine]:
        model, move, start = self.model, self.move, self.start

        def if_sound(parts: Sequence[np.ndarray], plain: Sequence[Any]) -> list[np.ndarray]:
            """Where the solver overflowed or is too sharp, the step falls back to the untwisted move."""
            sound = resolved & (abs(total(entry for part in parts for entry in part.flat)) < np.inf)
            return [elementwise(where, sound, *pair) for pair in zip(parts, plain, strict=True)]

        def stored(parts: Sequence[np.ndarray], plain: Sequence[Any]) -> list[np.ndarray]:
            return [table.keep("finish", part) for part in if_sound(parts, plain)]

        def parts_of(tilt: Tilt) -> list[np.ndarray]:
            return [*map(as_array, inverse_root(tilt.precision)), tilt.shift]

        routines = {}
        if start:
            slope = psi[1] - product(psi[0], start.mean - reference)
            parts = parts_of(Tilt(psi[0], slope, start.loading))
            root, log_determinant, centre = if_sound(parts, [identity(len(parts[0])), 0, 0])
            shocks = _Shocks(root, log_determinant, centre, hedged)
            routines["start"] = moving(*shocks.drawn(start))

        level: Value = 0
        if self.is_steady:
            tilt, plain = Tilt(*psi, move.loading), [identity(move.loading.shape[1]), *[0] * 6]
            parts = stored([*parts_of(tilt), tilt.feedback, tilt.curvature, tilt.slope, reference], plain)
        else:
            bend, pull, reference = stored([*psi, reference], [0] * 3)
            tilt = Tilt(bend, pull, move.loading)
            parts = [*parts_of(tilt), tilt.feedback, tilt.curvature, tilt.slope, reference]
            # A factor of psi's integral, which under a steady spread is the same for all particles.
            level = parts[1].item() + 0.5 * dot(tilt.shift, product(move.loading.T, pull))
        root, log_determinant, shift, feedback, curvature, slope, reference = parts
        shocks = _Shocks(root, log_determinant, shift + product(feedback, move.mean - reference), hedged)
        states, ratio = shocks.drawn(move)
        routines["move"] = moving(states, model.at(model.log_observation, states).item() + ratio)
        if self.is_steady and len(root) == len(states):  # Each state then has one shock that leads to it.
            new = leaves(Source.OTHER, len(states))
            ratio = shocks.log_ratio(
                product(move.loading.T, product(inverse(move.covariance), new - move.mean))
            )
            log_weight = model.at(model.log_observation, new).item() + ratio
            routines["move"] = Proposal(routines["move"].loop, routines["move"].assignments, log_weight)
        routines["look"] = looking_by_quadratic(move.mean - reference, curvature, slope, level)
        return routines


@dataclass(frozen=True)
class _Shocks:
    """The proposal `centre + root z` for a move's shocks. If `hedged`, half of them are z itself."""

    root: np.ndarray
    log_determinant: np.ndarray
    centre: np.ndarray
    hedged: bool

    def log_ratio(self, shock: np.ndarray, z: np.ndarray | None = None) -> Expr:
        """Of the shock's density to that of its proposal, under which `z` is its standard noise."""
        if z is None:
            z = solve_triangular(self.root, shock - self.centre, lower=False)
        ratio = self.log_determinant.item() + 0.5 * dot(z - shock, z + shock)
        return np.log(2) + apply("log_expit", ratio) if self.hedged else ratio  # f / (f / 2 + q / 2)

    def drawn(self, law: Gaussian) -> tuple[np.ndarray, Expr]:
        """The new states, and their log ratio."""
        z = leaves(Source.NORMAL, len(self.centre))
        shock = self.centre + product(self.root, z)
        if self.hedged:
            shock = elementwise(where, leaf(Source.UNIFORM, 0) < 0.5, z, shock)
        return law.mean + product(law.loading, shock), self.log_ratio(shock, None if self.hedged else z)


def _unless_rounding(remainder: Expr, whole: Expr) -> Expr:
    return where(abs(remainder) > 1e-6 * abs(whole), remainder, 0)

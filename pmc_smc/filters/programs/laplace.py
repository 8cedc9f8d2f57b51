"""Laplace's approximation to the log-likelihood, and its gradient, as routines over the twist table.

With moves x_t = F(x_{t-1}, e_t), and psi as in `newton.py` about the likeliest shocks e,

    log L = sum_t [log g(x_t) - e_t' e_t / 2] + D,     D = -sum_t log det(I + L_t' Psi_t L_t) / 2,

where A and L are F's derivatives by state and by shock, and Psi is psi's curvature. This is the likelihood of
an iterated extended Kalman smoother, so it is exact for a linear Gaussian model.

The sum is at its peak, so only D responds to a change in the path. D's derivatives by A, L and the
observation's curvature are smoothed covariances. The path's own response to the parameters is never formed:
one more smoother pass, with D's slopes in place of the observations', stands for it (the adjoint method).
That pass leaves out F's second derivatives, so the gradient is rough for a strongly nonlinear move.
"""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from pmc_smc.filters.programs.newton import Backward, Sensor, Tilt, TwistTable, lagged
from pmc_smc.filters.programs.widening import write_spread
from pmc_smc.machine.particles.laplace_solver import VALUE_COLUMN
from pmc_smc.machine.program import Program
from pmc_smc.model.description import Description, leaves
from pmc_smc.symbolic.calculus import jacobian, pullback
from pmc_smc.symbolic.expr import Expr, Source, finite_or, leaf, log, total
from pmc_smc.symbolic.matrices import as_array, dot, elementwise, factorise, identity, inverse, product

type Seeded = Sequence[tuple[object, object]]  # Arrays of expressions, each with the weights of its entries.


@dataclass(frozen=True)
class Expansion:
    """A model about its likeliest path, as the solver leaves it in `table`."""

    model: Description
    table: TwistTable
    sensor: Sensor
    path: np.ndarray
    shocks: np.ndarray
    moved: np.ndarray  # F, of the lagged `path` and of `shocks`.
    jumps: np.ndarray
    back: Backward
    loading: np.ndarray
    dynamics: np.ndarray
    feedback: np.ndarray
    _programs: dict[tuple, Program] = field(default_factory=dict)

    def program(self, by: Collection[Source], n_covariates: int) -> Program:
        """The routines for the value, and for its slopes by the columns of these sources in turn."""
        counts = {Source.PARAMETER: self.model.n_parameters, Source.COVARIATE: n_covariates}
        inputs = tuple(x for source, count in counts.items() if source in by for x in leaves(source, count))
        if inputs not in self._programs:
            table = copy.copy(self.table)
            table.assign("value", leaf(Source.TWIST, VALUE_COLUMN), self._value())
            if inputs:
                slopes = _pulled_back(self._write_adjoint(table), inputs)
                table.assign("slopes", table.columns(len(inputs)), slopes)  # The last columns.
            model = self.model
            self._programs[inputs] = Program(table.routines(), model.n_parameters, model.n_data, 0)
        return self._programs[inputs]

    def _value(self) -> Expr:
        """A step's term, with what the Newton step that was not taken would have gained."""
        tilt = Tilt(*self.back.psi, self.loading)
        gap, pivots = -product(self.loading, self.shocks) - self.jumps, factorise(tilt.precision)[1]
        fit = dot(gap, tilt.slope - 0.5 * product(tilt.curvature, gap))
        fit = fit + 0.5 * dot(tilt.shift, product(tilt.precision, tilt.shift))
        return self.sensor.height(self.path) + fit - 0.5 * total(map(log, pivots))

    def _write_adjoint(self, table: TwistTable) -> Seeded:
        """Write the passes that follow the solver's. Gives what a step adds to the total differential."""
        path, before, back = self.path, lagged(self.path, 1), self.back
        loading, dynamics = (elementwise(finite_or, part, 0) for part in (self.loading, self.dynamics))
        tilt, feedback = Tilt(*back.psi, loading), self.feedback
        symbolic = jacobian(self.moved, before), jacobian(self.moved, self.shocks)
        curvature, slope = self.sensor.quadratic(path)

        covariance = write_spread(table, "covary", back, loading, dynamics, feedback)[1]
        by_dynamics = -product(tilt.curvature, product(dynamics, lagged(covariance, 1)))
        by_loading = product(identity(len(path)) + product(by_dynamics, dynamics.T), tilt.feedback.T)
        of_curvature = (curvature, -0.5 * covariance)
        of_d = [of_curvature, *zip(symbolic, (by_dynamics, by_loading), strict=True)]
        on_state, on_before, on_shocks = (
            table.keep("sources", _pulled_back(of_d, each)) for each in (path, before, self.shocks)
        )

        later = table.columns(len(path))
        pull = on_state + lagged(later, -1)
        on_noise = product(loading.T, pull) + on_shocks
        table.assign("adjoint", later, on_before + product(dynamics.T, pull + product(feedback.T, on_noise)))
        pull, on_noise = table.keep("adjoint", pull), table.keep("adjoint", on_noise)

        # The response includes the Newton step that was not taken, which lets the solver stop early.
        response = table.columns(len(path))
        carried = product(dynamics, lagged(response, 1))
        noise = back.newton + product(inverse(tilt.precision), on_noise) + product(feedback, carried)
        table.assign("respond", response, carried + product(loading, noise) - self.jumps)
        costate = back.psi[1] + pull - product(back.psi[0], response)
        return [
            (self.sensor.height(path), 1),
            (slope, response),
            of_curvature,
            (self.moved, costate),
            (symbolic[0], by_dynamics + np.outer(back.psi[1], lagged(response, 1))),
            (symbolic[1], by_loading + np.outer(back.psi[1], noise)),
        ]


def _pulled_back(seeded: Seeded, variables: Collection[Expr]) -> np.ndarray:
    pairs = [zip(as_array(values).flat, as_array(weights).flat, strict=True) for values, weights in seeded]
    return pullback([pair for each in pairs for pair in each], list(variables))

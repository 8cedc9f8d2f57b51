"""Widen the twist where an observation density is flat on one side.

At its mode a censored reading, or a count of zero, curves like a normal density, yet on one side it never
falls. A proposal with that curvature is too narrow there. Its weights have infinite variance, and runs look
quiet while they miss most of the likelihood.

So each curvature c is compared with the one that the density shows over a distance d of several posterior
sds, on its flatter side:

    s = 2 (log g(r) + d (log g)'(r) - log g(r + d)) / d^2.

Where the data give a state its precision, the weights' variance is finite only if c < 2 s. So where s is much
the smaller it takes c's place, and the mean of the fit stays where it was. A wider fit has larger sds, so
`twist_solver.py` repeats this until nothing changes.
"""

import numpy as np

from pmc_smc.filters.programs.newton import Backward, Sensor, Tilt, TwistTable, lagged
from pmc_smc.machine.particles.twist_solver import GAIN_COLUMN, UNEVEN_COLUMN
from pmc_smc.symbolic.calculus import depends_on
from pmc_smc.symbolic.expr import (
    ZERO,
    Source,
    apply,
    at_least,
    at_most,
    finite_or,
    fold,
    leaf,
    sqrt,
    total,
    where,
)
from pmc_smc.symbolic.matrices import (
    dot,
    elementwise,
    factorise,
    identity,
    inverse,
    product,
    solve_triangular,
    symmetric,
)

_REACH = 4.0  # In posterior sds. A chain of some thousands of runs does draw particles this far out.
# c is kept while s / c is above the first number for a row that adds little to its state's precision, and
# above the second for a row that gives all of it. Below that, s takes over across `_RAMP`.
_FLAT_IF_WEAK, _FLAT_IF_STRONG, _RAMP = 0.3, 0.6, 0.1
_ROUNDING = 1e-6  # Of log g, so that a tiny reach cannot make it look flat.
_CLIFF = _REACH**2 / 2  # A further fall in log g this large leaves many particles with no weight.


def write_widening(
    table: TwistTable,
    sensor: Sensor,
    back: Backward,
    loading: np.ndarray,
    dynamics: np.ndarray,
    feedback: np.ndarray,
) -> None:
    """Write `spread` and `widen`, unless the observation is Gaussian and linear in the state."""
    (curvature, slope), path = back.observed, back.reference
    if not depends_on(curvature.flat, {Source.TWIST}):
        return
    shift, covariance = write_spread(table, "spread", back, loading, dynamics, feedback)
    mean, slope_at_mean = path + shift, slope - product(curvature, shift)
    lower, pivots, _ = factorise(sensor.quadratic(path)[0], semidefinite=True)
    # g curves along the columns of `lower`. Each of these steps changes the state along one of them alone.
    steps, height = solve_triangular(lower, identity(len(path))), sensor.height(mean)
    widened, changes, is_uneven = pivots.copy(), [], []
    for j in (j for j in range(len(path)) if curvature[j, j] is not ZERO):
        variance = at_least(dot(lower[:, j], product(covariance, lower[:, j])), 0)
        reach, half_square = steps[j] * (_REACH * sqrt(variance)), 0.5 * _REACH**2 * variance
        falls = [
            finite_or(height + dot(slope_at_mean, d) - sensor.height(mean + d), np.inf)
            for d in (reach, -reach)
        ]
        flattest = (at_least(apply("minimum", *falls), 0) + _ROUNDING) / half_square
        limit = _FLAT_IF_WEAK + (_FLAT_IF_STRONG - _FLAT_IF_WEAK) * at_most(pivots[j] * variance, 1)
        kept = at_least(1 + (flattest / pivots[j] - limit) * (1 / _RAMP), 0)
        widened[j] = where(kept < 1, flattest + kept * (pivots[j] - flattest), pivots[j])
        changes.append(finite_or(abs(dot(steps[j], product(curvature, steps[j])) - widened[j]) * variance, 0))
        is_uneven.append(apply("maximum", *falls) - widened[j] * half_square > _CLIFF)
    changed = symmetric(product(lower * widened, lower.T))
    for stored, new in ((curvature, changed), (slope, slope_at_mean + product(changed, shift))):
        table.assign("widen", stored[stored != ZERO], elementwise(finite_or, new, stored)[stored != ZERO])
    table.assign("widen", leaf(Source.TWIST, GAIN_COLUMN), total(changes))
    table.assign("widen", leaf(Source.TWIST, UNEVEN_COLUMN), where(fold("logical_or", is_uneven, 0), 1, 0))


def write_spread(
    table: TwistTable,
    routine: str,
    back: Backward,
    loading: np.ndarray,
    dynamics: np.ndarray,
    feedback: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each state's mean, less the path, and covariance: those of the twisted moves, carried forward."""
    n_states = len(dynamics)
    shift, covariance = table.columns(n_states), symmetric(table.columns(n_states**2).reshape(n_states, -1))
    dynamics = elementwise(finite_or, dynamics, 0)
    noise = inverse(Tilt(*back.psi, loading).precision)
    if n_states == 1:  # The same, in fewer operations that must wait for the step before.
        closed = (1 + product(loading, feedback)) * dynamics
        carried = closed[0] * lagged(shift, 1)
        updated = closed * closed * lagged(covariance, 1) + product(product(loading, noise), loading.T)
    else:
        carried = product(dynamics, lagged(shift, 1))
        carried = carried + product(loading, product(feedback, carried))
        moved = symmetric(product(product(dynamics, lagged(covariance, 1)), dynamics.T))
        pulled = product(feedback, moved)
        cross, noise = product(loading, pulled), symmetric(noise + product(pulled, feedback.T))
        updated = moved + cross + cross.T + product(product(loading, noise), loading.T)
    table.assign(routine, shift, carried + product(loading, back.newton))
    table.assign(routine, covariance, symmetric(updated))
    return shift, covariance

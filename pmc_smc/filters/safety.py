"""Whether a fitted filter can be trusted not to miss a mode of the states.

With a linear mean and a log-concave observation density the states have one mode. Concavity is
tested by the tangent inequality, which also sees kinks and jumps, between paths drawn from the prior
and paths pulled towards or pushed past one another. The linearised filter needs only a single peak.
"""

import numpy as np

from pmc_smc.filters.choice import STEERED_FILTERS, Method
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.programs.defensive import Linearisation
from pmc_smc.filters.programs.twisted import Twist
from pmc_smc.filters.simulate import simulate_steps
from pmc_smc.filters.spec import Fitted, Inputs
from pmc_smc.symbolic.calculus import jacobian
from pmc_smc.symbolic.expr import Source, evaluate

_PATHS, _MOST_POINTS = 4, 400
_STRETCHES = np.array([1.0, 0.3, -2.0, 5.0])


def _fitted(estimator: Estimator) -> Fitted:
    return estimator.spec.derived.fitted(estimator.spec.methods()[-1].filter)


def looks_log_concave(estimator: Estimator, inputs: Inputs, rng: np.random.Generator) -> bool:
    spec = estimator.spec
    twist, n_states = _fitted(estimator), spec.description.layout.size
    seen = np.argwhere(~np.isnan(estimator.observed).all(axis=2))
    series, rows = seen[rng.permutation(len(seen))[:_MOST_POINTS]].T
    steps = (rows + 1) * spec.substeps
    prior = simulate_steps(spec, inputs, _PATHS, rng)[0][series, steps, :n_states].T  # (path, state, point)
    with np.errstate(all="ignore"):
        prior[:, twist.logged] = np.log(prior[:, twist.logged])
        centre = np.roll(prior, 1, axis=0)
        states = np.concatenate([centre + stretch * (prior - centre) for stretch in _STRETCHES])
        covariates = np.broadcast_to(inputs.covariates, (estimator.n_series, *inputs.covariates.shape[1:]))
        tables = {
            Source.STATE: states.transpose(1, 0, 2),
            Source.PARAMETER: inputs.parameters[series].T,
            Source.DATA: estimator.data[series, :, steps].T,
            Source.COVARIATE: covariates[series, :, steps].T,
        }
        gradient = jacobian([twist.model.log_observation], twist.model.states)[0]
        values = evaluate([twist.model.log_observation, *gradient], lambda source, i: tables[source][i])
        height, *slopes = (np.broadcast_to(value, states[:, 0].shape) for value in values)
        rise = sum(
            slope[:, None] * (states[None, :, i] - states[:, None, i]) for i, slope in enumerate(slopes)
        )
        slack = 1e-6 * (1 + np.abs(height[:, None]) + np.abs(height[None]) + np.abs(rise))
        if isinstance(twist, Linearisation):
            rise = np.where(rise < -slack, 0, np.inf)  # Downhill it must not climb again.
        # Where the density is zero the comparison is NaN, so the edge of a support is not held against it.
        return not np.any(height[None] - height[:, None] - rise > slack)


def needs_comparison(estimator: Estimator, method: Method) -> bool:
    """Whether the dynamics could add modes that `method` misses, which only a robust filter can rule out."""
    return method.filter in STEERED_FILTERS and estimator.spec.derived.fitted(method.filter).may_add_modes


def referee(estimator: Estimator) -> Method:
    """The robust filter to compare with."""
    if isinstance(_fitted(estimator), Twist):
        return Method("hedged", estimator.spec.noises("hedged")[0])
    return estimator.spec.methods()[0]

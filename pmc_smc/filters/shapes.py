"""Whether the observation density has the shape that a fitted filter asks for.

A fit follows one peak. If there are others and they are sharp, even a robust filter may never find them, so
no audit would show the loss. Concavity is tested by the tangent inequality, which also sees kinks and jumps,
between paths drawn from the prior and paths pulled towards or pushed past one another.

A product of one-peaked factors in separate states has one peak, though it may dip along a straight line. So
the paths differ in one factor's states at a time.

A move can make peaks too: under x' = |x + e|, two values of the draw e lead to each observation.
"""

import numpy as np

from pmc_smc.filters.catalogue import Shape
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.programs.tilting.sensors import observed_blocks
from pmc_smc.filters.programs.tilting.shocks import Shocks, observation_moments
from pmc_smc.filters.simulation.simulate import simulate_steps
from pmc_smc.filters.spec import Inputs
from pmc_smc.model.description import Description, leaves
from pmc_smc.symbolic.calculus import depends_on, is_affine, jacobian
from pmc_smc.symbolic.evaluation import can_evaluate, evaluate
from pmc_smc.symbolic.expr import NOISE, Source
from pmc_smc.symbolic.matrices import dot

_PATHS, _MOST_POINTS = 4, 400
_STRETCHES = np.array([1.0, 0.3, -2.0, 5.0])
_NUDGE = 1e-6  # Of the way between two states: short enough for the tangent to hold.
_BORNE_OUT = 0.1  # The share by which a true fall may differ from the tangent's. A rounding step is far off.
_OF_DRAWS = Shape.ONE_PEAK_IN_DRAWS, Shape.ONE_PEAK_IN_A_MOVE
_SHOCKS = np.arange(-4, 4.1, 0.5)
_SHARP_RISE = 10.0  # Observation sds, between two shocks. Below it, an audit's particles find the other peak.


def has_shape(
    estimator: Estimator, shape: Shape, name: str, inputs: Inputs, rng: np.random.Generator
) -> bool:
    """On the scale on which the filter `name` fits the state."""
    if shape is Shape.ANY:
        return True
    spec, logged = estimator.spec, estimator.spec.derived.program(name).logged_states
    model, n_states = spec.derived.analysis(name).model, spec.description.layout.size
    seen = np.argwhere(~np.isnan(estimator.observed).all(axis=2))
    blocks = observed_blocks(model) if shape is not Shape.LOG_CONCAVE and model.n_observed > 1 else ()
    blocks = blocks if len(blocks) else np.ones((1, n_states), bool)
    if shape is Shape.ONE_PEAK_IN_A_MOVE:
        blocks = np.logical_and(blocks, [depends_on([value], NOISE) for value in model.transition.values])
    block, entry = np.divmod(rng.permutation(len(blocks) * len(seen))[:_MOST_POINTS], len(seen))
    series, rows = seen[entry].T
    steps = (rows + 1) * spec.substeps
    prior = simulate_steps(spec, inputs, _PATHS, rng)[0][series, steps, :n_states].T  # (path, state, point)
    with np.errstate(all="ignore"):
        prior[:, logged] = np.log(prior[:, logged])
        centre = np.roll(prior, 1, axis=0)
        states = np.concatenate([centre + stretch * (prior - centre) for stretch in _STRETCHES])
        states = np.where(blocks[block].T, states, prior[0])
        covariates = np.broadcast_to(inputs.covariates, (estimator.n_series, *inputs.covariates.shape[1:]))
        tables = {
            Source.STATE: states.transpose(1, 0, 2),
            Source.PARAMETER: inputs.parameters[series].T,
            Source.DATA: estimator.data[series, :, steps].T,
            Source.COVARIATE: covariates[series, :, steps].T,
        }
        if shape in _OF_DRAWS and _folds(model, tables | {Source.STATE: prior[0]}):
            return False
        gradient = jacobian([model.log_observation], model.states)[0]
        values = evaluate([model.log_observation, *gradient], lambda source, i: tables[source][i])
        height, *slopes = (np.broadcast_to(value, states[:, 0].shape) for value in values)
        rise = sum(
            slope[:, None] * (states[None, :, i] - states[:, None, i]) for i, slope in enumerate(slopes)
        )
        slack = 1e-6 * (1 + np.abs(height[:, None]) + np.abs(height[None]) + np.abs(rise))
        if shape is not Shape.LOG_CONCAVE:
            # A difference of CDFs is all rounding in a far tail, so the height must bear a slope out.
            nudged = states[:, None] + _NUDGE * (states[None] - states[:, None])
            tables[Source.STATE] = np.moveaxis(nudged, 2, 0)
            (moved,) = evaluate([model.log_observation], lambda source, i: tables[source][i])
            is_downhill = (rise < -slack) & (
                abs((moved - height[:, None]) / (_NUDGE * rise) - 1) < _BORNE_OUT
            )
            rise = np.where(is_downhill, 0, np.inf)  # From there it must not climb again.
        # Where the density is zero the comparison is NaN, so the edge of a support is not held against it.
        return not np.any(height[None] - height[:, None] - rise > slack)


def _folds(model: Description, tables: dict[Source, np.ndarray]) -> bool:
    """Whether a sharp observation's mean turns back as one draw grows, from some state in `tables`."""
    if model.observation is None or is_affine(model.transition.values, NOISE):
        return False
    mean, loading = observation_moments(model)
    draws = Shocks(model.at(mean, model.transition.values))
    if not (draws.plain and draws.has_stand_in):
        return False
    shocks, count = leaves(Source.OTHER, len(draws.plain)), len(mean)
    tables = tables | {Source.OTHER: np.eye(len(shocks))[:, :, None, None] * _SHOCKS[:, None]}
    parts = [*draws.stand_in(shocks)[0], *(dot(row, row) for row in loading)]
    if not can_evaluate(parts):
        return False
    size = (len(shocks), len(_SHOCKS), tables[Source.STATE].shape[1])
    values = np.array(
        [np.broadcast_to(v, size) for v in evaluate(parts, lambda source, i: tables[source][i])]
    )
    rises = np.nan_to_num(np.diff(values[:count], axis=2) / np.sqrt(values[count:, :, 1:] + 1e-200))
    is_sharp = np.abs(rises).max(axis=(0, 2)) > _SHARP_RISE
    return bool(np.any(is_sharp[:, None] & (np.sum(rises[:, :, 1:] * rises[:, :, :-1], axis=0) < -1)))


def has_sure_approximation(estimator: Estimator, inputs: Inputs, rng: np.random.Generator) -> bool:
    """Whether the approximation is exact or fits the only peak, which a log-concave observation assures."""
    fitted = estimator.spec.referee(fitted=True)
    return not fitted.kind.fits or has_shape(estimator, Shape.LOG_CONCAVE, fitted.filter, inputs, rng)

"""From `presample` to a model that reads its own past, in the form that its data call for.

A variable is declared with its lags as data. Its data may change, so whether they must be carried in the
state (see `model/past/carrying.py`) is decided each time that they are read.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pymc.pytensorf import find_rng_nodes
from pytensor.graph.basic import Variable

from pmc_smc.data.presample import GivenPresample, Presample
from pmc_smc.data.shape_inference import DataShape
from pmc_smc.filters.derived import Derived
from pmc_smc.filters.spec import Spec
from pmc_smc.model.description import lag_leaves
from pmc_smc.model.graphs import PAST, evaluate_once
from pmc_smc.model.parameters import Input
from pmc_smc.model.past.lags import Lags


def with_presample(
    spec: Spec, given: GivenPresample, data_shape: DataShape, n_rows: int
) -> tuple[Spec, Variable]:
    """The spec with its lags, and the value of its new last parameter, the presample."""
    model, timeline, (time_axis, per_series) = (
        spec.description,
        spec.layout.timeline,
        data_shape.presample_axes,
    )
    value = given.placed(time_axis, per_series, spec.layout.observed, timeline)
    leaves = lag_leaves(data_shape.graphs.arguments[PAST].type.shape[0], model.n_observed)
    guides = [*(model.proposal.values if model.proposal else ()), model.log_proposal, model.lookahead]
    lags = Lags.of(
        leaves,
        Input(leaves.shape, per_series, model.n_parameters),
        not find_rng_nodes([value]),
        [*model.transition.values, *(guide for guide in guides if guide is not None)],
        [
            model.log_observation,
            *(value for part in (model.observation, model.quantities) if part for value in part.values),
        ],
    )
    model = replace(model, parameters=(*model.parameters, lags.presample), lags=lags)
    waiting = np.sum(np.atleast_2d(timeline.row_times(n_rows)) < np.reshape(timeline.start, (-1, 1)), axis=1)
    blank = Presample(np.ones((1, *leaves.shape)), waiting)
    return replace(spec, derived=Derived(model), presample=blank), value


def for_data(spec: Spec, observed: np.ndarray, parameters: Sequence[Any], insist: bool = True) -> Spec:
    """With the presample that is among the `parameters`, and carrying its lags if the likelihood must."""
    if not ((presample := spec.presample) and (lags := spec.description.lags)):
        return spec
    if not lags.is_known:
        return carrying_lags(spec, insist)
    value = parameters[spec.description.parameters.index(lags.presample)]
    rows = np.array(evaluate_once(value) if isinstance(value, Variable) else value, ndmin=3)
    if not np.isfinite(rows).all():
        raise ValueError("`presample` holds a missing or infinite value. Give numbers.")
    if not np.array_equal(presample.rows, rows):
        # The same rows give the same object, because that owns the filters.
        if not np.array_equal(spec.scratch.get("started", spec).presample.rows, rows):
            spec.scratch["started"] = replace(spec, presample=replace(presample, rows=rows))
        spec = spec.scratch["started"]
    is_needed = presample.bears_on_the_data(observed, lags.components).any()
    return carrying_lags(spec, insist) if is_needed else spec


def carrying_lags(spec: Spec, insist: bool = False) -> Spec:
    """With the lags in the state. A filter that no longer suits gives way to "auto", unless we `insist`."""
    if spec.description.layout.hidden:
        return spec
    spec = spec.scratch.setdefault("carrying", replace(spec, derived=spec.derived.carrying))
    if reason := spec.derived.objection(spec.options.filter):
        if insist:
            raise ValueError(
                f'An unknown lag joins the state, to be integrated over, and filter="{spec.options.filter}" '
                f'{reason}. Build the model with filter="auto", or fill in the missing rows.'
            )
        spec = replace(spec, options=replace(spec.options, filter="auto"))
    spec.require_suitable()
    return spec

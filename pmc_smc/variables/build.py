"""From the user's arguments to a checked `Spec` and the tensors that the random variable takes."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pmc_smc.data.clock.panel import has_own_times
from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.covariates import read_covariates
from pmc_smc.data.dates import has_labels
from pmc_smc.data.dims import Dims
from pmc_smc.data.observed import Labelled, read_array
from pmc_smc.data.placing import place_covariates, place_observed
from pmc_smc.data.presample import GivenPresample
from pmc_smc.data.shape_inference import DataShape, ShapeInference
from pmc_smc.filters.beliefs.exact import filter_for, takes_matrices
from pmc_smc.filters.choice import FilterOptions, require_count
from pmc_smc.filters.derived import Derived
from pmc_smc.filters.simulation.strays import require_valid_times
from pmc_smc.filters.spec import Spec
from pmc_smc.machine.limits import MAX_STEPS
from pmc_smc.model.describe import Setting, describe
from pmc_smc.model.description import Description
from pmc_smc.model.graphs import evaluate_once, shape_of
from pmc_smc.model.past.reach import telling_its_length
from pmc_smc.variables.past import for_data, with_presample
from pmc_smc.variables.request import Definition, Request
from pmc_smc.variables.timing import (
    count_substeps,
    read_times,
    require_fitting_times,
    require_sound_clock,
    times_input,
)


@dataclass(frozen=True)
class Built:
    spec: Spec
    lengths: Variable  # Series and rows.
    values: list[Variable]  # Times, parameters, covariates.
    observed: Variable | None
    columns: pd.Index | None
    turned: bool
    n_series: int
    n_rows: int


def build(definition: Definition, options: FilterOptions, request: Request) -> Built:
    require_count(request.substeps, "substeps")
    model = pm.Model.get_context(error_if_none=False)
    aligned = not has_own_times(_current(request.times))
    data = None if request.observed is None else read_array(_current(request.observed), "`observed`", aligned)
    if isinstance(request.observed, Variable) and not request.axes.labels:
        request = replace(request, axes=Dims.of(request.observed, model))
    columns = _column_labels(request, data)
    timeline = read_times(request, _current(request.times), data, columns)
    covariates = read_covariates(definition.covariates, timeline, columns, model)
    covariates |= read_covariates(request.covariates, timeline, columns, model)
    if data:
        _require_fitting_parameters(definition, data, model)

    presample = None if request.presample is None else GivenPresample.read(request.presample)
    shape = presample.table.values.shape if presample else None
    inference = ShapeInference(
        request.name,
        definition.functions,
        covariates,
        timeline.times is not None,
        definition.scalar,
        presample,
    )
    known = set(model.named_vars) if model else set()
    with telling_its_length(shape):
        data_shape, rows = _infer_shape(inference, request, data, timeline)
    if model and (created := sorted(set(model.named_vars) - known)):
        raise ValueError(f"The functions created the model variables {created}. Use `.dist()` inside them.")
    n_series, n_rows = data_shape.n_series or 1, int(_current(rows))
    timeline = require_fitting_times(request.name, timeline, data_shape, n_rows)
    data_shape = data_shape.with_forcings_split()
    _require_lengths(request, n_series, n_rows)
    grid, timed = timeline.grid(n_rows), timeline.times is not None or bool(np.any(timeline.start))
    substeps, max_dt = count_substeps(request, grid, timed)

    accumulate = request.accumulate
    setting = Setting(
        data_shape.covariate_columns,
        n_series,
        data_shape.broadcast,
        None if timed else 1 / substeps,
        substeps if max_dt is None else MAX_STEPS,  # Later rows may take any number.
        [accumulate] if isinstance(accumulate, str | int) else list(() if accumulate is None else accumulate),
        _model_variable_test(definition, model),
    )
    matrices = definition.matrices if takes_matrices(options.filter) else None
    with telling_its_length(shape):
        description, parameters = (matrices.describe if matrices else describe)(data_shape.graphs, setting)
    options = replace(options, filter=filter_for(description, options.filter))
    is_panel = data_shape.n_series is not None
    row_shape = _row_shape(description, request, data, is_panel)
    table, field = place_observed(data, data_shape, row_shape, request.axes, aligned)
    placed, layout = place_covariates(covariates, data_shape, description, timeline, table, field)
    spec = Spec(
        Derived(description), options, substeps, is_panel, row_shape, timeline.index, timed, layout, max_dt
    )
    if presample:
        spec, value = with_presample(spec, presample, data_shape, n_rows)
        parameters.append(value)
    spec = spec.suited_to(grid)
    spec.require_suitable()
    spec.row_of_step(n_rows)  # Refuses a series that is past the limit.
    require_sound_clock(spec, grid, table)

    observed, columns = _observed(spec, request, table, data_shape) if table else (None, None)
    values = [times_input(request, timeline, rows) if timed else pt.zeros((0,)), *parameters, *placed]
    if observed is not None and presample:
        suited = for_data(spec, spec.as_panel(_current(observed)), parameters, insist=request.names_filter)
        spec = replace(spec, options=suited.options)
    if observed is not None and description.uses_time:
        require_valid_times(spec, spec.data_table(spec.as_panel(_current(observed)), grid))
    lengths = pt.stack([pt.cast(length, "int64") for length in (n_series, rows)])
    return Built(spec, lengths, values, observed, columns, data_shape.turned, n_series, n_rows)


def _current(value: Any) -> Any:
    """What `pm.Data`, a dimension's length or an expression of them holds now."""
    return evaluate_once(value) if isinstance(value, Variable) else value


def _column_labels(request: Request, data: Labelled | None) -> pd.Index | None:
    """Of the series, or of the components if there is one series."""
    if data and has_labels(data.columns):
        return data.columns
    axes = request.axes
    coords = None if axes.time_axis is None else next(iter(axes.besides(axes.time_axis)), None)
    return coords if coords is not None or data is None else data.columns


def _is_draw(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, RNGConsumerOp)


def _model_variable_test(definition: Definition, model: pm.Model | None) -> Callable[[Variable], bool]:
    """Tells what holds one value through a series from what is drawn afresh at each step."""
    held = set(filter(_is_draw, ancestors(definition.parameters.values())))
    named = set(model.root.named_vars.values()) if model else set()

    def is_model_variable(variable: Variable) -> bool:
        is_named_draw = bool(variable.name) and _is_draw(variable)
        if model and is_named_draw and variable not in named:
            raise ValueError(
                f"{variable.name!r} belongs to another model. Define the functions again in this one."
            )
        return is_named_draw or variable in held or variable in named

    return is_model_variable


def _require_fitting_parameters(definition: Definition, data: Labelled, model: pm.Model) -> None:
    found, named = data.values.shape, list(model.root.named_vars.values())
    for name, value in definition.parameters.items():
        if definition.scalar and value.ndim and (len(found) == 1 or shape_of(value)[0] not in found):
            raise ValueError(
                f"`{name}` has shape {shape_of(value)} but `observed` has shape {found}. "
                "Give one value, or one for each series of a panel."
            )
        if set(filter(_is_draw, ancestors([value], blockers=named))).difference(named):
            raise ValueError(
                f"`{name}` comes from `.dist()`, so it cannot be inferred. Give it a name in the model."
            )


def _infer_shape(
    inference: ShapeInference, request: Request, data: Labelled | None, timeline: Timeline
) -> tuple[DataShape, Any]:
    """The data's shape, and the number of rows, which follows `pm.set_data` where it can."""
    shape = request.shape or ()
    stated = tuple(None if length is None else int(_current(length)) for length in shape)
    if data:
        found = data.values.shape
        if any(length is not None and length not in found for length in stated):
            raise ValueError(
                f"`observed` has shape {found}, but `dims` or `shape` say {stated}. Make them agree."
            )
        time_axis = (
            request.axes.time_axis if data.time_axis is None and len(stated) == len(found) else data.time_axis
        )
        data_shape = inference.for_data(found, time_axis, named_axes=bool(stated))
        shape = tuple(request.observed.shape) if isinstance(request.observed, Variable) else found
    elif stated and None not in stated:
        data_shape = inference.for_data(tuple(filter(None, stated)), request.axes.time_axis, named_axes=True)
    else:
        rows = _rows_without_data(inference, request, timeline)
        return inference.without_data(
            int(_current(rows)), _size(request) or np.size(timeline.start) * np.ndim(timeline.start)
        ), rows
    is_panel = data_shape.n_series is not None
    return data_shape, shape[1 if is_panel != data_shape.turned else 0]


def _rows_without_data(inference: ShapeInference, request: Request, timeline: Timeline) -> Any:
    if request.steps is not None:
        require_count(np.asarray(_current(request.steps))[()], "steps")
        return request.steps
    if timeline.times is not None:
        return request.times.shape[-1] if isinstance(request.times, Variable) else timeline.times.shape[-1]
    for covariate in (covariate for covariate in inference.covariates.values() if not covariate.knots):
        by_series = (
            covariate.time_axis is None and covariate.shape[:1] == (_size(request),) and covariate.shape[1:]
        )
        return covariate.value.shape[1 if by_series else covariate.time_axis or 0]
    raise ValueError("The length of the series is not known. Give `observed`, `steps`, `shape` or `dims`.")


def _size(request: Request) -> int | None:
    size = np.ravel(() if request.size is None else _current(request.size))
    if len(size) > 1:
        raise ValueError(f"`size` is {request.size}, but a panel has one axis of series. Give one number.")
    for count in size:
        require_count(count, "size")
    return int(size[0]) if len(size) else None


def _require_lengths(request: Request, n_series: int, n_rows: int) -> None:
    for claim, stated, found, unit in (
        ("`steps` is", _current(request.steps), n_rows, "rows"),
        ("`size` is", _size(request), n_series, "series"),
    ):
        if stated is not None and stated != found:
            raise ValueError(f"{request.name} has {found} {unit} but {claim} {stated}. Give the same number.")


def _row_shape(
    description: Description, request: Request, data: Labelled | None, is_panel: bool
) -> tuple[int, ...]:
    """The shape of one observation. A lone component has an axis only if the arguments give it one."""
    if description.observation_shape not in ((), (1,)):
        return description.observation_shape
    if data and (
        isinstance(request.observed, Variable) or (description.observation_shape and not request.shape)
    ):
        return data.values.shape[1 + is_panel :]
    if request.shape:
        return (1,) * (len(request.shape) > 1 + is_panel and (not data or data.values.ndim > 1 + is_panel))
    return description.observation_shape


def _observed(
    spec: Spec, request: Request, table: Labelled, data_shape: DataShape
) -> tuple[Variable, pd.Index | None]:
    """The checked observations in the distribution's shape, and the labels of their other axis."""
    values = np.ascontiguousarray(table.values.swapaxes(0, int(spec.is_panel)))
    spec.require_valid(spec.as_panel(values), table.columns)
    if np.isnan(values).all():
        warnings.warn(
            f"Every value of {request.name} is missing, so it says nothing about the parameters. "
            "If that is not meant, see how the data were read or aligned.",
            skip_file_prefixes=(str(Path(__file__).parent),),
        )
    if not isinstance(request.observed, Variable):
        return pt.constant(values), table.columns
    return request.observed.swapaxes(0, 1) if data_shape.turned else request.observed, None

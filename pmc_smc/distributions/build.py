"""From the user's arguments to a checked `Spec` and the tensors that the random variable takes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pmc_smc.compiler.describe import Setting, describe
from pmc_smc.compiler.graphs import RESERVED_ARGUMENTS, Functions, evaluate_once, shape_of
from pmc_smc.distributions.arrange import Arrangement, Arranger, Covariate
from pmc_smc.distributions.choice import FilterOptions, require_count
from pmc_smc.distributions.observed import Labelled, read_array, read_covariate, require_counts
from pmc_smc.distributions.spec import Derived, Spec
from pmc_smc.distributions.timeline import read_timeline


@dataclass(frozen=True)
class Request:
    """The arguments of `StateSpace`, other than the functions and the filter's options."""

    name: str
    observed: Any = None
    covariates: Any = None
    times: Any = None
    t0: Any = None
    substeps: int = 1
    accumulate: Any = ()
    shape: tuple[Any, ...] | None = None  # From `shape` or `dims`; None where an axis is not known.
    steps: Any = None
    size: Any = None
    time_axis: int | None = None
    named_axes: bool = False
    # A named model's arguments: their draws are parameters, not fresh noise at each step.
    held: Collection[Variable] = ()
    scalars: Mapping[str, Variable] = field(default_factory=dict)  # Those with one value a series.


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


def build(functions: Functions, options: FilterOptions, request: Request) -> Built:
    require_count(request.substeps, "substeps")
    observed, times = request.observed, request.times
    data = None if observed is None else read_array(_current(observed), "`observed`")
    timeline = read_timeline(_current(times), request.t0, data and data.index)
    covariates = _read_covariates(request, data)
    for name, scalar in request.scalars.items():
        if scalar.ndim and data and (data.values.ndim == 1 or shape_of(scalar)[0] not in data.values.shape):
            raise ValueError(
                f"`{name}` has shape {shape_of(scalar)} but `observed` has shape {data.values.shape}. "
                "Give one value, or one for each series of a panel."
            )
    arranger = Arranger(request.name, functions, covariates, timeline.times is not None)

    model = pm.Model.get_context(error_if_none=False)
    before = set(model.named_vars) if model else set()
    arranged, lengths = _arrange(arranger, request, data, timeline.times)
    if model and (created := sorted(set(model.named_vars) - before)):
        raise ValueError(f"The functions created the model variables {created}. Use `.dist()` inside them.")
    n_series, n_rows = (int(_current(length)) for length in lengths)
    if timeline.times is not None and len(timeline.times) != n_rows:
        raise ValueError(
            f"{request.name} has {n_rows} rows but `times` has {len(timeline.times)}. Give one per row."
        )

    held = {v for v in ancestors([*request.held, *request.scalars.values()]) if _is_draw(v)}
    named = set(model.root.named_vars.values()) if model else None
    description, parameters = describe(
        arranged.graphs,
        Setting(
            arranged.covariates,
            n_series,
            arranged.broadcast,
            1 / request.substeps if timeline.times is None else None,
            request.substeps,
            [request.accumulate] if isinstance(request.accumulate, str | int) else request.accumulate or (),
            lambda v: v in held or (bool(v.name) and _is_draw(v) if named is None else v in named),
        ),
    )
    is_panel = arranged.n_series is not None
    row_shape = description.observation_shape
    if isinstance(observed, Variable) and data:
        row_shape = data.values.shape[1 + is_panel :]
    spec = Spec(
        Derived(description), options, request.substeps, is_panel, row_shape, timeline.index, arranger.timed
    )
    spec.require_suitable()
    spec.row_of_step(n_rows)

    columns = data.columns if data else None
    if data:
        values, columns = _checked_values(spec, data, arranged, (n_series, n_rows))
        if not isinstance(observed, Variable):
            observed = pt.constant(values)
        elif arranged.turned:
            observed = observed.swapaxes(0, 1)
    if timeline.times is None:
        all_times = pt.zeros((0,))
    else:
        all_times = pt.concatenate(
            [[timeline.start], times if isinstance(times, Variable) else timeline.times]
        )
    values_over_time = [
        c.value.swapaxes(0, 1)
        if arranged.covariates[name].per_series and arranged.turned and c.time_axis != 1
        else c.value
        for name, c in covariates.items()
    ]
    tensors = [all_times, *parameters, *values_over_time]
    sizes = pt.stack([pt.cast(length, "int64") for length in lengths])
    return Built(spec, sizes, tensors, observed, columns, arranged.turned, n_series, n_rows)


def _is_draw(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, RNGConsumerOp)


def _current(value: Any) -> Any:
    """What `pm.Data`, a dimension's length or an expression of them holds now."""
    if hasattr(value, "get_value"):
        return value.get_value()
    return evaluate_once(value) if isinstance(value, Variable) else value


def _arrange(
    arranger: Arranger, request: Request, data: Labelled | None, times: Any
) -> tuple[Arrangement, list[Any]]:
    """The arrangement, and the number of series and of rows, which follow `pm.set_data` where they can."""
    shape = request.shape
    if data:
        stated = () if shape is None else tuple(n if n is None else int(_current(n)) for n in shape)
        found = data.values.shape
        arranged = arranger.for_data(
            found, request.time_axis if data.time_axis is None else data.time_axis, request.named_axes
        )
        if any(n is not None and n not in found for n in stated):
            raise ValueError(
                f"`observed` has shape {found}, but `dims` or `shape` say {stated}. Make them agree."
            )
        shape = tuple(request.observed.shape) if isinstance(request.observed, Variable) else found
    elif shape is not None and all(length is not None for length in shape):
        arranged = arranger.for_data(
            tuple(int(_current(n)) for n in shape), request.time_axis, named_axes=True
        )
    else:
        from_covariates = (covariate.value.shape[0] for covariate in arranger.covariates.values())
        rows = (
            request.steps
            if request.steps is not None
            else next(from_covariates, None)
            if times is None
            else len(times)
        )
        if rows is None:
            raise ValueError(
                "The length of the series is not known. Give `observed`, `steps`, `shape` or `dims`."
            )
        require_count(int(_current(rows)), "steps")
        arranged = arranger.without_data(int(_current(rows)), request.size and int(np.prod(request.size)))
        return arranged, [arranged.n_series or 1, rows]
    time_axis = int(arranged.n_series is not None and not arranged.turned)
    return arranged, [arranged.n_series or 1, shape[time_axis]]


def _read_covariates(request: Request, data: Labelled | None) -> dict[str, Covariate]:
    given = {} if request.covariates is None else request.covariates
    if not isinstance(given, Mapping | pd.DataFrame):
        raise TypeError(
            "`covariates` must be a dict or a DataFrame, such as {'rain': values}, to name each one."
        )
    covariates = {}
    for name, value in given.items():
        if name in RESERVED_ARGUMENTS or not isinstance(name, str):
            raise ValueError(
                f"A covariate cannot be called {name!r}. Give it a name other than {RESERVED_ARGUMENTS}."
            )
        if isinstance(value, Variable):
            if value.owner is None and hasattr(value, "get_value"):
                read_covariate(value.get_value(), name, None)
            covariates[name] = Covariate(value, shape_of(value), None, "int" in value.dtype)
            continue
        is_integer = getattr(getattr(value, "dtype", None), "kind", "f") in "iu"
        if data is not None and data.values.ndim > 1:
            value = _padded_like(read_array(value, f"covariate {name!r}"), data, value)
        read = read_covariate(value, name, data and data.index, request.name)
        covariates[name] = Covariate(pt.constant(read.values), read.values.shape, read.time_axis, is_integer)
    return covariates


def _padded_like(covariate: Labelled, data: Labelled, original: Any) -> Any:
    """Past the end of a short series in a panel, its covariates are never used and may be missing."""
    values, missing = covariate.values, np.isnan(data.values)
    if values.shape[:2] != missing.shape[:2] or not np.isnan(values).any():
        return original
    time_axis = 1 if data.time_axis is None else data.time_axis
    unseen = missing.reshape(*missing.shape[:2], -1).all(axis=2)
    ended = np.flip(np.logical_and.accumulate(np.flip(unseen, time_axis), time_axis), time_axis)
    unused = np.isnan(values) & np.expand_dims(ended, tuple(range(2, values.ndim)))
    return np.where(unused, np.nanmax(values), values)


def _checked_values(
    spec: Spec, data: Labelled, arranged: Arrangement, lengths: tuple[int, int]
) -> tuple[np.ndarray, Any]:
    """The observations in the distribution's shape, and the labels of their other axis."""
    names = arranged.graphs.observation_names
    if names and data.columns is not None and not spec.is_panel:
        if absent := [name for name in names if name not in data.columns]:
            raise ValueError(
                f"`observation` gives {absent}, but `observed` has the columns {list(data.columns)}."
            )
        data = replace(data, values=data.values[:, data.columns.get_indexer(names)], columns=pd.Index(names))
    counted = np.reshape(spec.description.counted, spec.description.observation_shape)
    require_counts(replace(data, values=np.where(counted, data.values, 0)), "`observed`")
    values = data.values.swapaxes(0, 1) if arranged.turned else data.values
    values = np.ascontiguousarray(values).reshape(lengths[not spec.is_panel :] + spec.row_shape)
    spec.require_valid(spec.as_panel(values))
    return values, data.columns

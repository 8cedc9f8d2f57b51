"""The data and covariates of a new model in their final layout, with a `Field` to read more of each."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pmc_smc.data.blanks import without_blanks
from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.covariates import Covariate
from pmc_smc.data.dates import has_labels
from pmc_smc.data.dims import Dims
from pmc_smc.data.layout import Field, Layout
from pmc_smc.data.matching import column_order
from pmc_smc.data.observed import Labelled, refuse_clock_columns
from pmc_smc.data.shape_inference import DataShape, Placed
from pmc_smc.model.description import Description
from pmc_smc.model.graphs import AT_ROWS


def place_observed(
    data: Labelled | None, data_shape: DataShape, row_shape: tuple[int, ...], dims: Dims, aligned: bool
) -> tuple[Labelled | None, Field]:
    """The observations with their rows first. The keys of `observation` pick and order their columns."""
    is_panel = data_shape.n_series is not None
    shape, time_axis = (data_shape.n_series or 1,) * is_panel + row_shape, int(is_panel != data_shape.turned)
    coords = (*dims.besides(time_axis if dims.time_axis is None else dims.time_axis), None, None)
    own = (data.columns, data.components) if data else (None, None)
    labels = [
        mine if has_labels(mine) or dim is None else dim for mine, dim in zip(own, coords, strict=False)
    ]
    names = data_shape.graphs.observation_names
    if names and row_shape == (len(names),):
        found, labels[is_panel] = own[is_panel], pd.Index(names, tupleize_cols=False)
        if found is not None and (absent := [name for name in names if name not in found]):
            raise ValueError(
                f"`observation` gives {absent}, but `observed` has the columns {list(found)}. "
                "Use the same names."
            )
    field = Field(shape, tuple(labels[: len(shape)]), is_panel, int(is_panel), aligned=aligned)
    if data is None:
        return None, field
    table = field.matched(replace(data, time_axis=time_axis).rows_first(), "`observed`")
    if not names and has_labels(table.columns):
        refuse_clock_columns(table, "`observed`")
    return replace(table, values=table.values.reshape(-1, *shape)), field


def place_covariates(
    covariates: Mapping[str, Covariate],
    data_shape: DataShape,
    description: Description,
    rows: Timeline,
    data: Labelled | None,
    observed: Field,
) -> tuple[list[Variable], Layout]:
    """Each covariate as the distribution takes it, with no blanks."""
    values, layout, n_series = [], Layout(rows, observed, {}), data_shape.n_series or 1
    for key, placed in data_shape.covariates.items():
        name = key.removesuffix(AT_ROWS)
        covariate, time_axis = covariates[name], int(placed.per_series != placed.turned)
        layout.covariates[name] = _field(name, covariate, placed, time_axis, observed)
        if covariate.knots:
            layout.knots[key] = replace(covariate.knots, at_rows=key != name)
        if covariate.table is None or not np.isnan(covariate.table.values).any():
            values.append(placed.value)
            continue
        table = replace(covariate.table, index=rows.keys, time_axis=time_axis).rows_first()
        shape = (len(table.values), n_series, description.n_observed)
        seen = np.ones(shape, bool) if data is None else ~np.isnan(data.values.reshape(shape))
        # Past the end of a short series in a panel, its moves have no bearing on the likelihood.
        goes_on = np.logical_or.accumulate(seen.any(axis=2)[::-1])[::-1] | (data_shape.n_series is None)
        moves = goes_on & (np.diff(np.atleast_2d(rows.grid(len(seen)))).T > 0)
        filled = without_blanks(table, name, description, seen, moves)
        values.append(pt.constant(filled.swapaxes(0, int(placed.per_series))))
    return values, layout


def _field(name: str, covariate: Covariate, placed: Placed, time_axis: int, observed: Field) -> Field:
    index, others = covariate.dims.along(time_axis), covariate.dims.besides(time_axis)
    if not placed.per_series:
        return Field(placed.shape, others[: len(placed.shape)], time_axis=time_axis, index=index)
    own = next(iter(others), None)
    if is_frame := covariate.table is not None and covariate.table.columns is not None:
        column_order(own, observed.labels[0], f"covariate {name!r}")  # It may name none of the series.
    labels = (observed.labels[0] if has_labels(observed.labels[0]) or own is None else own, *others[1:])
    shape = observed.shape[:1] + placed.shape
    bare_axis = None if is_frame and time_axis == 0 else time_axis
    return Field(shape, labels[: len(shape)], True, bare_axis, aligned=observed.aligned, index=index)

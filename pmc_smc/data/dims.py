"""The labels that a PyMC model keeps for its variables, as dims and coords."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pmc_smc.data.dates import as_dates, names_time


@dataclass(frozen=True, eq=False)
class Dims:
    """The labels of each axis, or None, and the axis that is time if just one says so."""

    labels: tuple[pd.Index | None, ...] = ()
    time_axis: int | None = None
    of_variable: bool = False  # They are another variable's, and not the series' own.

    @classmethod
    def named(cls, dims: Sequence[str | None], model: pm.Model) -> Dims:
        labels = tuple(
            pd.Index(model.coords[dim]).set_names(dim) if _has_plain_coords(dim, model) else None
            for dim in dims
        )
        temporal = [axis for axis, dim in enumerate(dims) if is_time(dim, model)]
        return cls(labels, temporal[0] if len(temporal) == 1 else None)

    @classmethod
    def of(cls, variable: Variable, model: pm.Model | None) -> Dims:
        if model is None or model.root.named_vars.get(variable.name) is not variable:
            return cls()
        dims = model.root.named_vars_to_dims.get(variable.name) or ()
        # A regressor for each month makes a dim of that name too, so only dates or "time" are believed.
        temporal = [axis for axis, dim in enumerate(dims) if _is_dated(dim, model) or dim == "time"]
        axis = temporal[0] if len(temporal) == 1 else 0 if len(dims) == 1 else None
        return cls(cls.named(dims, model).labels, axis, of_variable=True)

    def along(self, axis: int | None) -> pd.Index | None:
        return self.labels[axis] if axis is not None and axis < len(self.labels) else None

    def besides(self, axis: int) -> tuple[pd.Index | None, ...]:
        return self.labels[:axis] + self.labels[axis + 1 :]


def _has_plain_coords(dim: str | None, model: pm.Model) -> bool:
    return bool(labels := model.coords.get(dim)) and not isinstance(labels[0], tuple)


def _is_dated(dim: str | None, model: pm.Model) -> bool:
    return bool(labels := model.coords.get(dim)) and as_dates(pd.Index(labels[:1])) is not None


def is_time(dim: str | None, model: pm.Model) -> bool:
    return _is_dated(dim, model) or names_time(dim)


def data_in(expressions: Sequence[Variable], model: pm.Model | None) -> list[Variable]:
    """The `pm.Data` that these are computed from, other than through a random variable's prior."""
    if model is None:
        return []
    used = set(ancestors(expressions, blockers=model.root.basic_RVs))
    return [data for data in model.root.data_vars if data in used]

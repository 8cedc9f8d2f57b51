"""Read the arguments of a named model."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pmc_smc.model.graphs import as_tensor, shape_of


def read_argument(
    name: str, given: Any, low: float = -np.inf, high: float = np.inf, most_axes: int = 1
) -> Variable:
    """An argument as a tensor. A constant must be finite and within its bounds."""
    bounds = f" from {low} to {high}" if low > -np.inf else ""
    problem = ValueError(f"`{name}` is {given!r}. Give a model variable, or finite numbers{bounds}.")
    try:
        value = as_tensor(given)
    except TypeError, ValueError, NotImplementedError:
        raise problem from None
    if isinstance(value, Constant):
        value = pt.constant(value.data.astype(float))
        if not np.all(np.isfinite(value.data) & (low <= value.data) & (value.data <= high)):
            raise problem
    if value.ndim > most_axes:
        raise ValueError(f"`{name}` has shape {shape_of(value)}. Give it at most {most_axes} axes.")
    return value


def indexed(value: Variable, index: Any) -> Variable:
    """A constant stays one, so that it can be checked, and its zeros compiled in."""
    return pt.constant(value.data[index]) if isinstance(value, Constant) else value[index]


def whole_row(name: str, row: Variable, shape: tuple[int, ...]) -> Variable:
    """One time's value of an argument, unless one of its own axes was taken for the panel's."""
    if shape_of(row) != shape and (row.ndim or shape != (1,)):
        raise ValueError(
            f"`{name}` gives shape {shape_of(row)} at each time, not {shape}. "
            "If its axes fit the panel in two ways, give it the axes (series, time) in front."
        )
    return row

"""What the user asked for: a model's definition, and the series that it is to describe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pytensor.graph.basic import Variable

from pmc_smc.data.dims import Dims
from pmc_smc.model.graphs import Functions
from pmc_smc.model.whole_matrices import Matrices


@dataclass(frozen=True)
class Definition:
    functions: Functions
    # A named model's arguments: a draw among them is one parameter, not fresh noise at each step.
    parameters: Mapping[str, Variable] = field(default_factory=dict)
    scalar: bool = False  # The state and the observation are scalars, so any vector is one value a series.
    covariates: Mapping[str, Variable] = field(default_factory=dict)
    matrices: Matrices | None = None  # Set for a linear model that is too large to compile.


@dataclass(frozen=True)
class Request:
    """The arguments of `StateSpace`, other than the functions and the filter's options."""

    name: str
    observed: Any = None
    covariates: Any = None
    presample: Any = None
    times: Any = None
    t0: Any = None
    substeps: int = 1
    max_dt: Any = None
    accumulate: Any = ()
    shape: tuple[Any, ...] | None = None  # From `shape` or `dims`; None where an axis is not known.
    steps: Any = None
    size: Any = None
    axes: Dims = field(default_factory=Dims)  # What the model knows of `dims`.
    names_filter: bool = False  # Whether the user chose it.

"""`StateSpace`, the general distribution."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import convert_dims, convert_shape
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pmc_smc.compiler.graphs import Functions
from pmc_smc.distributions.build import Built, Request, build
from pmc_smc.distributions.choice import FilterOptions
from pmc_smc.distributions.ops import NO_SEED, SeedRV, StateSpaceRV

_TIME_NAMES = ("time", "date", "year", "month", "week", "day", "step")
_LONG_SERIES, _SEED_BLOCKS = 2_000, 16


class StateSpace:
    """A state-space model, as the distribution of its observations.

    `initial` is x_0, which is not observed. For t = 1..T the state moves, then y_t is observed.
    Each function takes the state first. Further arguments are matched by name: the keys of
    `covariates`, `t`, `dt`, and in a panel `series`. They may close over any model variable.

    Parameters
    ----------
    name
        The variable's name. A particle filter adds the free variable `<name>_seed`.
    initial
        A number, a random expression, a vector, or a dict of those for named states.
    transition
        Gives the next state, as any random expression. It needs no density.
    observation
        Gives anything that `pm.logp` accepts, or a list or dict of independent parts.
    observed
        Data as (time,), (time, component), (series, time) or (series, time, component). NaN is missing.
    covariates
        A dict or DataFrame of arrays, `pm.Data` or expressions. Row t serves the move into x_t and y_t.
    times, t0
        Irregular times of the rows ("index" for the data's own, "rows" to ignore it), and the time of x_0.
    substeps
        Moves between observations. `dt` is the length of one.
    accumulate
        States that restart from zero after each observation time.
    proposal, lookahead
        Functions of the state and the coming observation `y`, for the guided and auxiliary filters.
    filter
        "auto", "bootstrap", "adapted", "twisted", "guided", "auxiliary" or "exact".
    n_particles
        None tunes it in warm-up.
    resampling
        "systematic", "stratified", "multinomial" or "residual".
    ess_threshold
        Resample when the ESS is below this share of the particles: 0 is never, 1 always.
    noise
        "auto", "independent", or "lattice" for sorted particles.
    dims, shape, steps, size
        Labels and lengths, as for PyMC's own time series.
    """

    default_filter = "auto"

    def __new__(
        cls, name: str, *args: Any, observed: Any = None, dims: Any = None, **kwargs: Any
    ) -> Variable:  # type: ignore[misc]
        model = pm.modelcontext(None)
        if not isinstance(name, str):
            raise TypeError(
                f"The first argument of {cls.__name__} is its name. Use `.dist()` for an unnamed one."
            )
        if (dims := convert_dims(dims)) is not None:
            temporal = [axis for axis, dim in enumerate(dims) if _is_time(dim, model)]
            kwargs.setdefault("shape", tuple(model.dim_lengths.get(dim) for dim in dims))
            kwargs |= {"time_axis": temporal[0] if len(temporal) == 1 else None, "named_axes": True}
        built = cls._build(name, *args, observed=observed, **kwargs)
        dims = _labelled_dims(model, name, dims, built)
        seed = NO_SEED if built.spec.options.filter == "exact" else _add_seed(model, name, built, dims)
        rv = StateSpaceRV.build(built.spec, cls.__name__, seed, built.lengths, *built.values)
        return model.register_rv(rv, name, observed=built.observed, dims=dims)

    @classmethod
    def dist(cls, *args: Any, **kwargs: Any) -> Variable:
        """The unnamed distribution, for `pm.draw`. It has a `pm.logp` where an exact filter exists."""
        built = cls._build("The series", *args, **kwargs)
        return StateSpaceRV.build(built.spec, cls.__name__, NO_SEED, built.lengths, *built.values)

    @classmethod
    def _build(cls, name: str, *args: Any, **kwargs: Any) -> Built:
        kwargs.setdefault("filter", cls.default_filter)
        if kwargs.get("shape") is not None:
            shape = kwargs["shape"]
            kwargs["shape"] = shape if isinstance(shape, tuple) else tuple(convert_shape(shape))
        options, request = (
            {field.name: kwargs.pop(field.name) for field in fields(record) if field.name in kwargs}
            for record in (FilterOptions, Request)
        )
        functions, additions = cls._define(*args, **kwargs)
        if "covariates" in additions:
            additions["covariates"] |= dict(request.get("covariates", {}).items())
        return build(functions, FilterOptions(**options), Request(name, **request | additions))

    @classmethod
    def _define(
        cls,
        *,
        initial: Any,
        transition: Callable[..., Any],
        observation: Callable[..., Any],
        proposal: Callable[..., Any] | None = None,
        lookahead: Callable[..., Any] | None = None,
    ) -> tuple[Functions, dict[str, Any]]:
        """The model's functions, and what it adds to the `Request`. Named models replace this."""
        return Functions(initial, transition, observation, proposal, lookahead), {}


def _is_time(dim: str, model: pm.Model) -> bool:
    labels = model.coords.get(dim)
    dated = bool(labels) and isinstance(pd.Index(labels[:1]), pd.DatetimeIndex | pd.PeriodIndex)
    return dated or str(dim).lower().removesuffix("s") in _TIME_NAMES


def _labelled_dims(
    model: pm.Model, name: str, dims: Sequence[str] | None, built: Built
) -> tuple[str, ...] | None:
    """Give the model the data's labels, under the user's dims or under new ones."""
    spec = built.spec
    labels = (
        [built.columns] * spec.is_panel
        + [spec.index]
        + [None if spec.is_panel else built.columns] * len(spec.row_shape)
    )
    if dims is None:
        if all(index is None or isinstance(index, pd.RangeIndex) for index in labels):
            return None
        roles = (
            ["series"] * spec.is_panel
            + ["time"]
            + [f"component{i or ''}" for i in range(len(spec.row_shape))]
        )
        dims = [f"{model.name_for(name)}_{role}" for role in roles]
    elif built.turned and (
        _is_time(dims[0], model) or _length(model, dims[0]) == built.n_rows != built.n_series
    ):
        dims = [dims[1], dims[0], *dims[2:]]
    if len(dims) != len(labels):
        raise ValueError(
            f"`dims` has {len(dims)} names, but {name} has {len(labels)} axes. Give one name an axis."
        )
    for dim, index in zip(dims, labels, strict=True):
        if dim not in model.dim_lengths and index is not None:
            model.add_coord(dim, storable(index))
    return tuple(dims)


def _length(model: pm.Model, dim: str) -> int:
    return len(model.coords.get(dim) or ())


def storable(index: pd.Index) -> pd.Index:
    """Labels in a form that netCDF can hold: periods as their starts, and times on the local clock."""
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        local = index.tz_localize(None)
        return local if local.is_unique else index.tz_convert(None)
    return index


def _add_seed(model: pm.Model, name: str, built: Built, dims: tuple[str, ...] | None) -> Variable:
    """One seed a series. A long series that cannot be twisted has one for each stretch of time instead."""
    spec, shape, seed_dims = built.spec, (), None
    if spec.is_panel:
        shape, seed_dims = (built.n_series,), dims and dims[:1]
    elif built.n_rows >= _LONG_SERIES and [method.lattice for method in spec.methods()] == [True]:
        shape = (_SEED_BLOCKS,)
    for variable in set(ancestors(built.values)).intersection(model.free_RVs):
        variable.tag.feeds_filter = getattr(variable.tag, "feeds_filter", "") or "series"
        if spec.is_panel:
            variable.tag.feeds_filter = "panel"
    rng = pt.random.shared_rng(seed=None)
    _, seed = SeedRV()(0.0, 1.0, size=shape or None, rng=rng, dtype="float64", return_next_rng=True)
    return model.register_rv(seed, f"{name}_seed", dims=seed_dims, default_transform=None)

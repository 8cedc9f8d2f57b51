"""`StateSpace`, the general distribution."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from types import MethodType
from typing import Any, ClassVar

import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import convert_dims, convert_shape
from pymc.printing import str_for_dist
from pytensor.graph.basic import Variable

from pmc_smc.data.dates import as_dates, describe_row, storable
from pmc_smc.data.dims import Dims, is_time
from pmc_smc.filters.choice import FilterOptions
from pmc_smc.filters.spec import Spec
from pmc_smc.machine.particles.job import Noise
from pmc_smc.model.graphs import Functions
from pmc_smc.variables.build import Built, build
from pmc_smc.variables.ops import NO_SEED, SeedRV, StateSpaceRV
from pmc_smc.variables.request import Definition, Request

_OPTIONAL_FUNCTIONS = ("proposal", "lookahead", "derived")
_OPTIONS = tuple(field.name for field in fields(FilterOptions))
_REQUESTS = tuple(
    field.name for field in fields(Request) if field.name not in ("name", "shape", "names_filter")
)
_LONG_SERIES, _SEED_BLOCKS = 2_000, 16


def _general_model(
    *, initial: Any, transition: Callable[..., Any], observation: Callable[..., Any]
) -> Definition:
    return Definition(Functions(initial, transition, observation))


class StateSpace:
    """A state-space model, as the distribution of its observations.

    `initial` is x_0, at `t0`. For t = 1..T the state moves, then y_t is observed.
    Each function takes the state first. Further arguments are matched by name: the keys of
    `covariates`, `t`, `time`, `dt`, `y_past`, and in a panel `series`. They may close over any model
    variable.

    Parameters
    ----------
    name
        The variable's name. A particle filter adds the free variable `<name>_seed`.
    initial
        A number, a random expression, a vector, or a dict of those for named states. Or a function
        of `series`, `time` and covariates, which it reads at `t0`.
    transition
        Gives the next state, as any random expression. It needs no density.
    observation
        Gives anything that `pm.logp` accepts, or a list or dict of independent parts.
    observed
        Data as (time,), (time, component), (series, time) or (series, time, component). NaN is missing.
    covariates
        A dict or DataFrame of arrays, `pm.Data` or expressions. Row t serves the move into x_t and y_t.
        A `Forcing` has times of its own.
    presample
        The k rows before the first, oldest first, laid out like `observed`. `y_past` then holds the last k
        observations, newest first. Simulation and forecasts feed their draws back, and a missing one is
        integrated over.
    times, t0
        Irregular times of the rows ("index" for the data's own, "rows" to ignore it), and the time of x_0,
        which is one usual gap before the first row by default. A row at `t0` observes x_0, and rows at one
        time are replicates. In a panel, each series may have its own.
    substeps, max_dt
        The moves between observations, or else the longest that one may be. `dt` is the length of one.
    accumulate
        States that restart from zero after each observation time.
    derived
        Takes the arguments that `observation` does, and gives a dict of quantities. Each becomes
        `<name>_<key>`, beside `<name>_state`, in smoothed states and forecasts.
    proposal, lookahead
        Functions of the state and the coming observation `y`, for the guided and auxiliary filters.
    filter
        "auto", "bootstrap", "adapted", "twisted", "hedged", "tilted", "defensive", "surviving",
        "linearised", "conditioned", "guided", "auxiliary", "marginal", "marginal-twisted", "marginal-hedged",
        "counted" or "exact". "auto" integrates out every state that it can.
    n_particles
        None tunes it in warm-up. A number keeps particles, even where all states could be integrated out.
    resampling
        "systematic", "stratified", "multinomial" or "residual".
    ess_threshold
        Resample when the ESS is below this share of the particles: 0 is never, 1 always.
    noise
        "auto", "independent", "antithetic", or "lattice" for sorted particles.
    dims, shape, steps, size
        Labels and lengths, as for PyMC's own time series.
    """

    default_filter = "auto"
    _define: ClassVar[Callable[..., Definition]] = staticmethod(_general_model)  # Named models replace this.

    def __new__(
        cls, name: str, *args: Any, observed: Any = None, dims: Any = None, **kwargs: Any
    ) -> Variable:
        model = pm.modelcontext(None)
        if not isinstance(name, str):
            raise TypeError(
                f"The first argument of {cls.__name__} is its name. Use `.dist()` for an unnamed one."
            )
        if (dims := convert_dims(dims)) is not None:
            kwargs.setdefault("shape", tuple(model.dim_lengths.get(dim) for dim in dims))
            kwargs["axes"] = Dims.named(dims, model)
        built = cls._build(name, *args, observed=observed, **kwargs)
        dims = _labelled_dims(model, name, dims, built)
        seed = _add_seed(model, name, built, dims) if built.spec.has_seed else NO_SEED
        rv = StateSpaceRV.build(built.spec, cls.__name__, seed, built.lengths, *built.values)
        rv.str_repr = MethodType(str_for_dist, rv)
        return model.register_rv(rv, name, observed=built.observed, dims=dims)

    @classmethod
    def dist(cls, *args: Any, **kwargs: Any) -> Variable:
        """The unnamed distribution, for `pm.draw`. It has a `pm.logp` where an exact filter exists."""
        if "observed" in kwargs:
            raise TypeError(
                f"{cls.__name__}.dist() takes no `observed`. Give a name in a model, or use pm.logp."
            )
        built = cls._build("The series", *args, **kwargs)
        return StateSpaceRV.build(built.spec, cls.__name__, NO_SEED, built.lengths, *built.values)

    @classmethod
    def _build(cls, name: str, *args: Any, shape: Any = None, **kwargs: Any) -> Built:
        def taken(names: Sequence[str]) -> dict[str, Any]:
            return {name: kwargs.pop(name) for name in names if name in kwargs}

        names_filter = "filter" in kwargs
        kwargs.setdefault("filter", cls.default_filter)
        options = FilterOptions(**taken(_OPTIONS))
        shape = shape if shape is None or isinstance(shape, tuple) else tuple(convert_shape(shape))
        request, functions = (
            Request(name, shape=shape, names_filter=names_filter, **taken(_REQUESTS)),
            taken(_OPTIONAL_FUNCTIONS),
        )
        try:
            (signature := inspect.signature(cls._define)).bind(*args, **kwargs)
        except TypeError as error:
            known = [*signature.parameters, *_OPTIONAL_FUNCTIONS, *_OPTIONS, *_REQUESTS, "shape", "dims"]
            keywords = ", ".join(keyword for keyword in known if keyword != "axes")
            raise TypeError(f"{cls.__name__}: {error}. It takes {keywords}.") from None
        definition = cls._define(*args, **kwargs)
        return build(
            replace(definition, functions=replace(definition.functions, **functions)), options, request
        )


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
        dims = [f"{model.name_for(name)}_{role}" for role in axis_roles(spec)]
    elif built.turned and len(dims) > 1 and _holds_the_rows(dims[not spec.is_panel], model, built):
        dims = [dims[1], dims[0], *dims[2:]]
    if len(dims) != len(labels):
        raise ValueError(
            f"`dims` has {len(dims)} names, but {name} has {len(labels)} axes. Give one name an axis."
        )
    for dim, index in zip(dims, labels, strict=True):
        if index is not None and (coords := model.coords.get(dim)) is not None:
            _require_same_order(dim, coords, index)
            _require_same_dates(dim, pd.Index(coords), index)
    for dim, index in zip(dims, labels, strict=True):
        if dim not in model.dim_lengths and index is not None:
            model.add_coord(dim, storable(index))
    return tuple(dims)


def axis_roles(spec: Spec) -> list[str]:
    """A plain name for each axis of the observations."""
    components = [f"component{i or ''}" for i in range(len(spec.row_shape))]
    return ["series"] * spec.is_panel + ["time", *components]


def _holds_the_rows(dim: str, model: pm.Model, built: Built) -> bool:
    return is_time(dim, model) or len(model.coords.get(dim) or ()) == built.n_rows != built.n_series


def _require_same_order(dim: str, coords: Sequence[Any], index: pd.Index) -> None:
    """Parameters along `dim` meet the data by position, so labels in another order would cross them."""
    if set(coords) == set(index) and list(coords) != list(index):
        raise ValueError(
            f"`observed` has the labels of dim {dim!r} in another order. Put them in the model's order, "
            f"as observed[list(model.coords[{dim!r}])] does for a DataFrame's columns."
        )


def _require_same_dates(dim: str, coords: pd.Index, index: pd.Index) -> None:
    """The results carry the dimension's labels, which would then misdate them."""
    ours, theirs = as_dates(coords), as_dates(index)
    if ours is None or theirs is None or len(ours) != len(theirs) or isinstance(index, pd.PeriodIndex):
        return
    if (differs := storable(ours) != storable(theirs)).any():
        row = int(differs.argmax())
        raise ValueError(
            f"`observed` has {describe_row(row, index)} where dim {dim!r} has {describe_row(row, coords)}. "
            "Give the dim the data's dates, or pass .to_numpy() to match the rows by position."
        )


def _add_seed(model: pm.Model, name: str, built: Built, dims: tuple[str, ...] | None) -> Variable:
    """One seed a series. A long series has one for each stretch of time, for correlated PMH."""
    spec, seed_dims = built.spec, None
    shape: tuple[int, ...] = ()
    if spec.is_panel:
        shape, seed_dims = (built.n_series,), dims and dims[:1]
    elif built.n_rows >= _LONG_SERIES and spec.methods()[0].noise is not Noise.INDEPENDENT:
        shape = (_SEED_BLOCKS + 1,)
    rng = pt.random.shared_rng(seed=None)
    _, seed = SeedRV()(0.0, 1.0, size=shape or None, rng=rng, dtype="float64", return_next_rng=True)
    return model.register_rv(seed, f"{name}_seed", dims=seed_dims, default_transform=None)

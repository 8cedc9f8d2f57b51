"""Lower a model's graphs to its `Description`."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from pymc.pytensorf import find_rng_nodes
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.type import TensorType

from pmc_smc.model.binding import Binding
from pmc_smc.model.description import (
    INTERVAL,
    RESTARTS,
    STEP_START,
    TIME,
    Description,
    RandomMap,
    StateLayout,
    lag_leaves,
    leaves,
    observed_leaves,
)
from pmc_smc.model.graphs import AT_ROWS, PAST, Graphs, shape_of
from pmc_smc.model.lowering.array_ops import MAX_ENTRIES
from pmc_smc.model.lowering.lower import StrayDraw
from pmc_smc.model.lowering.scalar_ops import Unsupported
from pmc_smc.model.move_density import move_density
from pmc_smc.model.observation import GeneralDraw, lower_observation
from pmc_smc.model.parameters import Cut, Input, cut_parameters
from pmc_smc.model.past.reach import require_enough_lags
from pmc_smc.symbolic.expr import Expr, Source, total, truth, walk, where
from pmc_smc.symbolic.faults import Invalid
from pmc_smc.symbolic.matrices import as_array

_FUNCTIONS = ("initial", "transition", "observation", "proposal", "lookahead", "derived")
_PASS_NAN_ON = {"add", "subtract", "multiply", "divide", "negative", "exp", "draw_poisson", "draw_binomial"}


@dataclass(frozen=True)
class Setting:
    """What the compiler needs to know besides the graphs."""

    covariates: Mapping[str, Input]
    n_series: int
    broadcast: bool  # The expressions are written for all series at once, along their first axis.
    even_interval: float | None
    substeps: int
    accumulate: Collection[Any]
    is_model_variable: Callable[[Variable], bool]


def describe(graphs: Graphs, setting: Setting) -> tuple[Description, list[Variable]]:
    """The description, and the expressions of model variables that are its parameters."""
    if setting.broadcast and setting.n_series > MAX_ENTRIES:
        raise ValueError(
            f"Parameters broadcast over {setting.n_series:,} series, past the limit of {MAX_ENTRIES:,}. "
            "Index them in the functions instead, as in lambda x, series: phi[series] * x."
        )
    if PAST in graphs.arguments and PAST not in setting.covariates:
        require_enough_lags(graphs, setting.broadcast)
    graphs, cuts = _without_model_variables(graphs, setting)
    parameters = _number_parameters(cuts)
    shapes = tuple(() if setting.broadcast else state.type.shape for state in graphs.states)
    layout = StateLayout(graphs.state_names, shapes, tuple(state.dtype == "int64" for state in graphs.states))
    observation_shape = () if setting.broadcast else graphs.observation_shape
    observed = observed_leaves(math.prod(observation_shape))[0].reshape(observation_shape)
    binding = _bind(graphs, setting, layout, observed).given(
        {
            cut.stand_in: leaves(Source.PARAMETER, cut.shape, parameter.column)
            for cut, parameter in zip(cuts, parameters, strict=True)
        }
    )
    restarted = _restarted_accumulators(setting, layout)

    with _blaming("initial"):
        initial, diffuse = _start(graphs.initial, binding)
    with _blaming("transition"):
        transition = _valid(binding.random_map(graphs.transition, shapes)).given(restarted)
    with _blaming("observation"):
        if set(find_rng_nodes(graphs.transition)) & set(find_rng_nodes(graphs.observation)):
            raise ValueError(
                "it shares a draw with `transition`. Give each its own, or make that draw a state"
            )
        observation = lower_observation(graphs.observation, binding, observed.size)
        if transition.probabilities is not None:
            _require_entry_for(len(transition.probabilities) - 1, graphs, binding, observed.size)
    proposal = log_proposal = lookahead = None
    if graphs.proposal:
        with _blaming("proposal"):
            proposal = _valid(binding.random_map(graphs.proposal, shapes)).given(restarted)
            log_proposal = move_density(graphs.proposal, binding, layout, restarted)
    if graphs.lookahead:
        with _blaming("lookahead"):
            lookahead = _lookahead(graphs.lookahead[0], binding, observed)
    with _blaming("derived"):
        quantities, quantity_layout = _quantities(graphs, binding)

    description = Description(
        layout=layout,
        parameters=parameters,
        covariates=dict(setting.covariates),
        initial=initial,
        transition=transition,
        log_observation=observation.log_density,
        observation_shape=observation_shape,
        observation=observation.sampler,
        draw_observation=GeneralDraw(graphs.observation, binding),
        counted=observation.counted,
        inseparable=observation.inseparable,
        proposal=proposal,
        log_proposal=log_proposal,
        lookahead=lookahead,
        derive_log_transition=partial(move_density, graphs.transition, binding, layout, restarted),
        quantities=quantities,
        quantity_layout=quantity_layout,
        diffuse=diffuse,
    )
    return description, [cut.value for cut in cuts]


def _quantities(graphs: Graphs, binding: Binding) -> tuple[RandomMap | None, StateLayout]:
    shapes = tuple(map(shape_of, graphs.derived))
    if binding.n_broadcast:
        if not set(shapes) <= {(), (binding.n_broadcast,)}:
            raise ValueError(
                "each quantity must be one value a series, as parameters are broadcast. Use more keys"
            )
        shapes = ((),) * len(shapes)
    integer = tuple("float" not in quantity.dtype for quantity in graphs.derived)
    return binding.random_map(graphs.derived) if shapes else None, StateLayout(
        graphs.derived_names, shapes, integer
    )


def _start(initial: list[Variable], binding: Binding) -> tuple[RandomMap, tuple[int, ...]]:
    """x_0 with zero in place of each `pm.Flat`, and which states those are."""
    marks: dict[Variable, np.ndarray] = {}
    for draw in ancestors(initial):
        if draw.owner and isinstance(draw.owner.op, pm.Flat.rv_type) and isinstance(draw.type, TensorType):
            shape = () if binding.n_broadcast else shape_of(draw)
            marks[draw] = leaves(Source.OTHER, shape, sum(known.size for known in marks.values()))
    start = _valid(binding.given(marks).random_map(initial))
    flat = {i: value for i, value in enumerate(start.values) if Source.OTHER in value.sources}
    if len(set(flat.values())) < len(flat) or any(value.op != "leaf" for value in flat.values()):
        raise ValueError("a pm.Flat.dist() must be the whole start of one state. Give each state its own")
    return start.given(dict.fromkeys(flat.values(), 0)), tuple(flat)


@contextmanager
def _blaming(argument: str) -> Iterator[None]:
    try:
        yield
    except StrayDraw:
        raise ValueError(
            f"`{argument}` has a draw as a parameter, so no density. Make that draw a state."
        ) from None
    except Unsupported as error:
        raise NotImplementedError(
            f"`{argument}` uses {error}, which cannot be compiled for each particle. Write it with "
            "elementwise functions, indexing, sums and small matrix products; pass values over time in "
            "`covariates`."
        ) from None
    except (ValueError, IndexError) as error:
        raise ValueError(f"`{argument}` cannot be used: {error}.") from error


def _without_model_variables(graphs: Graphs, setting: Setting) -> tuple[Graphs, list[Cut]]:
    outputs, cuts = cut_parameters(
        [output for name in _FUNCTIONS for output in getattr(graphs, name)],
        [*graphs.states, *graphs.arguments.values()],
        setting.is_model_variable,
        graphs.arguments["series"],
        setting.n_series,
        setting.broadcast,
    )
    remaining = iter(outputs)
    regrouped: dict[str, Any] = {
        name: [next(remaining) for _ in getattr(graphs, name)] for name in _FUNCTIONS
    }
    return replace(graphs, **regrouped), cuts


def _number_parameters(cuts: list[Cut]) -> tuple[Input, ...]:
    parameters, column = [], 0
    for cut in cuts:
        if (size := math.prod(cut.shape)) > MAX_ENTRIES:
            raise ValueError(
                f"The functions use a variable of shape {cut.shape}, past the limit of {MAX_ENTRIES:,} "
                "entries. Pass values over time in `covariates`."
            )
        parameters.append(Input(cut.shape, cut.per_series, column))
        column += size
    return tuple(parameters)


def _bind(graphs: Graphs, setting: Setting, layout: StateLayout, observed: np.ndarray) -> Binding:
    named = {"t": as_array(TIME), "dt": as_array(setting.even_interval or INTERVAL), "y": observed}
    if f"time{AT_ROWS}" in graphs.arguments:
        named |= {"time": as_array(STEP_START), f"time{AT_ROWS}": as_array(TIME)}
    if PAST in graphs.arguments and PAST not in setting.covariates:
        shape = graphs.arguments[PAST].type.shape
        named[PAST] = lag_leaves(shape[0], math.prod(shape[1:])).reshape(shape)
    for name, covariate in setting.covariates.items():
        named[name] = leaves(Source.COVARIATE, covariate.shape, covariate.column)
    values = {graphs.arguments[name]: value for name, value in named.items()}
    values.update(zip(graphs.states, layout.split(leaves(Source.STATE, layout.size)), strict=True))
    return Binding(setting.n_series * setting.broadcast, values)


def _restarted_accumulators(setting: Setting, layout: StateLayout) -> dict[Expr, Expr]:
    """What a move reads in place of each accumulator: zero on the first sub-step after an observation."""
    states = leaves(Source.STATE, layout.size)
    known: dict[Any, np.ndarray] = dict(enumerate(states[:, None]))
    if layout.names:
        known = dict(zip(layout.names, layout.split(states), strict=True))
    for key in setting.accumulate:
        if key not in known:
            raise ValueError(
                f"`accumulate` names {key!r}, but the states are {list(known)}. Name one of those."
            )
    restart = truth(RESTARTS) if setting.substeps > 1 else 1
    return {state: where(restart, 0, state) for key in setting.accumulate for state in known[key].flat}


def _valid(random: RandomMap) -> RandomMap:
    """Refuse a map that would give every particle zero weight, whatever the model's variables are."""
    reached = walk(random.values, lambda node: node.args if node.op in _PASS_NAN_ON else ())
    for value in (node.value for node in reached if node.op == "constant" and math.isnan(node.value)):
        if isinstance(value, Invalid):
            raise ValueError(f"it {value.fault.problem}, an invalid parameter. {value.fault.cure}")
        raise ValueError("it holds NaN or an invalid parameter. Give finite numbers, and no negative scale")
    return random


def _require_entry_for(state: int, graphs: Graphs, binding: Binding, size: int) -> None:
    """At run time an index past the end of a table would only give that state zero weight."""
    (placeholder,) = graphs.states
    fixed = binding.given({placeholder: np.full(binding.own[placeholder].shape, state)})
    try:
        lower_observation(graphs.observation, fixed, size)
    except IndexError as error:
        raise ValueError(
            f"it has nothing for state {state} ({error}). Give one entry for each state"
        ) from None


def _lookahead(result: Variable, binding: Binding, observed: np.ndarray) -> Expr:
    """A log weight, or a distribution that is scored at the coming observation."""
    if find_rng_nodes([result]):
        return total(binding.log_density(result, observed))
    return total(binding.lower([result])[0].flat)

"""Markov jump processes, simulated exactly by Gillespie's (1977) direct method.

The wait for the next event is exponential with the sum of the rates, and the event is a reaction chosen in
proportion to its rate. The particles of a block of lanes each take one event at a time, until the last has
used up its interval. Their random numbers come from a stream that is keyed by one supplied uniform.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pmc_smc.machine.simd.maths import next_uniform, open_stream
from pmc_smc.model.graphs import as_tensor, shape_of
from pmc_smc.model.lowering.array_ops import WHOLE_ARRAY
from pmc_smc.model.processes.compartments import read_rates, require_not_negative, rows_of
from pmc_smc.symbolic.expr import Expr, equal, every, log, where
from pmc_smc.symbolic.faults import KEEP_IN_RANGE, Fault, checked
from pmc_smc.symbolic.loops import carried, loop
from pmc_smc.symbolic.matrices import as_array

_BAD_RATE = Fault("calls gillespie with a rate or `dt` that is negative or not finite", KEEP_IN_RANGE)


def gillespie(
    x: Any, rates: Callable[[Any], Any], changes: Any, dt: Any, *, max_events: int = 1_000_000
) -> Any:
    """A draw of the state of a Markov jump process after `dt`, with no error from a time step.

    Parameters
    ----------
    x
        The state now: a scalar, an array or a dict of those.
    rates
        A function of the state that gives a vector: the rate of each reaction. Whatever else it uses, such
        as a covariate or a draw, is held through `dt`.
    changes
        What each reaction adds to the state: a row for each, or a dict for each if `x` is a dict.
    max_events
        A particle that has more events than this within `dt` has exploded, and its draw is invalid.
    """
    if not isinstance(x, Mapping):
        named = [{"x": row} for row in rows_of(changes)]
        return gillespie({"x": x}, lambda now: rates(now["x"]), named, dt, max_events=max_events)["x"]
    if not (isinstance(max_events, int | np.integer) and max_events > 0):
        raise ValueError(f"max_events={max_events!r} is not a count. Give a positive integer.")
    require_not_negative(dt := as_tensor(dt), "`dt` of gillespie")
    states = {name: as_tensor(value) for name, value in x.items()}
    steps = _read_changes(changes, states)
    ends = np.cumsum([0, *(math.prod(shape_of(state)) for state in states.values())])

    def split(flat: Variable) -> dict[Any, Variable]:
        return {
            name: flat[first:last]
            .reshape(shape_of(state))
            .astype(np.result_type(state.dtype, steps[name].dtype, int))
            for (name, state), first, last in zip(states.items(), ends, ends[1:], strict=False)
        }

    start = pt.concatenate([state.ravel() for state in states.values()]).astype("float64")
    key = pm.Uniform.dist()
    now = _BetweenEvents()(pt.specify_shape(start, ends[-1]), key)
    hazards = read_rates(rates(split(now)), "gillespie")
    _require_sound(hazards, len(changes), now)
    table = pt.concatenate([step.reshape((len(changes), -1)) for step in steps.values()], axis=1)
    return split(_Jumps(int(max_events))(now.owner.inputs[0], key, dt, pt.stack(hazards), table))


def _read_changes(changes: Any, states: dict[Any, Variable]) -> dict[Any, Variable]:
    """For each state, its change in each reaction along a first axis."""
    is_list = isinstance(changes, Sequence) and all(isinstance(each, Mapping) for each in changes)
    if not (is_list and changes and set().union(*changes) <= set(states)):
        raise ValueError(
            f"`changes` must be a list with a dict for each reaction. Use keys among {list(states)}."
        )
    steps = {}
    for name, state in states.items():
        shape = shape_of(state)
        rows = [as_tensor(reaction.get(name, np.zeros(shape, int))) for reaction in changes]
        if wrong := [shape_of(row) for row in rows if shape_of(row) != shape]:
            raise ValueError(
                f"`changes` has a row of shape {wrong[0]} for a state of shape {shape}. Give one row for "
                "each reaction, shaped like the state. In a panel, index parameters by `series`."
            )
        steps[name] = pt.stack(rows)
    return steps


def _require_sound(hazards: list[Variable], n_reactions: int, now: Variable) -> None:
    if len(hazards) != n_reactions or any(hazard.ndim for hazard in hazards):
        raise ValueError(
            f"`rates` gives {len(hazards)} rates of shape {max(map(shape_of, hazards))}, and `changes` has "
            f"{n_reactions} reactions. Give one number for each. In a panel, index parameters by `series`."
        )
    for variable in ancestors(hazards, blockers=[now]):
        is_draw = variable.owner and isinstance(variable.owner.op, RNGConsumerOp | _Jumps)
        if is_draw and now in ancestors([variable]):
            raise ValueError("`rates` makes a draw that depends on its state. Draw before calling gillespie.")


class _Compiled(Op):
    """An Op that only this package's compiler can run. Its result is shaped like its first input."""

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [inputs[0].type()])

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple]:
        return [shapes[0]]

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        raise NotImplementedError("gillespie runs only inside a StateSpace. Draw from StateSpace.dist(...).")


class _BetweenEvents(_Compiled):
    """(start, key) -> the state that the rates are written in."""


class _Jumps(_Compiled):
    """(start, key, dt, rates, changes) -> the state after dt."""

    __props__ = ("max_events",)

    def __init__(self, max_events: int) -> None:
        self.max_events = max_events


def _simulate(
    op: _Jumps, start: np.ndarray, key: np.ndarray, dt: np.ndarray, rates: np.ndarray, changes: np.ndarray
) -> np.ndarray:
    if any(map(_is_negative, rates)):
        raise ValueError("a rate of gillespie is negative. Give zero or more, and put the sign in `changes`")
    *state, left, events, stream = values = carried("jumps", len(start) + 3)
    bounds = list(accumulate(rates))
    stream, for_wait = next_uniform(stream)
    stream, for_choice = next_uniform(stream)
    sound = every(rate >= 0 for rate in rates) & (bounds[-1] < np.inf)
    later = checked(sound, left + log(for_wait) / abs(bounds[-1]))
    fires, target, change = later > 0, for_choice * bounds[-1], changes[-1]
    for bound, row in zip(bounds[-2::-1], changes[-2::-1], strict=True):
        change = [where(target < bound, own, other) for own, other in zip(row, change, strict=True)]
    moved = [x + where(fires, step, 0) for x, step in zip(state, change, strict=True)]

    starts = [*start, checked(dt.item() >= 0, dt.item()), 0, open_stream(key.item())]
    *ends, left, _, _ = loop(
        values, starts, [*moved, later, events + 1, stream], fires & (events < op.max_events)
    )
    exploded = Fault(
        f"calls gillespie on a process that explodes, past the limit of {op.max_events:,} events in one step",
        "Bound its rates, or raise `max_events`",
    )
    return as_array([checked(equal(left, left), checked(left <= 0, x, exploded), _BAD_RATE) for x in ends])


def _is_negative(rate: Expr) -> bool:
    """By its form, if the states are positive."""

    def sign(factor: Expr) -> float:
        if factor.op in ("multiply", "divide", "trunc", "negative"):
            return math.prod(map(sign, factor.args)) * (-1 if factor.op == "negative" else 1)
        return np.sign(factor.value) if factor.op == "constant" else factor.op == "local"

    return sign(rate) < 0


WHOLE_ARRAY[_BetweenEvents] = lambda op, start, key: as_array(carried("jumps", len(start)))
WHOLE_ARRAY[_Jumps] = _simulate

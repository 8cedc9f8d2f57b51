"""Call the user's functions on symbolic arguments, to get the model as PyTensor graphs."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import explicit_graph_inputs

RESERVED_ARGUMENTS = ("t", "dt", "series", "y")
# Ends the name of what `observation` gets in place of an argument that varies within a row.
AT_ROWS = " at the row"
PAST = "y_past"


@dataclass(frozen=True)
class Functions:
    """A model as the user wrote it."""

    initial: Any
    transition: Callable[..., Any]
    observation: Callable[..., Any]
    proposal: Callable[..., Any] | None = None
    lookahead: Callable[..., Any] | None = None
    derived: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Graphs:
    """Placeholders, and the expressions in them. Lists hold one entry for each named state."""

    state_names: tuple[str, ...] | None
    observation_names: tuple[Any, ...] | None
    states: list[Variable]
    arguments: dict[str, Variable]
    initial: list[Variable]
    transition: list[Variable]
    observation: list[Variable]
    observation_shape: tuple[int, ...]
    proposal: list[Variable]
    lookahead: list[Variable]
    derived_names: tuple[str, ...]
    derived: list[Variable]


def evaluate_once(variable: Variable) -> np.ndarray:
    """The value of a small graph that does not depend on the values of its inputs, without compiling."""
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return variable.get_value()
    (folded,) = constant_fold([variable], raise_not_constant=False)
    if not isinstance(folded, Variable):
        return np.asarray(folded)
    inputs = {v: np.ones([n or 1 for n in v.type.shape], v.dtype) for v in explicit_graph_inputs(folded)}
    return folded.eval(inputs, mode="FAST_COMPILE")


def shape_of(variable: Variable) -> tuple[int, ...]:
    if None not in variable.type.shape:
        return variable.type.shape
    return tuple(int(length) for length in evaluate_once(as_tensor(variable).shape))


def as_tensor(value: Any) -> Variable:
    """Numbers, variables or nested lists of both."""
    if isinstance(value, Variable):
        return pt.as_tensor_variable(value, allow_xtensor_conversion=True)
    if isinstance(value, list | tuple) and holds_variables(value):
        return pt.stack([as_tensor(member) for member in value])
    return pt.constant(np.asarray(value) + 0)  # Python floats would become single precision.


def holds_variables(value: Any) -> bool:
    return (
        any(map(holds_variables, value)) if isinstance(value, list | tuple) else isinstance(value, Variable)
    )


def _tensor(value: Any, argument: str) -> Variable:
    try:
        return as_tensor(value)
    except TypeError, NotImplementedError, ValueError:
        raise TypeError(
            f"`{argument}` gave {value!r}, which is not a distribution or a number. "
            "Give an expression such as pm.Normal.dist(x, 1.0)."
        ) from None


def _wanted(
    argument: str, function: Any, n_positional: int, offered: Mapping[str, Variable]
) -> dict[str, Variable]:
    """The arguments that a function asks for by name."""
    if inspect.ismethod(function) and function == getattr(function.__self__, "dist", None):
        return {}  # Its own keywords are a distribution's, not ours.
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < n_positional:
        raise TypeError(
            f"`{argument}` must take the state as its first argument, even if it does not use it."
        )
    named: dict[str, Variable] = {}
    for parameter in parameters[n_positional:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            named.update(offered)
        elif parameter.name in offered:
            named[parameter.name] = offered[parameter.name]
        elif parameter.name == PAST and parameter.default is parameter.empty:
            raise ValueError(
                f"`{argument}` takes `y_past`, but there is no `presample`. Give the k rows before the "
                "first, oldest first, as in presample=y[:k], observed=y[k:]."
            )
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise TypeError(
                f"`{argument}` takes an argument '{parameter.name}', but only {list(offered)} are on offer. "
                f"Add it to `covariates`, or close over it if it is a model variable."
            )
    return named


def _call(argument: str, function: Any, positional: list[Any], offered: Mapping[str, Variable]) -> Any:
    if not _is_function(function):
        raise TypeError(
            f"`{argument}` must be a function of the state, such as lambda x: pm.Normal.dist(x, 1.0)."
        )
    named = _wanted(argument, function, len(positional), offered)
    try:
        return function(*positional, **named)
    except Exception as error:
        error.add_note(
            f"Raised by `{argument}`, which is called on a symbolic state. Write it with PyTensor "
            "operations and `.dist()` distributions: pt.switch in place of `if`, pt.exp in place of "
            "math.exp, and pt.as_tensor(table)[k] to index a list or a NumPy array."
        )
        raise


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, Variable | type)


def _components(result: Any, names: tuple[str, ...] | None, argument: str) -> list[Variable]:
    if isinstance(result, Mapping) != (names is not None) or (names and set(result) != set(names)):
        wanted = f"a dict with the keys {list(names)}" if names else "one expression, not a dict"
        found = f"keys {list(result)}" if isinstance(result, Mapping) else "no dict"
        raise ValueError(f"`{argument}` must return {wanted}, to match `initial`, but gave {found}.")
    return [_tensor(value, argument) for value in ([result[name] for name in names] if names else [result])]


def trace(functions: Functions, arguments: dict[str, Variable]) -> Graphs:
    """`arguments` are the placeholders that the functions may ask for by name."""
    start, placeholders = functions.initial, arguments
    arguments = {name: value for name, value in placeholders.items() if not name.endswith(AT_ROWS)}
    if _is_function(start):
        start = _call(
            "initial", start, [], {name: arguments[name] for name in arguments if name not in ("t", "dt")}
        )
    names = tuple(start) if isinstance(start, Mapping) else None
    if names == ():
        raise ValueError("`initial` is empty. Give at least one state.")
    initial = _components(start, names, "initial")

    # A state is an integer only if it starts as one and every move keeps it so.
    whole = ["float" not in component.dtype for component in initial]
    while True:
        states = [
            pt.tensor(dtype="int64" if integer else "float64", shape=shape_of(component))
            for component, integer in zip(initial, whole, strict=True)
        ]

        def called(argument: str, offered: Mapping[str, Variable], states: list[Variable] = states) -> Any:
            state = dict(zip(names, states, strict=True)) if names else states[0]
            return _call(argument, getattr(functions, argument), [state], offered)

        transition = _components(called("transition", arguments), names, "transition")
        kept = [
            integer and "float" not in moved.dtype for integer, moved in zip(whole, transition, strict=True)
        ]
        if kept == whole:
            break
        whole = kept

    at_rows = {name: placeholders.get(name + AT_ROWS, now) for name, now in arguments.items()}
    derived = {} if functions.derived is None else _quantities(called("derived", at_rows))
    result = called("observation", at_rows)
    observation_names = tuple(result) if isinstance(result, Mapping) else None
    several = isinstance(result, Mapping | list | tuple)
    parts = list(result.values()) if isinstance(result, Mapping) else list(result) if several else [result]
    observation = [_tensor(part, "observation") for part in parts]
    shapes = [shape_of(part) for part in observation]
    shape = (sum(int(np.prod(part)) for part in shapes),) if several else shapes[0]

    arguments = arguments | {"y": pt.tensor(dtype="float64", shape=shape)}
    proposal, lookahead = [], []
    if functions.proposal is not None:
        proposal = _components(called("proposal", arguments), names, "proposal")
    if functions.lookahead is not None:
        lookahead = [_tensor(called("lookahead", arguments), "lookahead")]
    return Graphs(
        names,
        observation_names,
        states,
        placeholders | arguments,
        initial,
        transition,
        observation,
        shape,
        proposal,
        lookahead,
        tuple(derived),
        list(derived.values()),
    )


def _quantities(result: Any) -> dict[str, Variable]:
    if not isinstance(result, Mapping):
        raise TypeError('`derived` must name its quantities. Return a dict, such as {"Rt": pt.exp(x)}.')
    for name in result:
        if (
            not isinstance(name, str)
            or name in ("state", "state_dim", "time", "series", "component")
            or "/" in name
        ):
            raise ValueError(
                f"`derived` has the key {name!r}, which cannot follow the variable's name in a trace. "
                "Use other text, with no slash."
            )
    return {name: _tensor(value, "derived") for name, value in result.items()}

"""The private names by which PyMC learns of a distribution or a step method. No other module uses them."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, ClassVar

from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size
from pymc.logprob.abstract import _logccdf, _logcdf, _logprob
from pymc.sampling import mcmc
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import WithSamplingState
from pytensor.graph.op import Op
from rich.progress import TextColumn
from rich.table import Column

# The functions behind `pm.logp` and its kin, which dispatch on a random variable's Op.
LOGP, LOGCDF, LOGCCDF = _logprob, _logcdf, _logccdf

# Each takes the class of a random variable's Op, and decorates a function.
register_logp = _logprob.register
register_resizing = _change_dist_size.register
register_support_point = _support_point.register


def print_as(op: Op, label: str) -> None:
    """Name a distribution in PyMC's text and LaTeX."""
    op.name, op._print_name = label, (label, f"\\operatorname{{{label}}}")


def locals_of(function: Callable[..., Any]) -> Mapping[str, Any]:
    """The variables of the outermost call of a PyMC function that is now running; empty if none is.

    PyMC tells neither a distribution what `pm.sample` was asked for, nor a step method what others it has.
    """
    code, frame, found = inspect.unwrap(function).__code__, inspect.currentframe(), dict[str, Any]()
    while frame := frame and frame.f_back:
        found = dict(frame.f_locals) if frame.f_code is code else found
    return found


def amend_traces(amend: Callable[[Any], Any]) -> None:
    """Pass what `pm.sample` returns through a function. A step method has no other way to add a group."""
    package = mcmc._sample_return

    @functools.wraps(package)
    def amended(*args: Any, **kwargs: Any) -> Any:
        return amend(package(*args, **kwargs))

    mcmc._sample_return = amended


def state_of(holder: WithSamplingState) -> dict[str, Any]:
    """The fields of a `sampling_state`, not copied. Of the frozen ones, which are settings, only numbers."""
    state = {}
    for field in fields(holder._state_class):
        value = getattr(holder, field.name, None)
        is_setting = field.metadata.get("frozen") and not isinstance(value, int | float)
        if not is_setting and field.name != "_tuned_stats":  # That is a log, which grows with each draw.
            state[field.name] = state_of(value) if isinstance(value, WithSamplingState) else value
    return state


def restore_state(holder: WithSamplingState, state: Mapping[str, Any]) -> None:
    for name in state.keys() & {field.name for field in fields(holder._state_class)}:
        if isinstance(part := getattr(holder, name, None), WithSamplingState):
            restore_state(part, state[name])
        else:
            setattr(holder, name, copy.deepcopy(state[name]))


class Step(BlockedStep):
    """A step method that names the class of its state, and the stats for the progress bar."""

    state_class: ClassVar[type[StepMethodState]]
    shown_stats: ClassVar[dict[str, tuple[str, str]]]  # Each one's header and format.

    def __init_subclass__(cls) -> None:
        cls._state_class = cls.state_class

    @classmethod
    def _progressbar_config(cls, n_chains: int = 1) -> tuple[list[TextColumn], dict[str, list]]:
        columns = [
            TextColumn(f"{{task.fields[{stat}]:{form}}}", table_column=Column(header, ratio=1))
            for stat, (header, form) in cls.shown_stats.items()
        ]
        return columns, {stat: [0] * n_chains for stat in cls.shown_stats}

    @classmethod
    def _make_progressbar_update_functions(cls) -> tuple[Any, ...]:
        return (lambda stats: {name: value for name, value in stats.items() if name in cls.shown_stats},)

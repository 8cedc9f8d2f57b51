"""The private names by which PyMC learns of a distribution or a step method. No other module uses them."""

from typing import Any, ClassVar

from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size
from pymc.logprob.abstract import _logccdf, _logcdf, _logprob
from pymc.step_methods.compound import BlockedStep, StepMethodState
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

"""A program: the routines of one filter for one model, with loop invariants moved out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import groupby
from typing import Any

from pmc_smc.machine.moments.plan import ROUTINES, Plan
from pmc_smc.machine.simd.routine import Loop, Routine, compile_routines
from pmc_smc.symbolic.expr import BOOLEAN, Expr, Source, leaf, substitute, truth, walk

SOLVER_ROUTINES = ("guess", "expand", "backward", "forward", "spread", "widen")

# Rough nanoseconds a value, for choosing between filters without looking at a clock.
_COSTS = {"leaf": 0.0, "constant": 0.0, "divide": 0.4, "sqrt": 0.7, "gammaln": 6.0, "power": 4.0}
_COSTS |= {"draw_poisson": 14.0, "draw_binomial": 18.0, "normal_quantile": 2.2}
_COSTS |= dict.fromkeys(("floor_divide", "remainder", "look_up"), 1.0)
_COSTS |= {"loop": 500.0, "expm": 100.0, "part": 0.0, "local": 0.0}  # A loop's length is a guess.
_COSTS |= dict.fromkeys(("exp", "expm1", "log", "log1p", "expit", "log_expit"), 1.6)
_CHEAP = {"add", "subtract", "multiply", "negative", "absolute", "where", "correlated", "rarely", *BOOLEAN}
_CHEAP |= {"maximum", "minimum", "floor", "ceil", "trunc", "rint"}


class Steering(IntEnum):
    """How the values of the routine `look` steer resampling."""

    DIRECT = 0  # They are log weights.
    DEFENSIVE = 1  # Likewise for half of the offspring. The others ignore them.
    STRATA = 2  # They number strata, each of which keeps a share of the offspring.


def _library(name: str) -> int:
    """Routines are compiled in three parts, so that filters share what they have in common."""
    is_solvers = name in (*SOLVER_ROUTINES, *ROUTINES) or name.startswith("sensor")
    return 0 if is_solvers else 1 if name == "finish" else 2


def operation_cost(values: Iterable[Expr]) -> float:
    """Rough nanoseconds for each lane."""

    def usual(node: Expr) -> tuple[Expr, ...]:
        return () if node.op == "loop" else node.args[:2] if node.op == "rarely" else node.args

    return sum(_COSTS.get(node.op, 0.08 if node.op in _CHEAP else 15.0) for node in walk(values, usual))


@dataclass(frozen=True)
class Program:
    """`routines` are named as in `job.py`. They read `n_parameters` and `n_data` raw columns."""

    routines: Mapping[str, Routine]
    n_parameters: int
    n_data: int
    n_states: int
    look_range: float = float("inf")
    steering: Steering = Steering.DIRECT
    logged_states: tuple[int, ...] = field(default=())  # States that the particles hold as logarithms.
    moments: Plan | None = None  # Set if the moment filter fits its twist.

    def __getstate__(self) -> dict[str, Any]:
        # Addresses mean nothing in another process.
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def hoisted(self) -> dict[str, Routine]:
        """The routines, with terms in parameters alone moved to `setup`, and in data alone to `tabulate`."""
        first_free = {Source.PARAMETER: self.n_parameters, Source.DATA: self.n_data}
        moved: dict[Source, dict[Expr, Expr]] = {source: {} for source in first_free}
        replacements = {}

        def invariant(node: Expr) -> bool:
            return len(node.sources) == 1 and node.sources <= first_free.keys() and node.op != "leaf"

        # The solver's come first, so that their columns do not depend on the other routines.
        names = sorted(self.routines, key=_library)
        roots = [value for name in names for value in self.routines[name].assignments.values()]
        for node in filter(invariant, walk(roots, lambda node: () if invariant(node) else node.args)):
            (source,) = node.sources
            column = leaf(source, first_free[source] + len(moved[source]))
            moved[source][column] = node
            replacements[node] = truth(column) if node.op in BOOLEAN else column
        routines = {
            "setup": Routine(Loop.FORWARDS, moved[Source.PARAMETER]),
            "tabulate": Routine(Loop.STEPS, moved[Source.DATA]),
        }
        for name, routine in self.routines.items():
            values = substitute(routine.assignments.values(), replacements)
            routines[name] = Routine(routine.loop, dict(zip(routine.assignments, values, strict=True)))
        return routines

    @cached_property
    def addresses(self) -> dict[str, int]:
        """Filters that fit the same path share the code that finds it, which is most of theirs."""
        addresses: dict[str, int] = {}
        for _, names in groupby(sorted(self.hoisted, key=_library), _library):
            addresses |= compile_routines({name: self.hoisted[name] for name in names})
        return addresses

    @cached_property
    def _nodes(self) -> dict[str, list[Expr]]:
        return {
            name: list(walk([*routine.assignments, *routine.assignments.values()]))
            for name, routine in self.hoisted.items()
        }

    def columns(self, source: Source, *names: str) -> int:
        """How many columns of `source` the named routines touch; all routines if none is named."""
        nodes = (node for name in names or self._nodes for node in self._nodes.get(name, ()))
        return 1 + max((n.value[1] for n in nodes if n.op == "leaf" and n.value[0] == source), default=-1)

    def cost(self, name: str) -> float:
        """Rough nanoseconds that a routine takes for each particle or step, in lanes."""
        return operation_cost(self.hoisted[name].assignments.values() if name in self.hoisted else ())

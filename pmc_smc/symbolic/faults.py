"""Invalid draws and indices: how they are marked, and how the cause is found again.

A check is `where(condition, value, NaN)`, or -inf in a log density, so a filter pays one comparison for it.
The NaN is an `Invalid`, which remembers the reason. `trace_faults` turns the checks into one more
expression, which numbers the first that failed on the way to a result. A check that failed in a branch
that was not taken does not count. One whose NaN a comparison has swallowed does.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pmc_smc.symbolic.expr import ZERO, Expr, Source, Value, apply, as_expr, equal, walk, where

KEEP_IN_RANGE = "Keep it in range for every state that can occur, as pt.maximum(x, 0) or a log scale does"


@dataclass(frozen=True)
class Fault:
    problem: str  # Follows the name of one of the model's functions.
    cure: str
    is_slip: bool = False  # A mistake in the model whatever the parameters, unlike a negative scale.


class Invalid(float):
    """The NaN or -inf that a failed check gives."""

    fault: Fault

    def __repr__(self) -> str:
        return f"Invalid({float(self)}, {self.fault})"


def invalid(fault: Fault, value: float = np.nan) -> Expr:
    marked = Invalid(value)
    marked.fault = fault
    return Expr("constant", (), marked)


def checked(condition: Expr, value: Value, fault: Fault | None = None) -> Expr:
    return where(condition, value, invalid(fault) if fault else np.nan)


def out_of_range(law: str, what: str) -> Fault:
    return Fault(f"has {'an' if law[0] in 'AEIO' else 'a'} {law} draw whose {what}", KEEP_IN_RANGE)


_RATE = out_of_range("Poisson", "rate is negative or not finite")
_PROBABILITY = out_of_range("Binomial", "probability is not between 0 and 1")
_SIZE = out_of_range("Binomial or Multinomial", "size n is negative or not finite")
FRACTIONAL_SIZE = Fault(
    "has a Binomial or Multinomial draw whose size n is not a whole number",
    "Round it with pt.round, in `initial` if the fraction starts there",
    is_slip=True,
)

# Counts check their own arguments as they are drawn. These say what fails there.
_FAILURES: dict[str, Callable[..., dict[Fault, Expr]]] = {
    "draw_poisson": lambda u, rate: {_RATE: ~((rate >= 0) & (rate < np.inf))},
    "draw_binomial": lambda u, n, p: {
        _SIZE: ~((n >= 0) & (n < np.inf)),
        FRACTIONAL_SIZE: n > apply("floor", n),
        _PROBABILITY: ~((p >= 0) & (p <= 1)),
    },
}


@dataclass(frozen=True)
class Faults:
    number: Expr  # Zero if all is well, and else one more than a position in `kinds`.
    kinds: tuple[Fault, ...]
    sources: tuple[frozenset[Source], ...]  # For each kind, the leaves that decide whether it occurs.


def trace_faults(results: Iterable[Expr], counts: Callable[[Expr], bool] = lambda _: True) -> Faults:
    """The first fault on the way to any of `results`, among the checks whose condition `counts`."""
    results, numbers = list(results), dict[Expr, Expr]()
    sources: dict[Fault, frozenset[Source]] = {}

    def number_of(fault: Fault, condition: Expr) -> Expr:
        if condition is ZERO or not counts(condition):
            return ZERO
        sources[fault] = sources.get(fault, frozenset()) | condition.sources
        return as_expr(1 + list(sources).index(fault))

    for node in walk(results):
        inner = [numbers[arg] for arg in node.args]
        if Source.LOCAL in node.sources:  # A loop checks its own body.
            numbers[node] = _first(inner)
            continue
        if node.op == "where" and isinstance(marked := node.args[2].value, Invalid):
            inner[2] = number_of(marked.fault, ~node.args[0])
        if isinstance(node.value, Invalid):
            inner = [number_of(node.value.fault, as_expr(1))]
        elif node.op == "where":
            inner = [inner[0], where(node.args[0], *inner[1:])]
        elif node.op == "rarely":
            inner = [inner[0], where(node.args[0], inner[2], inner[1])]
        elif node.op in _FAILURES:
            failures = _FAILURES[node.op](*node.args).items()
            inner += [where(failed, number_of(fault, failed), 0) for fault, failed in failures]
            if node.op == "draw_binomial":  # With no trials, the probability does not matter.
                inner = [where(equal(node.args[1], 0), inner[1], _first(inner))]
        numbers[node] = _first(inner)
    return Faults(_first(numbers[result] for result in results), tuple(sources), tuple(sources.values()))


def _first(numbers: Iterable[Expr]) -> Expr:
    possible = [number for number in dict.fromkeys(numbers) if number is not ZERO]
    return reduce(lambda first, later: where(first, first, later), possible) if possible else ZERO

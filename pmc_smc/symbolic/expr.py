"""Scalar expressions: a shared graph of float, boolean and bit operations.

Equal expressions are one object, so a repeated term is computed once. Constants fold and a few
identities apply as the graph is built, which is what makes sparse matrices free.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import scipy.linalg
import scipy.special


class Source(IntEnum):
    """Where a leaf is read from: one value a run, one a time step, or one a particle."""

    PARAMETER = 0
    DATA = 1
    COVARIATE = 2
    TWIST = 3
    STATE = 4
    NORMAL = 5
    UNIFORM = 6
    WEIGHT = 7
    OTHER = 8
    LOCAL = 9  # Not read from memory: see `loops.py`.


PER_STEP = frozenset({Source.DATA, Source.COVARIATE, Source.TWIST})
PER_PARTICLE = frozenset(Source) - PER_STEP - {Source.PARAMETER}
NOISE = frozenset({Source.NORMAL, Source.UNIFORM})
BOOLEAN = frozenset({"true", "less", "less_equal", "equal", "logical_and", "logical_or", "logical_not"})

type Value = Expr | float

_interned: weakref.WeakValueDictionary[tuple, Expr] = weakref.WeakValueDictionary()


class Expr:
    """One operation on other expressions. `op` is NumPy's or SciPy's name for it where there is one."""

    __slots__ = ("__weakref__", "args", "op", "sources", "value")
    op: str
    args: tuple[Expr, ...]
    value: Any
    sources: frozenset[Source]

    def __new__(cls, op: str, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
        key = (op, args, repr(value))
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = super().__new__(cls)
            node.op, node.args, node.value = op, args, value
            own = frozenset([value[0]] if op in ("leaf", "local") else [])
            node.sources = own.union(*(arg.sources for arg in args))
            if op == "loop":
                node.sources -= {Source.LOCAL}
        return node

    def __reduce__(self) -> tuple:
        return Expr, (self.op, self.args, self.value)

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value until it runs: use `where`.")

    def __neg__(self) -> Expr:
        return apply("negative", self)

    def __abs__(self) -> Expr:
        return apply("absolute", self)

    def __invert__(self) -> Expr:
        return apply("logical_not", self)

    def __add__(self, other: Any) -> Any:
        return _binary("add", self, other)

    def __radd__(self, other: Any) -> Any:
        return _binary("add", other, self)

    def __sub__(self, other: Any) -> Any:
        return _binary("subtract", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _binary("subtract", other, self)

    def __mul__(self, other: Any) -> Any:
        return _binary("multiply", self, other)

    def __rmul__(self, other: Any) -> Any:
        return _binary("multiply", other, self)

    def __truediv__(self, other: Any) -> Any:
        return _binary("divide", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _binary("divide", other, self)

    def __and__(self, other: Value) -> Expr:
        return apply("logical_and", self, other)

    def __or__(self, other: Value) -> Expr:
        return apply("logical_or", self, other)

    def __lt__(self, other: Value) -> Expr:
        return apply("less", self, other)

    def __le__(self, other: Value) -> Expr:
        return apply("less_equal", self, other)

    def __gt__(self, other: Value) -> Expr:
        return apply("less", other, self)

    def __ge__(self, other: Value) -> Expr:
        return apply("less_equal", other, self)


def _binary(op: str, left: Any, right: Any) -> Any:
    # An array operand applies the operation to each of its entries.
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return NotImplemented
    return apply(op, left, right)


def as_expr(value: Value) -> Expr:
    return value if isinstance(value, Expr) else Expr("constant", (), float(value) + 0.0)


ZERO, ONE = as_expr(0), as_expr(1)


def leaf(source: Source, column: int, lag: int = 0) -> Expr:
    """A column of a source, read `lag` time steps back."""
    return Expr("leaf", (), (source, column, lag))


def truth(value: Value) -> Expr:
    """`value != 0`, as a condition."""
    value = as_expr(value)
    if value.op == "constant":
        return as_expr(value.value != 0)
    return value if value.op in BOOLEAN else Expr("true", (value,))


def _look_up(index: Any, *entries: Any) -> Any:
    """The entry at `index`, or at the nearest place in the table."""
    table = np.stack(np.broadcast_arrays(*entries), axis=-1)
    places = np.clip(np.nan_to_num(index), 0, len(entries) - 1).astype(int)[..., None]
    ndim = max(table.ndim, places.ndim)
    table, places = (np.array(each, ndmin=ndim, copy=None) for each in (table, places))
    return np.take_along_axis(table, places, axis=-1)[..., 0]


def numpy_function(op: str) -> Any:
    if op == "look_up":
        return _look_up
    if op in ("true", "correlated"):
        return lambda value, *_: np.not_equal(value, 0) if op == "true" else value
    return getattr(np, op, None) or getattr(scipy.special, op, None)


def apply(op: str, *values: Value) -> Expr:
    """The operation `op` on `values`, simplified."""
    args = tuple(map(as_expr, values))
    if (
        args[0].op == "constant"
        and op != "where"  # Its identity keeps the chosen constant as it is, with any mark.
        and all(arg.op == "constant" for arg in args)
        and (function := numpy_function(op))
    ):
        with np.errstate(all="ignore"):
            return as_expr(function(*(arg.value for arg in args)))
    simpler = _IDENTITIES[op](*args) if op in _IDENTITIES else None
    return Expr(op, args) if simpler is None else simpler


def where(condition: Value, if_true: Value, if_false: Value) -> Expr:
    return apply("where", condition, if_true, if_false)


def exp(x: Value) -> Expr:
    return apply("exp", x)


def log(x: Value) -> Expr:
    return apply("log", x)


def sqrt(x: Value) -> Expr:
    return apply("sqrt", x)


def equal(a: Value, b: Value) -> Expr:
    return apply("equal", a, b)


def at_least(x: Expr, floor: Value) -> Expr:
    """max(x, floor), where a NaN `x` stays NaN."""
    return where(x < floor, floor, x)


def at_most(x: Expr, ceiling: Value) -> Expr:
    return where(x > ceiling, ceiling, x)


def finite_or(x: Expr, otherwise: Value) -> Expr:
    return where(abs(x) < np.inf, x, otherwise)


def fold(op: str, values: Iterable[Value], empty: Value) -> Expr:
    """Reduce pairwise, which keeps the graph shallow and the processor's pipeline full."""
    items = [as_expr(value) for value in values]
    if len(items) < 2:
        return items[0] if items else as_expr(empty)
    half = len(items) // 2
    return apply(op, fold(op, items[:half], empty), fold(op, items[half:], empty))


def total(values: Iterable[Value]) -> Expr:
    return fold("add", values, 0)


def every(conditions: Iterable[Value]) -> Expr:
    return fold("logical_and", conditions, 1)


def split_exponential(x: Expr) -> tuple[Expr, Expr] | None:
    """`(c, u)` such that x = c exp(u), if x has an exponential factor."""
    if x.op == "exp":
        return ONE, x.args[0]
    if x.op not in ("multiply", "divide"):
        return None
    parts = [split_exponential(arg) for arg in x.args]
    if parts == [None, None]:
        return None
    (c, u), (d, v) = (part or (arg, ZERO) for part, arg in zip(parts, x.args, strict=True))
    return (c * d, u + v) if x.op == "multiply" else (c / d, u - v)


def _divide(a: Expr, b: Expr) -> Expr | None:
    if a is ZERO or b is ONE:
        return a
    if b.sources & PER_PARTICLE and (parts := split_exponential(b)):
        return a / parts[0] * exp(-parts[1])
    return None


def _multiply(a: Expr, b: Expr) -> Expr | None:
    return ZERO if ZERO in (a, b) else b if a is ONE else a if b is ONE else None


def _log(x: Expr) -> Expr | None:
    if parts := split_exponential(x):
        return log(parts[0]) + parts[1]
    if x.op == "expit":
        return apply("log_expit", *x.args)
    return 0.5 * log(x.args[0]) if x.op == "sqrt" else None


def _log1p(x: Expr) -> Expr | None:
    if x.op == "exp":
        return -apply("log_expit", -x.args[0])
    return log(1 - x.args[0]) if x.op == "negative" and x.args[0].op == "expit" else None


def _subtract(a: Expr, b: Expr) -> Expr | None:
    if a is ONE and b.op in ("exp", "expit"):
        return -apply("expm1", *b.args) if b.op == "exp" else apply("expit", -b.args[0])
    return a if b is ZERO else -b if a is ZERO else None


def _sqrt(x: Expr) -> Expr | None:
    parts = split_exponential(x)
    return parts and sqrt(parts[0]) * exp(0.5 * parts[1])


def _power(base: Expr, exponent: Expr) -> Expr | None:
    if exponent.op == "constant" and abs(exponent.value) <= 16 and (2 * exponent.value).is_integer():
        whole, half = divmod(abs(exponent.value), 1)
        magnitude = fold("multiply", [base] * int(whole) + [sqrt(base)] * bool(half), 1)
        return magnitude if exponent.value >= 0 else 1 / magnitude
    if base.op == "exp" or (base.op == "constant" and base.value > 0):
        return exp(exponent * log(base))
    return None


def _compare_with_zero(op: str) -> Callable[[Expr, Expr], Expr | None]:
    def identity(a: Expr, b: Expr) -> Expr | None:
        parts = split_exponential(b if a is ZERO else a) if ZERO in (a, b) else None
        if not parts or _has_log_of_state(parts[1]):
            return None
        return apply(op, a, parts[0]) if a is ZERO else apply(op, parts[0], b)

    return identity


def _has_log_of_state(exponent: Expr) -> bool:
    """Then the exponential is zero for a state of zero."""
    terms = walk([exponent], lambda node: node.args if node.op in ("add", "subtract", "multiply") else ())
    return any(term.op == "log" and Source.STATE in term.sources for term in terms)


def _connective(op: str, absorbing: Expr) -> Callable[[Expr, Expr], Expr]:
    def identity(a: Expr, b: Expr) -> Expr:
        a, b = truth(a), truth(b)
        if absorbing in (a, b):
            return absorbing
        return b if a.op == "constant" or a is b else a if b.op == "constant" else Expr(op, (a, b))

    return identity


def _where(condition: Expr, a: Expr, b: Expr) -> Expr:
    condition = truth(condition)
    return a if condition is ONE or a is b else b if condition is ZERO else Expr("where", (condition, a, b))


_IDENTITIES: dict[str, Callable[..., Expr | None]] = {
    "add": lambda a, b: b if a is ZERO else a if b is ZERO else None,
    "subtract": _subtract,
    "negative": lambda a: a.args[0] if a.op == "negative" else None,
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "log": _log,
    "log1p": _log1p,
    "rarely": lambda condition, usual, rare: (
        usual if condition is ZERO else rare if condition is ONE else None
    ),
    "sqrt": _sqrt,
    "true": truth,
    "where": _where,
    "look_up": lambda index, *entries: (
        entries[int(_look_up(index.value, *range(len(entries))))] if index.op == "constant" else None
    ),
    "logical_and": _connective("logical_and", ZERO),
    "logical_or": _connective("logical_or", ONE),
    "logical_not": lambda a: Expr("logical_not", (truth(a),)),
    **{op: _compare_with_zero(op) for op in ("less", "less_equal", "equal")},
}


def _arguments(node: Any) -> Any:
    return node.args


def walk[Node](
    roots: Iterable[Node], children: Callable[[Node], Iterable[Node]] = _arguments
) -> Iterator[Node]:
    """Every node under `roots` once, each after its children."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(child, False) for child in children(node) if child not in seen][::-1]


def substitute(roots: Iterable[Expr], replacements: Mapping[Expr, Value]) -> list[Expr]:
    """`roots` with each key of `replacements` swapped for its value, simplified again."""
    roots = list(roots)
    new = {old: as_expr(value) for old, value in replacements.items()}

    def is_final(node: Expr) -> bool:
        return node in new or not any(sources <= node.sources for sources in replaced)

    replaced = {old.sources for old in new}
    for node in walk(roots, lambda node: () if is_final(node) else node.args):
        if not is_final(node):
            args = tuple(new.get(arg, arg) for arg in node.args)
            new[node] = node if args == node.args else apply(node.op, *args)
    return [new.get(root, root) for root in roots]

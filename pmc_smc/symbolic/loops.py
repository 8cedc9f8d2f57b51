"""Loops inside an expression, for work whose length is known only when it runs.

A loop is one node that holds its body, written in "local" nodes for the values that it carries. So the body's
leaves are substituted, and its invariants hoisted, like any others. Each result is a "part" of that node.
"""

from collections.abc import Sequence

from pmc_smc.symbolic.expr import Expr, Source, Value, as_expr, truth, walk


def carried(name: str, count: int) -> list[Expr]:
    """The values that a loop carries. A loop inside another needs its own `name`."""
    return [Expr("local", (), (Source.LOCAL, name, i)) for i in range(count)]


def loop(values: Sequence[Expr], starts: Sequence[Value], updates: Sequence[Expr], again: Expr) -> list[Expr]:
    """Replace `values` by `updates` once, and once more each time that `again` held beforehand."""
    return parts(Expr("loop", (truth(again), *values, *map(as_expr, starts), *updates)), len(values))


def parts(node: Expr, count: int) -> list[Expr]:
    """The results of a node that has several."""
    return [Expr("part", (node, as_expr(i))) for i in range(count)]


def unpacked(node: Expr) -> tuple[Expr, tuple[Expr, ...], tuple[Expr, ...], tuple[Expr, ...]]:
    """A loop's `again`, `values`, `starts` and `updates`."""
    count = len(node.args) // 3
    return node.args[0], node.args[1 : 1 + count], node.args[1 + count : -count], node.args[-count:]


def invariants(node: Expr) -> list[Expr]:
    """What a loop reads from outside."""
    reached = walk(node.args, lambda inner: inner.args if Source.LOCAL in inner.sources else ())
    return [inner for inner in reached if Source.LOCAL not in inner.sources]

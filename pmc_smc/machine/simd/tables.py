"""`look_up(index, *entries)`: one entry of a long table, at the cost of a load for each lane.

A table of constants is compiled in. For a table of leaves, their column numbers are, and each lane reads
the column that it finds there. An index outside the table gives the nearest entry, so no load can stray.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from llvmlite import ir

from pmc_smc.machine.jit import cgutils
from pmc_smc.symbolic.expr import Expr, as_expr, equal, walk, where

type Gather = Callable[[Expr, Any, int], Any]  # One lane of a leaf's source, in a column known at run time.

_WORD = ir.IntType(64)


def with_gathers(roots: Iterable[Expr]) -> list[Expr]:
    """Each look-up as `gather(place, first entry, table)`, so that no code is written for each entry."""
    roots, new = list(roots), dict[Expr, Expr]()
    for node in walk(roots):
        args = tuple(new.get(arg, arg) for arg in node.args)
        if node.op == "look_up":
            last = len(args) - 2
            new[node] = _gathered(where(args[0] > 0, where(args[0] < last, args[0], last), 0), args[1:])
        elif args != node.args:
            new[node] = Expr(node.op, args, node.value)
    return [new.get(root, root) for root in roots]


def _kind(entry: Expr) -> Hashable:
    """Entries of one kind are read by one gather."""
    return entry.value[::2] if entry.op == "leaf" else entry.op if entry.op == "constant" else entry


def _gathered(place: Expr, entries: tuple[Expr, ...]) -> Expr:
    firsts = {_kind(entry): entry for entry in reversed(entries)}
    options = []
    for kind, first in firsts.items():
        if first.op not in ("leaf", "constant"):
            options.append(first)
            continue
        alike = (entry if _kind(entry) == kind else first for entry in entries)
        numbers = tuple(entry.value[1] if first.op == "leaf" else float(entry.value) for entry in alike)
        options.append(Expr("gather", (place, first, Expr("table", (), numbers))))
    result = options[0]
    if len(options) > 1:
        numbers_of = {kind: number for number, kind in enumerate(firsts)}
        chosen = _gathered(place, tuple(as_expr(numbers_of[_kind(entry)]) for entry in entries))
        for number, option in enumerate(options[1:], 1):
            result = where(equal(chosen, number), option, result)
    return result


def emit_table(module: ir.Module, numbers: tuple[float, ...]) -> Any:
    array = ir.ArrayType(_WORD if isinstance(numbers[0], int) else ir.DoubleType(), len(numbers))
    return cgutils.global_constant(module, module.get_unique_name("table"), array(list(numbers)))


def emit_gather(emitter: Any, node: Expr) -> Any:
    """For an `Emitter` that has the values of the node's arguments."""
    builder, first = emitter.builder, node.args[1]
    places, example, table = (emitter.values[arg] for arg in node.args)

    def entry_at(place: Any, lane: int) -> Any:
        found = builder.load(builder.gep(table, [_WORD(0), builder.fptosi(place, _WORD)]))
        return emitter.gather(first, found, lane) if first.op == "leaf" else found

    if not any(isinstance(value.type, ir.VectorType) for value in (places, example)):
        return entry_at(places, 0)
    result = places = emitter.spread(places)
    for lane in range(places.type.count):
        place = builder.extract_element(places, _WORD(lane))
        result = builder.insert_element(result, entry_at(place, lane), _WORD(lane))
    return result

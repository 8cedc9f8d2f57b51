"""Evaluate many expressions of one form as a single expression of vectors.

The entries of a transition matrix, or the densities of its states, are one formula with different leaves.
Written out entry by entry they make a PyTensor graph that grows with the matrix, and compiles for minutes.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, reduce
from itertools import chain

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pmc_smc.model.lowering.scalar_ops import TO_PYTENSOR
from pmc_smc.symbolic.expr import BOOLEAN, Expr, walk

type Bundle = tuple[Expr, ...]
"""Expressions of one form: they differ only in their constants, and in leaves of the same kind."""

_REDUCTIONS = {"add": pt.sum, "logical_and": pt.all}
_DEEPEST_CHAIN = 8  # Long sums are built in halves, so this reaches 256 terms.


class Vectoriser:
    """`read` gives leaves of one kind along a last axis."""

    def __init__(
        self, roots: Sequence[Expr], kind: Callable[[Expr], Hashable], read: Callable[[Bundle], Variable]
    ) -> None:
        self._read, self._operands = read, cache(self._find_operands)
        self._values: dict[Bundle, Variable] = {}
        self._forms: dict[Expr, int] = {}
        numbers: dict[Hashable, int] = {}
        for node in walk(roots):
            parts = kind(node) if node.op == "leaf" else tuple(self._forms[arg] for arg in node.args)
            self._forms[node] = numbers.setdefault((node.op, parts), len(numbers))

    def positions_by_form(self, nodes: Sequence[Expr]) -> list[list[int]]:
        groups: dict[int, list[int]] = {}
        for position, node in enumerate(nodes):
            groups.setdefault(self._forms[node], []).append(position)
        return list(groups.values())

    def evaluate(self, nodes: Bundle) -> Variable:
        """Their values along a last axis, which has length 1 if they are all the same."""
        for bundle in walk([_distinct(nodes)], lambda bundle: map(_distinct, self._operands(bundle))):
            if bundle not in self._values:
                self._values[bundle] = self._compute(bundle)
        return self._gathered(nodes)

    def _find_operands(self, bundle: Bundle) -> list[Bundle]:
        """Each argument across the bundle. In a sum, the like terms of each member count as one operand."""
        op = bundle[0].op
        if op == "look_up":  # The indices, then the entries of each form.
            entries = _entries(bundle)
            alike = (tuple(entries[i] for i in like) for like in self.positions_by_form(entries))
            return [tuple(node.args[0] for node in bundle), *alike]
        if op not in _REDUCTIONS:
            return list(zip(*(node.args for node in bundle), strict=True))
        terms = [_terms(node, op, _DEEPEST_CHAIN) for node in bundle]
        return [tuple(row[i] for row in terms for i in like) for like in self.positions_by_form(terms[0])]

    def _compute(self, bundle: Bundle) -> Variable:
        op = bundle[0].op
        if op == "leaf":
            return self._read(bundle)
        if op == "constant":
            return pt.constant(np.array([node.value for node in bundle]))
        if op == "expm":  # The entries of each result in turn.
            flat = pt.stack(pt.broadcast_arrays(*map(self._gathered, self._operands(bundle))), axis=-1)
            square = pt.split_dims(flat, shape=[math.isqrt(len(bundle[0].args))] * 2, axis=-1)
            return pt.linalg.expm(square).flatten(flat.ndim - 1)
        if op == "part":
            wholes = _distinct(tuple(node.args[0] for node in bundle))
            places = [
                wholes.index(node.args[0]) * len(wholes[0].args) + int(node.args[1].value) for node in bundle
            ]
            return self._values[wholes][..., places]
        if op == "look_up":
            return self._looked_up(bundle)
        if op in _REDUCTIONS:
            parts = (self._reduced(op, terms, len(bundle)) for terms in self._operands(bundle))
            result = reduce(TO_PYTENSOR[op], parts)
        else:
            result = TO_PYTENSOR[op](*map(self._gathered, self._operands(bundle)))
        return result.astype("float64") if op in BOOLEAN else result

    def _looked_up(self, bundle: Bundle) -> Variable:
        indices, *groups = self._operands(bundle)
        parts = [pt.atleast_Nd(self._values[group], n=3) for group in groups]
        rows = pt.zeros_like(pt.broadcast_arrays(*(part[..., :1] for part in parts))[0])
        table = pt.concatenate([rows + part for part in parts], axis=-1)
        columns = {entry: column for column, entry in enumerate(chain(*groups))}
        places, length = (
            pt.constant([columns[e] for node in bundle for e in node.args[1:]]),
            len(bundle[0].args) - 1,
        )
        index = pt.clip(pt.nan_to_num(self._gathered(indices)), 0, length - 1).astype("int64")
        chosen = pt.atleast_Nd(places[index + length * np.arange(len(bundle))], n=3)
        series, steps = pt.arange(table.shape[0]), pt.arange(table.shape[1])
        return table[series[:, None, None], steps[:, None], chosen]

    def _reduced(self, op: str, terms: Bundle, n_members: int) -> Variable:
        values, n_like = self._gathered(terms), len(terms) // n_members
        if n_like == 1:
            return values
        if len(_distinct(terms)) == 1:
            return reduce(TO_PYTENSOR[op], [values] * n_like)
        return _REDUCTIONS[op](values.reshape((*tuple(values.shape)[:-1], n_members, n_like)), axis=-1)

    def _gathered(self, nodes: Bundle) -> Variable:
        """The values of nodes that may repeat, from those of the distinct ones."""
        places = {node: place for place, node in enumerate(_distinct(nodes))}
        values = self._values[tuple(places)]
        return values if len(places) in (1, len(nodes)) else values[..., [places[node] for node in nodes]]


def _distinct(nodes: Bundle) -> Bundle:
    return tuple(dict.fromkeys(nodes))


def _entries(look_ups: Bundle) -> Bundle:
    return _distinct(tuple(entry for node in look_ups for entry in node.args[1:]))


def _terms(node: Expr, op: str, depth: int) -> list[Expr]:
    if node.op != op or depth == 0:
        return [node]
    return [term for arg in node.args for term in _terms(arg, op, depth - 1)]

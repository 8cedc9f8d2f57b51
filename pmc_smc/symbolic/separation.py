"""Write an expression as a sum of products f_k(unknowns) g_k(everything else).

A log density of that form is an exponential family in the unknowns, and the sums of the g_k over the rows
are its sufficient statistics. Products are multiplied out, logs and roots of products are split, and a
choice between unknowns by a known condition is taken case by case.
"""

import math
from collections.abc import Collection, Iterable

from pmc_smc.symbolic.expr import ONE, ZERO, Expr, apply, equal, exp, fold, log, substitute, walk, where

type Terms = dict[tuple[Expr, ...], Expr]  # From the factors of each f_k, in a fixed order, to its g_k.

_MOST_TERMS = 500  # Enough for a regression on 30 covariates. Each becomes a number in every particle.


class Inseparable(ValueError):
    """`unknowns` are mixed with the rest in a way that no finite sum undoes."""

    def __init__(self, unknowns: set[Expr]) -> None:
        super().__init__()
        self.unknowns = unknowns


class Separation:
    """`checks` gathers the conditions on the unknowns alone, outside which an expression is invalid."""

    def __init__(self, unknowns: Collection[Expr]) -> None:
        self.unknowns, self.checks = set(unknowns), list[Expr]()
        self._kinds: dict[Expr, frozenset[bool]] = {}
        self._done: dict[Expr, Terms] = {}
        self._ranks: dict[Expr, int] = {}

    def __call__(self, expression: Expr) -> dict[Expr, Expr]:
        """Each f_k with its g_k. The term that is free of the unknowns is left out."""
        return {_product(key): g for key, g in self._terms(expression).items() if key and g is not ZERO}

    def _kind(self, root: Expr) -> frozenset[bool]:
        """For the leaves under `root`, whether they are unknown."""
        for node in walk([root], lambda node: () if node in self._kinds else node.args):
            if node not in self._kinds:
                own = frozenset([node in self.unknowns] if node.op == "leaf" else [])
                self._kinds[node] = own.union(*(self._kinds[arg] for arg in node.args))
        return self._kinds[root]

    def is_known(self, node: Expr) -> bool:
        return True not in self._kind(node)

    def _terms(self, node: Expr) -> Terms:
        if self.is_known(node):
            return {(): node}
        if False not in self._kind(node):
            return self._single(node, ONE)
        if node not in self._done:
            terms = self._by_rule(node)
            self._done[node] = self._by_cases(node) if terms is None else terms
            if len(self._done[node]) > _MOST_TERMS:
                raise self.refusal([node])
        return self._done[node]

    def refusal(self, nodes: Iterable[Expr]) -> Inseparable:
        return Inseparable(self.unknowns.intersection(walk(nodes)))

    def _single(self, f: Expr, g: Expr) -> Terms:
        self._ranks.setdefault(f, len(self._ranks))
        return {() if f is ONE else (f,): g}

    def _factors(self, node: Expr) -> tuple[Expr, Expr] | None:
        """f and g, if `node` is one product."""
        terms = self._terms(node)
        return next((_product(key), g) for key, g in terms.items()) if len(terms) == 1 else None

    def _times(self, left: Terms, right: Terms) -> Terms:
        return _sum(
            {tuple(sorted(a + b, key=self._ranks.__getitem__)): g * h}
            for a, g in left.items()
            for b, h in right.items()
        )

    def _by_rule(self, node: Expr) -> Terms | None:
        first, *rest = node.args
        match node.op:
            case "add":
                return _sum(map(self._terms, node.args))
            case "subtract":
                return _sum([self._terms(first), {key: -g for key, g in self._terms(rest[0]).items()}])
            case "negative":
                return {key: -g for key, g in self._terms(first).items()}
            case "multiply":
                return self._times(self._terms(first), self._terms(rest[0]))
            case "divide" if parts := self._factors(rest[0]):
                return self._times(self._terms(first), self._single(1 / parts[0], 1 / parts[1]))
            case "log" if parts := self._factors(first):
                return _sum([self._single(log(parts[0]), ONE), {(): log(parts[1])}])
            case "sqrt" | "absolute" if parts := self._factors(first):
                return self._single(apply(node.op, parts[0]), apply(node.op, parts[1]))
            case "exp" if not any(key and g.sources for key, g in self._terms(first).items()):
                terms = self._terms(first)
                exponent = fold("add", (_product(key) * g for key, g in terms.items() if key), 0)
                return self._single(exp(exponent), exp(terms.get((), ZERO)))
            case "where" | "rarely":
                return self._choice(*node.args)
            case "look_up" if self.is_known(first):
                return self._terms(_as_choices(node))
        return None

    def _choice(self, condition: Expr, usual: Expr, other: Expr) -> Terms | None:
        if (known := self._known_condition(condition)) in (ZERO, ONE):
            return self._terms(usual if known is ONE else other)
        if _is_invalid(other):
            return self._terms(usual) if self._check(condition) else None
        if _is_invalid(usual):
            return self._terms(other) if self._check(~condition) else None
        if known is None and False in self._kind(condition):
            return None
        sides = self._terms(usual), self._terms(other)
        if known is None:
            flags = where(condition, 1, 0), where(condition, 0, 1)
            return _sum(self._times(self._terms(flag), side) for flag, side in zip(flags, sides, strict=True))
        return {key: where(known, *(side.get(key, ZERO) for side in sides)) for key in sides[0] | sides[1]}

    def _known_condition(self, condition: Expr) -> Expr | None:
        """The condition without the unknowns. A term in them is almost surely finite and not zero."""
        if self.is_known(condition):
            return condition
        if condition.op.startswith("logical_") or condition.op in ("true", "multiply"):
            parts = [known for arg in condition.args if (known := self._known_condition(arg)) is not None]
            return apply(condition.op, *parts) if len(parts) == len(condition.args) else None
        if condition.op == "equal" and ZERO in condition.args:
            factors = self._factors(condition.args[condition.args[0] is ZERO])
            return factors and equal(factors[1], 0)
        if condition.op == "equal" and _is_invalid(condition.args[1]):
            return equal(self._terms(condition.args[0]).get((), ZERO), condition.args[1])
        return None

    def _check(self, condition: Expr) -> bool:
        """Take note of a condition for validity, if it does not bound the unknowns by the rest."""
        if self.is_known(condition):
            return True
        if False not in self._kind(condition):
            self.checks.append(condition)
            return True
        if condition.op == "logical_and":
            return all(map(self._check, condition.args))
        if condition.op == "logical_not" and condition.args[0].op == "logical_or":
            return all(self._check(~arg) for arg in condition.args[0].args)
        if (case := self._known_choice(condition)) is not None:
            return all(self._check(each) for each in case[1:])
        compared = condition.args[0].args if condition.op == "logical_not" else condition.args
        # The sign of a product is no such bound, nor is its being finite.
        return any(map(_is_invalid, compared)) or (
            ZERO in compared and all(self._factors(side) is not None for side in compared)
        )

    def _known_choice(self, node: Expr) -> tuple[Expr, Expr, Expr] | None:
        """A known condition that chooses between unknowns under `node`, and `node` in its two cases."""
        for inner in walk([node], lambda inner: () if self.is_known(inner) else inner.args):
            if inner.op in ("where", "look_up") and self.is_known(inner.args[0]) and not self.is_known(inner):
                if inner.op == "look_up":
                    tables = (
                        each for each in walk([node]) if each.op == "look_up" and not self.is_known(each)
                    )
                    (node,) = substitute([node], {table: _as_choices(table) for table in tables})
                    return self._known_choice(node)
                condition = inner.args[0]
                usual, other = (substitute([node], {condition: case})[0] for case in (ONE, ZERO))
                return condition, usual, other
        return None

    def _by_cases(self, node: Expr) -> Terms:
        if (case := self._known_choice(node)) is None or (terms := self._choice(*case)) is None:
            raise self.refusal([node])
        return terms


def _product(factors: Iterable[Expr]) -> Expr:
    return fold("multiply", factors, 1)


def _sum(parts: Iterable[Terms]) -> Terms:
    terms: Terms = {}
    for part in parts:
        for key, g in part.items():
            terms[key] = terms.get(key, ZERO) + g
    return terms


def _is_invalid(node: Expr) -> bool:
    return node.op == "constant" and not math.isfinite(node.value)


def _as_choices(table: Expr) -> Expr:
    index, *entries, chosen = table.args
    for place, entry in reversed(list(enumerate(entries))):
        chosen = where(equal(index, place), entry, chosen)
    return chosen

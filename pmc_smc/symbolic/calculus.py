"""Derivatives and linearity of expressions."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from pmc_smc.symbolic.expr import (
    BOOLEAN,
    NOISE,
    ONE,
    ZERO,
    Expr,
    Source,
    Value,
    apply,
    as_expr,
    equal,
    exp,
    finite_or,
    log,
    total,
    walk,
    where,
)
from pmc_smc.symbolic.matrices import as_array

# Partial derivatives, given the node and its arguments.
_PARTIALS: dict[str, Callable[..., tuple[Value, ...]]] = {
    "add": lambda f, a, b: (1, 1),
    "negative": lambda f, a: (-1,),
    "subtract": lambda f, a, b: (1, -1),
    "multiply": lambda f, a, b: (b, a),
    "divide": lambda f, a, b: (1 / b, -f / b),
    "correlated": lambda f, a, b: (1, 0),
    "absolute": lambda f, a: (where(a < 0, -1, 1),),
    "maximum": lambda f, a, b: (a >= b, a < b),
    "minimum": lambda f, a, b: (a <= b, a > b),
    "remainder": lambda f, a, b: (1, -apply("floor_divide", a, b)),
    "sqrt": lambda f, a: (0.5 / f,),
    "power": lambda f, a, b: (b * f / a, f * log(a)),
    "exp": lambda f, a: (f,),
    "expm1": lambda f, a: (exp(a),),
    "log": lambda f, a: (1 / a,),
    "log1p": lambda f, a: (1 / (1 + a),),
    "expit": lambda f, a: (f * (1 - f),),
    "log_expit": lambda f, a: (apply("expit", -a),),
    "sin": lambda f, a: (apply("cos", a),),
    "cos": lambda f, a: (-apply("sin", a),),
    "gammaln": lambda f, a: (apply("psi", a),),
}
_FLAT = BOOLEAN | {
    "floor",
    "ceil",
    "trunc",
    "rint",
    "floor_divide",
    "look_up",
    "draw_hypergeometric",
    "loop",
    "expm",
    "part",
}
COUNTS = {"draw_poisson", "draw_binomial"}


def _difference_quotient(node: Expr, position: int, part: Expr | None = None) -> Expr:
    """For special functions. Derivatives only shape a proposal, so an approximation costs no exactness."""
    x = node.args[position]
    step = 1e-4 * (abs(x) + 1e-2)
    above, below = (
        apply(node.op, *node.args[:position], v, *node.args[position + 1 :]) for v in (x + step, x - step)
    )
    if part is not None:  # Of a node that has several results.
        above, below = (Expr("part", (each, part)) for each in (above, below))
    return (above - below) / (2 * step)


def _reaching(sources: Collection[Source]) -> Callable[[Expr], tuple[Expr, ...]]:
    """For `walk`: leave out what lies under a node that is free of `sources`."""
    return lambda node: () if node.sources.isdisjoint(sources) else node.args


def jacobian(outputs: Iterable[Expr], variables: Sequence[Expr] | np.ndarray) -> np.ndarray:
    outputs = list(outputs)
    wanted = {variable.value[0] for variable in variables}
    nodes = [node for node in walk(outputs, _reaching(wanted)) if node.sources & wanted]
    result = as_array(np.zeros((len(outputs), len(variables))))
    for column, variable in enumerate(variables):
        slopes = {variable: ONE}
        for node in nodes:
            if node.op in _FLAT or slopes.keys().isdisjoint(node.args):
                continue
            inner = [slopes.get(arg, ZERO) for arg in node.args]
            if node.op in ("where", "rarely"):
                slopes[node] = apply(node.op, node.args[0], *inner[1:])
                continue
            partials = _PARTIALS[node.op](node, *node.args) if node.op in _PARTIALS else None
            slopes[node] = total(
                slope * (partials[i] if partials else _difference_quotient(node, i))
                for i, slope in enumerate(inner)
                if slope is not ZERO
            )
        result[:, column] = [slopes.get(output, ZERO) for output in outputs]
    return result


def pullback(weighted: Iterable[tuple[Expr, Expr]], variables: Sequence[Expr]) -> np.ndarray:
    """The gradient of a sum of outputs times weights, with the weights held, in one reverse sweep.

    A term that is not finite is dropped, since a branch that `where` does not take may hold anything.
    """
    weighted, reached = list(weighted), set(variables)
    nodes = list(walk((output for output, _ in weighted), _reaching({v.value[0] for v in variables})))
    reached.update(node for node in nodes if not reached.isdisjoint(node.args))
    terms = defaultdict[Expr, list[Expr]](list)
    for output, weight in weighted:
        terms[output].append(weight)
    for node in reversed(nodes):
        if node in reached and node.args and (weight := total(terms[node])) is not ZERO:
            for arg, term in _shares(node, weight):
                terms[arg].append(term)
    return as_array([finite_or(total(terms[variable]), 0) for variable in variables])


def _shares(node: Expr, weight: Expr) -> Iterable[tuple[Expr, Expr]]:
    """What a node's weight adds to those of the expressions that it is made of."""
    first, *rest = node.args
    if node.op in ("where", "rarely"):
        chosen = where(first, weight, 0), where(first, 0, weight)
        return zip(rest, chosen if node.op == "where" else chosen[::-1], strict=True)
    if node.op == "look_up":
        return ((entry, where(equal(first, place), weight, 0)) for place, entry in enumerate(rest))
    if node.op == "part" and first.op == "expm":
        varying = (i for i, entry in enumerate(first.args) if entry.sources)
        return (
            (first.args[i], finite_or(weight * _difference_quotient(first, i, *rest), 0)) for i in varying
        )
    if node.op in _FLAT or node.op.startswith("draw_"):
        return ()
    if node.op in _PARTIALS:
        partials = list(map(as_expr, _PARTIALS[node.op](node, *node.args)))
    else:
        partials = [_difference_quotient(node, i) for i in range(len(node.args))]
    return (
        (arg, finite_or(weight * partial, 0) if partial.sources else weight * partial)
        for arg, partial in zip(node.args, partials, strict=True)
    )


def is_affine(outputs: Iterable[Expr], sources: Collection[Source]) -> bool:
    """Whether every output is, by its form, a constant plus a linear function of the leaves of `sources`."""
    outputs, degree = list(outputs), dict[Expr, float]()
    for node in walk(outputs, _reaching(sources)):
        inner = [degree.get(arg, 0) for arg in node.args]
        if node.sources.isdisjoint(sources):
            degree[node] = 0
        elif node.op == "leaf":
            degree[node] = 1
        elif node.op in ("add", "subtract", "negative", "correlated") or (
            node.op == "where" and not inner[0]
        ):
            degree[node] = max(inner)
        elif node.op == "multiply" or (node.op == "divide" and not inner[1]):
            degree[node] = sum(inner)
        else:
            degree[node] = math.inf
    return all(degree[output] <= 1 for output in outputs)


def is_continuous(draw: Expr) -> bool:
    """Whether noise reaches the value by some route other than a count, a comparison or a rounding."""
    reached = walk([draw], lambda node: () if node.op in _FLAT | COUNTS else node.args)
    return any(node.op == "leaf" and node.value[0] in NOISE for node in reached)


def depends_on(outputs: Iterable[Expr], sources: Collection[Source]) -> bool:
    return any(not output.sources.isdisjoint(sources) for output in outputs)

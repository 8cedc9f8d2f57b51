"""List the values that a finite state can take, and the chances of moving between them.

From each value, every outcome of each draw is put into the move in turn, until only numbers are left. So a
chain is found however it was written: as several Bernoulli draws, a register of past regimes, or a small
Binomial count.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pmc_smc.model.description import Description, RandomMap
from pmc_smc.symbolic.calculus import depends_on
from pmc_smc.symbolic.expr import BOOLEAN, NOISE, ONE, ZERO, Expr, Source, equal, fold, total, walk, where
from pmc_smc.symbolic.faults import checked
from pmc_smc.symbolic.matrices import as_array

# Each outcome is a pass over the move in Python, so these keep a search that fails under a second.
_MOST_VALUES, _MOST_OUTCOMES = 128, 2_000

type Value = tuple[float, ...]
type Chain = tuple[np.ndarray, np.ndarray, np.ndarray]


class _NotFinite(Exception):
    pass


def finite_chain(model: Description) -> Chain | None:
    """The values as (value, state), the chances of moving between them, and those of x_0."""
    if chain := _one_draw(model):
        return chain
    if depends_on([*model.initial.values, *model.transition.values], {Source.NORMAL}):
        return None
    try:
        return _reachable(model)
    except _NotFinite:
        return None


def _one_draw(model: Description) -> Chain | None:
    """A state that is one draw from 0..K-1 has its chances at hand, however many there are."""
    row, first = model.transition.probabilities, model.initial.probabilities
    if row is None:
        return None
    values = np.arange(float(len(row)))[:, None]
    if first is None and not depends_on(model.initial.values, NOISE):
        first = as_array([where(equal(model.initial.values[0], k), 1, 0) for (k,) in values])
    if first is None or len(first) != len(row):
        return None
    return values, np.stack([model.at(row, value) for value in values]), first


def _reachable(model: Description) -> Chain:
    budget = iter(range(_MOST_OUTCOMES))

    def law(random: RandomMap) -> dict[Value, Expr]:
        chances = defaultdict(list)
        for value, chance in _outcomes(random, ONE, budget):
            chances[value].append(chance)
            if len(chances) > _MOST_VALUES:
                raise _NotFinite
        return {value: total(terms) for value, terms in chances.items()}

    first, rows = law(model.initial), dict[Value, dict[Value, Expr]]()
    move, waiting = replace(model.transition, probabilities=None), set(first)
    while waiting:
        value = waiting.pop()
        rows[value] = law(move.given(dict(zip(model.states, value, strict=True))))
        waiting |= rows[value].keys() - rows.keys()
        if len(rows) + len(waiting) > _MOST_VALUES:
            raise _NotFinite
    if not (values := sorted(rows)):
        raise _NotFinite
    P, p0 = (
        as_array([[each.get(value, 0) for value in values] for each in laws])
        for laws in (map(rows.__getitem__, values), [first])
    )
    return np.array(values), P, p0[0]


def _outcomes(random: RandomMap, chance: Expr, budget: Iterator[int]) -> Iterator[tuple[Value, Expr]]:
    """Each value with its chance. An invalid one is left out, as its particle would get no weight."""
    if next(budget, None) is None:
        raise _NotFinite
    if all(entry.op == "constant" for entry in random.values):
        if not any(math.isnan(entry.value) for entry in random.values):
            yield tuple(float(entry.value) for entry in random.values), chance
        return
    node, chances = _next_draw(random)
    for outcome, share in enumerate(chances):
        if share is not ZERO:
            yield from _outcomes(random.given({node: outcome}), chance * share, budget)


def _next_draw(random: RandomMap) -> tuple[Expr, list[Expr]]:
    """A draw that waits on no other, with its outcomes' chances. Failing that, a condition on the inputs."""
    nodes, choices = list(walk(random.values)), dict(random.choices)
    for node in nodes:
        if node in choices and depends_on([node], NOISE) and not depends_on(choices[node], NOISE):
            return node, list(choices[node])
        if node.op == "draw_binomial" and not depends_on(node.args[1:], NOISE):
            n, p = node.args[1:]
            if n.op == "constant" and n.value in range(_MOST_VALUES):
                return node, _binomial(int(n.value), p)
    for node in reversed(nodes):
        if node.op in BOOLEAN and not depends_on([node], {*NOISE, Source.LOCAL}):
            return node, [where(node, 0, 1), where(node, 1, 0)]
    raise _NotFinite


def _binomial(n: int, p: Expr) -> list[Expr]:
    p = checked((p >= 0) & (p <= 1), p)
    return [
        math.comb(n, k) * fold("multiply", [p] * k, 1) * fold("multiply", [1 - p] * (n - k), 1)
        for k in range(n + 1)
    ]

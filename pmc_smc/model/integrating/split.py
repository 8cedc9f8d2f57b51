"""Split a model into states to sample, and states that are linear Gaussian or finite given those.

The second kind must be downstream: no sampled state may read one of them, or share its noise. So each
candidate is a state with all that descends from it, and it is kept if the model given the rest has the form.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.model.description import Description, RandomMap, StateLayout, leaves, observed_leaves
from pmc_smc.model.lowering.draws import noise_of
from pmc_smc.model.structure import STATE, finite_system, linear_system
from pmc_smc.symbolic.calculus import depends_on, is_affine
from pmc_smc.symbolic.expr import NOISE, ZERO, Expr, Source, log, walk
from pmc_smc.symbolic.matrices import substituted


@dataclass(frozen=True, eq=False)
class Split:
    """`outer` moves the sampled states, and after them a copy of each old value that `inner` reads.

    `inner` is the model of the integrated states, and reads the outer ones as its `given` covariates. Of the
    observation it may leave the components `ignored`, whose density is then `outer.log_observation`.
    """

    sampled: list[int]
    integrated: list[int]
    outer: Description
    inner: Description
    given: np.ndarray
    ignored: list[int]


def find_split(model: Description) -> Split | None:
    """The split with the most linear Gaussian states or, if there are none, with the most finite ones."""
    if model.layout.hidden or model.layout.size < 2 or len(model.diffuse):
        return None
    graph = _Graph(model.moving())
    split = _largest(graph, Source.NORMAL, _as_linear) or _largest(graph, Source.UNIFORM, _as_finite)
    if split and model.idles:
        return replace(split, outer=split.outer.idling(), inner=split.inner.idling())
    return split


def _largest(
    graph: _Graph, noise: Source, attempt: Callable[[_Graph, set[int]], Split | None]
) -> Split | None:
    """Among the states whose own draws use only that kind of `noise`."""
    best, taken, tried = None, set[int](), set[frozenset[int]]()
    for state, own in enumerate(graph.noise):
        if state in taken or not own:
            continue
        more = taken | graph.descendants(state)
        is_alike = all(z.value[0] is noise for each in more for _, z in graph.noise[each])
        if is_alike and len(more) < len(graph.noise) and frozenset(more) not in tried:
            tried.add(frozenset(more))
            if split := attempt(graph, more):
                best, taken = split, more
    return best if best and depends_on([best.inner.log_observation], STATE) else None


class _Graph:
    """Which states each state reads, old or new, and which noise is its own."""

    def __init__(self, model: Description) -> None:
        self.model, size = model, model.layout.size
        self.parents = [set[int]() for _ in range(size)]
        self.noise = [set[tuple[int, Expr]]() for _ in range(size)]
        for time, random in enumerate((model.initial, model.transition)):
            owners = _owners(random)
            for state, value in enumerate(random.values):
                others = {node: owner for node, owner in owners.items() if owner != state}
                for node in walk([value], lambda node, others=others: () if node in others else node.args):  # type: ignore[misc]
                    if node in others:
                        self.parents[state].add(others[node])
                    elif node.op == "leaf" and node.value[0] is Source.STATE:
                        self.parents[state].add(node.value[1])
                    elif node.op == "leaf" and node.value[0] in NOISE:
                        self.noise[state].add((time, node))

    def descendants(self, state: int) -> set[int]:
        def children(parent: int) -> list[int]:
            pairs = enumerate(zip(self.parents, self.noise, strict=True))
            return [i for i, (read, own) in pairs if parent in read or own & self.noise[parent]]

        return set(walk([state], children))

    def split(self, chosen: set[int]) -> Split:
        """With the whole observation left to the inner model."""
        model, integrated = self.model, sorted(chosen)
        sampled = [state for state in range(model.layout.size) if state not in chosen]
        first = sum(covariate.size for covariate in model.covariates.values())
        new = dict(zip(sampled, leaves(Source.COVARIATE, len(sampled), first), strict=True))
        old = dict(zip(sampled, leaves(Source.COVARIATE, len(sampled), first + len(sampled)), strict=True))

        def reading(outer: dict[int, Expr]) -> dict[Expr, Expr]:
            places = outer | dict(zip(integrated, model.states, strict=False))
            return {model.states[state]: place for state, place in places.items()}

        def inner_part(random: RandomMap, drawn: dict[int, Expr]) -> RandomMap:
            cuts = {
                node: drawn[state] if node is random.values[state] else log(drawn[state])
                for node, state in _owners(random).items()
                if state in drawn
            }
            return random.given(cuts | reading(old)).part(integrated)

        # A copy starts equal to its state, so the first two steps both know x_0.
        start, move = inner_part(model.initial, old), inner_part(model.transition, new)
        read = set(walk([*start.values, *move.values]))
        copied = [state for state in sampled if old[state] in read]
        given = leaves(Source.COVARIATE, len(sampled) + len(copied), first)
        packed = {old[state]: place for state, place in zip(copied, given[len(sampled) :], strict=True)}
        inner = replace(
            _of_states(model, integrated, start.given(packed), move.given(packed)),
            log_observation=substituted(model.log_observation, reading(new)).item(),
            observation=model.observation and model.observation.given(reading(new)),
        )
        with_copies = replace(model.transition, values=np.append(model.transition.values, model.states))
        outer_move = with_copies.part(sampled + [model.layout.size + state for state in copied])
        outer_move = outer_move.given({model.states[s]: model.states[i] for i, s in enumerate(sampled)})
        outer = _of_states(model, sampled + copied, model.initial.part(sampled + copied), outer_move)
        return Split(sampled, integrated, outer, inner, given, [])


def _owners(random: RandomMap) -> dict[Expr, int]:
    """The first state that each random node is the new value of, or the logarithm of that."""
    owners: dict[Expr, int] = {}
    for state, value in enumerate(random.values):
        if depends_on([value], NOISE):
            owners.setdefault(value, state)
    logarithms = {value.args[0]: state for value, state in owners.items() if value.op == "exp"}
    return logarithms | owners


def _of_states(model: Description, states: list[int], initial: RandomMap, move: RandomMap) -> Description:
    """A model of some states alone, with nothing observed."""
    return replace(
        model,
        layout=StateLayout(None, ((),) * len(states), tuple(model.layout.is_whole[states].tolist())),
        initial=initial,
        transition=move,
        log_observation=ZERO,
        observation=None,
        proposal=None,
        log_proposal=None,
        lookahead=None,
        derive_log_transition=_no_density,
        quantities=None,
    )


def _no_density() -> None:
    return None


def _as_finite(graph: _Graph, chosen: set[int]) -> Split | None:
    split = graph.split(chosen)
    return split if finite_system(split.inner) else None


def _as_linear(graph: _Graph, chosen: set[int]) -> Split | None:
    """Components that are not normal must not read the linear states. The inner model sees noise for them."""
    if (sensor := graph.model.observation) is None:
        return None
    normal = [is_affine([y], NOISE) and not depends_on([y], {Source.UNIFORM}) for y in sensor.values]
    ignored = [component for component, is_normal in enumerate(normal) if not is_normal]
    if not depends_on(sensor.values[normal], STATE) or set(walk(sensor.values[ignored])) & set(
        graph.model.states[list(chosen)]
    ):
        return None
    split = graph.split(chosen)
    inner, seen = split.inner, observed_leaves(len(normal))[1]
    assert inner.observation is not None
    values = inner.observation.values.copy()
    values[ignored] = leaves(Source.NORMAL, len(ignored), len(noise_of(values, Source.NORMAL)))
    inner = replace(inner, observation=replace(inner.observation, values=values).part(range(len(values))))
    if not linear_system(inner):
        return None
    rest = dict.fromkeys(seen[normal], 0) | dict(zip(split.given, split.outer.states, strict=True))
    outer = replace(split.outer, log_observation=substituted(inner.log_observation, rest).item())
    return replace(split, outer=outer, inner=inner, ignored=ignored)

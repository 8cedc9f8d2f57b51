"""The one description of a model, in scalar expressions, from which every filter is derived.

Leaves: `STATE` is the state before a move (or the state observed), `OTHER` the state after it,
`PARAMETER` and `COVARIATE` the flattened inputs, and `DATA` the columns named here. A step is one
sub-step, and only the last sub-step before an observation has its `seen` columns set. In an `IDLE` step no
time passes: see `data/clock/steps.py`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pmc_smc.model.lowering.draws import NoiseSupply, noise_of
from pmc_smc.model.parameters import Input
from pmc_smc.model.past.lags import Lags
from pmc_smc.symbolic.evaluation import evaluate
from pmc_smc.symbolic.expr import NOISE, Expr, Source, equal, every, leaf, truth, walk, where
from pmc_smc.symbolic.matrices import as_array, elementwise, substituted

FIRST_OBSERVED_COLUMN = 6
TIME, INTERVAL, RESTARTS, STEP_START, IDLE, IS_START = (
    leaf(Source.DATA, column) for column in range(FIRST_OBSERVED_COLUMN)
)


def leaves(source: Source, shape: int | tuple[int, ...], first: int = 0, lag: int = 0) -> np.ndarray:
    return as_array([leaf(source, first + i, lag) for i in range(np.prod(shape, dtype=int))]).reshape(shape)


def observed_leaves(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The observation, which holds a harmless value where it is missing, and whether each part is seen."""
    seen = leaves(Source.DATA, size, FIRST_OBSERVED_COLUMN + size)
    return leaves(Source.DATA, size, FIRST_OBSERVED_COLUMN), as_array([truth(flag) for flag in seen])


def lag_leaves(n_lags: int, size: int) -> np.ndarray:
    """`y_past`, as (lag, component). See `Lags`."""
    return leaves(Source.DATA, (n_lags, size), FIRST_OBSERVED_COLUMN + 2 * size + 1)


@dataclass(frozen=True)
class StateLayout:
    """How named and vector states lie in a flat vector. `names` is None unless `initial` was a dict."""

    names: tuple[str, ...] | None
    shapes: tuple[tuple[int, ...], ...]
    integer: tuple[bool, ...]
    hidden: int = 0  # How many more entries follow, which hold past observations and are never reported.

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes)) + self.hidden

    @property
    def is_whole(self) -> np.ndarray:
        """For each entry, whether it is an integer."""
        sizes = [*map(math.prod, self.shapes), self.hidden]
        return np.repeat([*self.integer, False], sizes)

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        """One array a component, from an array whose last axis is the flat state."""
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1], axis=-1)
        return [part.reshape(flat.shape[:-1] + shape) for part, shape in zip(parts, self.shapes, strict=True)]


@dataclass(frozen=True)
class RandomMap:
    """A flat random vector as a function of noise, with the structure that `NoiseSupply` recorded."""

    values: np.ndarray
    correlated: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    probabilities: np.ndarray | None = None  # Set if the vector is one draw from 0..K-1.
    choices: tuple[tuple[Expr, np.ndarray], ...] = ()  # Each such draw within it, and its probabilities.

    @classmethod
    def of(cls, values: np.ndarray, noise: NoiseSupply) -> RandomMap:
        """Noise is renumbered so that none is generated for draws that the values do not use."""
        used = {source: noise_of(values, source) for source in NOISE}
        packed = {old: leaf(source, i) for source in NOISE for i, old in enumerate(used[source])}
        blocks = [
            (marks[kept], covariance[np.ix_(kept, kept)])
            for marks, covariance in noise.correlated
            if (kept := [i for i, mark in enumerate(marks) if mark.args[1] in packed])
        ]
        probabilities = noise.choices.get(values[0]) if len(values) == 1 else None
        choices = tuple((node, noise.choices[node]) for node in walk(values) if node in noise.choices)
        return cls(values, tuple(blocks), probabilities, choices).given(packed)

    def part(self, entries: Iterable[int]) -> RandomMap:
        """Some entries, on noise of their own."""
        noise = NoiseSupply(correlated=list(self.correlated), choices=dict(self.choices))
        return RandomMap.of(self.values[list(entries)], noise)

    def given(self, replacements: dict[Expr, Any]) -> RandomMap:
        return RandomMap(
            substituted(self.values, replacements),
            tuple((substituted(a, replacements), substituted(b, replacements)) for a, b in self.correlated),
            None if self.probabilities is None else substituted(self.probabilities, replacements),
            tuple(
                (substituted(a, replacements).item(), substituted(b, replacements)) for a, b in self.choices
            ),
        )


@dataclass(frozen=True)
class Whole:
    """An array that is a run of columns of the parameters or the covariates, with no expression an entry."""

    source: Source
    column: int
    shape: tuple[int, ...]

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + math.prod(self.shape))


@dataclass(frozen=True, eq=False)
class Description:
    layout: StateLayout
    parameters: tuple[Input, ...]
    covariates: dict[str, Input]
    initial: RandomMap
    transition: RandomMap
    log_observation: Expr  # Of the seen components; zero if there are none.
    observation_shape: tuple[int, ...]
    observation: RandomMap | None  # None where only PyTensor can draw it: see `draw_observation`.
    draw_observation: Callable[..., np.ndarray]
    counted: tuple[bool, ...]  # For each observed component, whether it is a count.
    inseparable: tuple[range, ...]  # Observed components that must be missing together.
    proposal: RandomMap | None
    log_proposal: Expr | None
    lookahead: Expr | None
    derive_log_transition: Callable[[], Expr | None]
    lags: Lags | None = None
    quantities: RandomMap | None = None  # Those of `derived=`, laid out like a dict of states.
    quantity_layout: StateLayout = field(default=StateLayout((), (), ()))
    diffuse: tuple[int, ...] = ()  # The states that have a flat prior at time 0. `initial` gives them zero.
    matrices: dict[str, Whole] | None = None  # If set, these are the model, and the expressions are blanks.

    @property
    def exact_only(self) -> str | None:
        """What only the Kalman filter of a whole series can take, if anything; then the cure."""
        if self.diffuse:
            return "a diffuse start. Give the start a wide normal distribution instead"
        return "a linear model of this size. Use fewer states and components" if self.matrices else None

    @cached_property
    def log_transition(self) -> Expr | None:
        """The log density of moving from `STATE` to `OTHER`, if the transition has one."""
        return self.derive_log_transition()

    @property
    def states(self) -> np.ndarray:
        return leaves(Source.STATE, self.layout.size)

    @property
    def n_observed(self) -> int:
        return math.prod(self.observation_shape)

    @property
    def n_parameters(self) -> int:
        return sum(parameter.size for parameter in self.parameters)

    @property
    def n_data(self) -> int:
        return FIRST_OBSERVED_COLUMN + 2 * self.n_observed + (1 + self.lags.leaves.size if self.lags else 0)

    @property
    def uses_time(self) -> bool:
        return not {TIME, INTERVAL, STEP_START}.isdisjoint(
            walk([*self.transition.values, self.log_observation])
        )

    @cached_property
    def idles(self) -> bool:
        """Whether it allows for idle steps. Models whose rows need none do not pay for that."""
        return IDLE in walk(self.transition.values)

    def idling(self) -> Description:
        """The same model, with a state that stays as it is in an idle step."""
        if self.idles:
            return self
        if self.matrices:
            raise ValueError(
                "A linear model of this size needs the same number of moves before every row. "
                "Give distinct times after `t0`, and `substeps` in place of `max_dt`."
            )
        return replace(
            self,
            transition=self._staying(self.transition),
            proposal=self.proposal and self._staying(self.proposal),
            log_proposal=self.log_move(self.log_proposal, idles=True),
            derive_log_transition=partial(self._derive_staying, self.derive_log_transition),
        )

    def moving(self) -> Description:
        """The model in the steps that are not idle."""
        return replace(self, transition=self.transition.given({IDLE: 0})) if self.idles else self

    def log_move(self, density: Expr | None, idles: bool) -> Expr | None:
        """The log `density` of a move, with all mass on staying if the step is idle."""
        stays = every(map(equal, leaves(Source.OTHER, self.layout.size), self.states, strict=True))
        return where(IDLE, where(stays, 0, -np.inf), density) if idles and density is not None else density

    def _derive_staying(self, derive: Callable[[], Expr | None]) -> Expr | None:
        return self.log_move(derive(), idles=True)

    def _staying(self, move: RandomMap) -> RandomMap:
        chances = move.probabilities
        if chances is not None:
            certain = [where(equal(self.states[0], state), 1, 0) for state in range(len(chances))]
            chances = elementwise(where, IDLE, as_array(certain), chances)
        return replace(move, values=elementwise(where, IDLE, self.states, move.values), probabilities=chances)

    def given(self, replacements: dict[Expr, Any]) -> Description:
        """The same model, with other expressions in place of some leaves."""
        parts = {name: part for name, part in vars(self).items() if isinstance(part, RandomMap | Expr)}
        parts.pop("log_transition", None)  # It is a cached property.
        return replace(
            self,
            draw_observation=partial(_draw_given, self.draw_observation, replacements),
            derive_log_transition=partial(_log_transition_given, self, replacements),
            **{name: _given(part, replacements) for name, part in parts.items()},
        )

    def at(self, expressions: Any, state: np.ndarray) -> np.ndarray:
        """`expressions` with `state` in place of the `STATE` leaves."""
        return substituted(expressions, dict(zip(self.states, state, strict=True)))


def _given(part: RandomMap | Expr | None, replacements: dict[Expr, Any]) -> Any:
    if isinstance(part, RandomMap):
        return part.given(replacements)
    return None if part is None else substituted(part, replacements).item()


def _log_transition_given(model: Description, replacements: dict[Expr, Any]) -> Expr | None:
    return _given(model.log_transition, replacements)


def _draw_given(draw: Callable, replacements: dict[Expr, Any], read: Callable, *arguments: Any) -> np.ndarray:
    def read_old(source: Source, column: int) -> Any:
        return evaluate([replacements.get(leaf(source, column), leaf(source, column))], read)[0]

    return draw(read_old, *arguments)

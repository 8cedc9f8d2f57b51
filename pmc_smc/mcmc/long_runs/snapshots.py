"""What a chain writes into its trace, so that it can go on from there.

PyMC stores no sampler's state, and a step method can write only sample stats. So PMH has a stat of text,
`pmh_state`, which is empty in most draws. In the others it holds a snapshot: the point on the unconstrained
scale, and the state of every step method, random streams included. A chain is a function of that, so
running on from the latest snapshot repeats the few draws after it and then continues them.

What warm-up has fitted is large and never changes, so only full snapshots hold it: in the last tuning draw,
for a run that is killed just after it, and in the next, for a trace that drops its tuning draws.
"""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_name
from pymc.step_methods.compound import BlockedStep, CompoundStep, flatten_steps
from pymc.util import get_random_generator

from pmc_smc.mcmc.long_runs.encoding import as_stored, encode
from pmc_smc.model.pymc_hooks import Step, locals_of, state_of

type Point = dict[str, np.ndarray]
type Tree = tuple[str, list[str]] | list[Tree]  # A step method's class and variables, or a compound.

STAT = "pmh_state"
PLATFORM = f"{version('pmc_smc')} {get_host_cpu_name()}"  # Elsewhere a seed may give another estimate.
_FITTED = ("kernel", "proposal", "tuning")
_WORK_BETWEEN = 1e9  # Nanoseconds that a killed run may have to repeat. A snapshot takes a thousandth.
_DRAW_OVERHEAD = 1e6  # A floor on a draw's cost, as other step methods' is unknown.
_DRAWS_PER_SNAPSHOT_SIZE = 4  # So that snapshots add at most a quarter to a trace.


@dataclass(frozen=True)
class Run:
    """How the chain was set up."""

    steps: Tree
    entropy: Any  # With `spawn_key`, the chain's `SeedSequence`.
    spawn_key: tuple[int, ...]
    tune: int
    platform: str = PLATFORM


@dataclass(frozen=True)
class Snapshot:
    draw: int  # Counted from the first tuning draw.
    next_step: int  # The step methods before this one have made that draw. At the chain's start it is 0.
    stop: int  # The draw at which the run was to end.
    point: Point
    states: list[dict[str, Any]]
    densities: tuple[float, float] | None = None  # PMH's log prior, and its log-likelihood estimate.
    run: Run | None = None  # In a full snapshot.


def tree_of(step: BlockedStep | CompoundStep) -> Tree:
    if isinstance(step, CompoundStep):
        return list(map(tree_of, step.methods))
    return type(step).__qualname__, [variable.name for variable in step.vars]


class Journal:
    """Makes one PMH's snapshots, for one chain. Make it while PyMC sets that chain up.

    Of several PMHs the first writes the start, and the last the rest, when all have ended their warm-up.
    """

    def __init__(self, own: Step, tune: int, draws: int) -> None:
        compound = locals_of(CompoundStep.setup_chain)
        root, rng = compound.get("self", own), get_random_generator(compound.get("rng", own.rng), copy=False)
        self._steps = flatten_steps(root)
        self._place = self._steps.index(own)
        writers = [step for step in self._steps if isinstance(step, Step)]
        self._writes_rest = own is writers[-1]
        seed: Any = rng.bit_generator.seed_seq
        self.run = Run(tree_of(root), seed.entropy, seed.spawn_key, tune)
        self.stop = tune + draws
        self._first_states = as_stored(list(map(encodable, self._steps))) if own is writers[0] else None

    def start(self, point: Point) -> str:
        """`point` is what PMH is first given, so only the variables that have not yet moved are kept."""
        if self._first_states is None:
            return ""
        unmoved = {v.name: point[v.name] for step in self._steps[self._place :] for v in step.vars}
        return encode(Snapshot(0, 0, self.stop, unmoved, self._first_states, run=self.run))

    def is_milestone(self, draw: int) -> bool:
        return draw in (self.run.tune - 1, self.run.tune, self.stop - 1)

    def interval(self, point: Point, draw_cost: float) -> int:
        """Draws until the next snapshot."""
        n_stats = sum(len(step.stats_dtypes_shapes) for step in self._steps)
        draw_size = 8 * (n_stats + sum(map(np.size, point.values())))
        by_size = _DRAWS_PER_SNAPSHOT_SIZE * len(encode([point, self._states(full=False)])) / draw_size
        return int(max(1, by_size, _WORK_BETWEEN / (draw_cost + _DRAW_OVERHEAD)))

    def write(self, draw: int, point: Point, densities: tuple[float, float]) -> str:
        if not self._writes_rest:
            return ""
        full = draw <= self.run.tune
        run = self.run if full else None
        return encode(Snapshot(draw, self._place + 1, self.stop, point, self._states(full), densities, run))

    def _states(self, full: bool) -> list[dict[str, Any]]:
        return [encodable(step, without=("tuning",) if full else _FITTED) for step in self._steps]


def encodable(step: BlockedStep, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """A step method's state. Another library's may hold objects that cannot be stored, and must not fail."""
    state = {name: value for name, value in state_of(step).items() if name not in without}
    return state if isinstance(step, Step) else {k: v for k, v in state.items() if _can_encode(v)}


def _can_encode(value: Any) -> bool:
    try:
        as_stored(value)
    except TypeError, LookupError:
        return False
    return True

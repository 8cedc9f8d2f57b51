"""A step method that takes each chain up where its trace left it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep, CompoundStep, flatten_steps

from pmc_smc.mcmc.long_runs.snapshots import Point, Run, Snapshot, Tree, tree_of
from pmc_smc.model.pymc_hooks import restore_state


class Relay(CompoundStep):
    """PyMC runs all chains for equally many draws, so each idles until the draw of its own snapshot.

    `ends` are where the chains' stored draws end, and `stop` is where all will. With `reseed`, the draws
    that are new use the random streams that PyMC gives, and not the trace's.
    """

    def __init__(
        self,
        root: BlockedStep | CompoundStep,
        snapshots: Sequence[Snapshot],
        ends: Sequence[int],
        stop: int,
        reseed: bool,
    ) -> None:
        super().__init__(flatten_steps(root))
        self.root, self.snapshots, self.ends, self.stop, self.reseed = root, snapshots, ends, stop, reseed
        self.first = min(snapshot.draw for snapshot in snapshots)

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        self._chain, self._draw, self._fresh = rng.bit_generator.seed_seq.spawn_key[-1], self.first, rng
        snapshot = self.snapshots[self._chain]
        run = self._run = snapshot.run
        assert run
        own = np.random.default_rng(np.random.SeedSequence(run.entropy, spawn_key=run.spawn_key))
        own.integers(2**30)  # As pm.sample does, for the initial point.
        if snapshot.next_step:
            self.root.setup_chain(own, run.tune, self.stop - run.tune)
        for method, state in zip(self.methods, snapshot.states, strict=True):
            restore_state(method, state)
        if not snapshot.next_step:
            self.root.setup_chain(own, run.tune, self.stop - run.tune)

    def reset_tuning(self) -> None:
        """PyMC's driver knows nothing of this chain's warm-up."""

    stop_tuning = reset_tuning

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        snapshot, draw, done = self.snapshots[self._chain], self._draw, 0
        self._draw += 1
        if draw < snapshot.draw:
            done = len(self.methods)
        elif draw == snapshot.draw:
            point, done = point | snapshot.point, snapshot.next_step
        if draw >= snapshot.draw and self._run and draw == self._run.tune:
            self.root.stop_tuning()
        if self.reseed and draw == self.ends[self._chain]:
            for method, rng in zip(self.methods, self._fresh.spawn(len(self.methods)), strict=True):
                method.rng.bit_generator.state = type(method.rng.bit_generator)(rng.integers(2**63)).state
        stats = [_blank(dtypes) for method in self.methods[:done] for dtypes in method.stats_dtypes]
        for method in self.methods[done:]:
            point, own = method.step(point)
            stats += own
        for own in stats[:-1]:
            own.pop("model_logp", None)  # As in any compound step, only the last one's is the draw's.
        return point, stats


def _blank(dtypes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: None if np.dtype(kind) == object else np.zeros((), kind)[()] for name, kind in dtypes.items()
    }


def unstarted(start: Snapshot, later: int) -> Snapshot:
    """The start of the chain that comes so many after the one with this `start`."""
    run: Run = start.run  # type: ignore[assignment]
    return replace(start, run=replace(run, spawn_key=(*run.spawn_key[:-1], run.spawn_key[-1] + later)))


def build_steps(tree: Tree, model: pm.Model, given: Sequence[BlockedStep]) -> BlockedStep | CompoundStep:
    """The step methods that a trace names: those `given`, and new ones of classes that are loaded."""
    if isinstance(tree, list):
        return CompoundStep([build_steps(branch, model, given) for branch in tree])
    for step in given:
        if tree_of(step) == tree:
            return step
    name, names = tree
    kind = next((kind for kind in _subclasses(BlockedStep) if kind.__qualname__ == name), None)
    if kind is None:
        raise ValueError(f"The step method {name}, which moved {names}, is not loaded. Give it as `step`.")
    values = {value.name: value for value in model.value_vars}
    return kind([values[name] for name in names], model=model, **({"blocked": True} if names[1:] else {}))


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)

"""The chain of a large panel. Each move runs every filter once, and NumPy does the rest for all at once.

A sweep has two kinds of move:

- Every group proposes its own parameters and a fresh seed, and accepts or rejects alone. So it bears the
  noise of one series only, however many there are.
- The shared parameters move with all seeds held, and carry the groups' own along (`conditionals.py`).
  The noise that they bear is that of a difference between two nearby points, which largely cancels. The
  more series there are, the nearer the points.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.filters.choice import fresh_seeds
from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.loop.chain_records import BLOCK, Task
from pmc_smc.mcmc.panel.conditionals import Conditionals, Gaussians
from pmc_smc.mcmc.panel.partition import Partition
from pmc_smc.mcmc.panel.proposals import FittedSteps, Leaps, step
from pmc_smc.mcmc.settings.panel import GroupSteps
from pmc_smc.mcmc.target import Target


@dataclass(frozen=True, kw_only=True)
class PanelKernel(Kernel):
    """Its one block is that of the shared parameters."""

    partition: Partition
    shared_steps: tuple[FittedSteps, ...] = ()  # Each move takes one at random.
    own_steps: tuple[FittedSteps, ...] = ()  # Likewise, or else a step on the conditionals.
    conditionals: Conditionals | None = None  # None if no group has parameters of its own.
    leaps: Leaps | None = None


@dataclass(frozen=True)
class PanelState:
    position: np.ndarray
    output: np.ndarray
    logliks: np.ndarray  # Of each series.
    gaussians: Gaussians | None

    @property
    def height(self) -> float:
        """The log density of theta and of the whitened own parameters."""
        volume = self.gaussians.log_volumes.sum() if self.gaussians else 0.0
        height = self.output[0] + self.logliks.sum() + volume
        return float(height) if height < np.inf else -np.inf


class Tally:
    """Each group's acceptances of each kind of step."""

    def __init__(self, n_kinds: int, n_groups: int) -> None:
        self._tried, self._accepted = np.zeros((n_kinds, 1)), np.zeros((n_kinds, n_groups))

    def add(self, kind: int | np.integer, accepted: bool | np.ndarray) -> None:
        self._tried[kind] += 1
        self._accepted[kind] += accepted

    @property
    def rates(self) -> np.ndarray:
        return self._accepted / np.maximum(self._tried, 1)


class PanelChain(Chain):
    """Runs a `PanelKernel`, and any other as `Chain` does."""

    is_entangled = False  # The groups have proved not to be independent.

    def settle(self) -> None:
        super().settle()
        self._gaussians: Gaussians | None = None
        self._has_noise = any(choice.method.kind.noises for choice in self.choices)

    def move_to(self, position: np.ndarray, seeds: np.ndarray) -> None:
        super().move_to(position, seeds)
        self._gaussians = None

    def load(self, kernel: Kernel, task: Task = Task.SAMPLE) -> None:
        self._gaussians = None
        if not isinstance(kernel, PanelKernel):
            return super().load(kernel, task)
        self.kernel, self.panel, self.partition = kernel, kernel, kernel.partition
        self.blocks, self._rejections = np.zeros(1, BLOCK), np.zeros(kernel.partition.count, int)
        self.shared_tally = Tally(len(kernel.shared_steps), 1)
        self.own_tally = Tally(len(kernel.own_steps) + 1, kernel.partition.count)
        groups = kernel.partition.units
        self._renewal = GroupSteps.renewed / np.bincount(groups)[groups]
        if not kernel.conditionals:  # A move that held the seeds would do nothing.
            self._renewal /= GroupSteps.renewed
        self._unit_of_seed = np.repeat(np.arange(len(groups)), self.units["n_seeds"])
        if kernel.conditionals:
            self._design = kernel.conditionals.reference.design()

    def run(self, sweeps: int, rng: np.random.Generator) -> None:
        if not isinstance(self.kernel, PanelKernel):
            return super().run(sweeps, rng)
        with np.errstate(all="ignore"):
            for _ in range(sweeps):
                self.move_groups(rng)
                for _ in range(self.kernel.blocks[0].repeats * bool(self.kernel.shared_steps)):
                    self._move_shared(rng)

    @property
    def theta(self) -> np.ndarray:
        """The shared parameters."""
        return self.position[self.partition.shared]

    def logliks(self, output: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Each series' estimate, by the filters that the chain holds."""
        tables = np.split(seeds, np.cumsum([table.size for table in self.seed_tables])[:-1])
        self.record["filter_runs"] += len(self.units)
        return np.concatenate(
            [
                likelihood.estimator.rerun(likelihood.inputs(output), table.reshape(len(held), -1))
                for likelihood, table, held in zip(self.likelihoods, tables, self.seed_tables, strict=True)
            ]
        )

    def fresh_seeds(self, rng: np.random.Generator) -> np.ndarray:
        return fresh_seeds(self.units["choice"][self._unit_of_seed], rng, len(self.seeds))

    def placed(self, theta: np.ndarray | None = None, own: np.ndarray | None = None) -> np.ndarray:
        """The position with other shared or own parameters."""
        position = self.position.copy()
        for coordinates, values in ((self.partition.shared, theta), (self.partition.own, own)):
            if values is not None:
                position[coordinates] = values
        return position

    def log_priors(self, output: np.ndarray) -> np.ndarray:
        """Each group's terms of the log density, other than its filters."""
        terms = self.target.terms
        return self.partition.totals(output[terms], self.partition.outputs[terms])

    def gaussians_at(self, theta: np.ndarray) -> Gaussians | None:
        if not self.panel.conditionals:
            return None
        priors = [self.log_priors(self.target.function(self.placed(theta, own))) for own in self._design]
        return self.panel.conditionals.at(theta, np.array(priors)[:, : len(self.partition.own)])

    @property
    def state(self) -> PanelState:
        self._gaussians = self._gaussians or self.gaussians_at(self.theta)
        return PanelState(self.position, self.output, self.units["loglik"], self._gaussians)

    def take(self, state: PanelState) -> None:
        self.position[:], self.output[:], self.units["loglik"] = state.position, state.output, state.logliks
        self.record["loglik"], self._gaussians = state.logliks.sum(), state.gaussians

    def carried(self, theta: np.ndarray) -> PanelState:
        """The state with these shared parameters, the own ones carried along, and the seeds held."""
        before, after = self.state.gaussians, self.gaussians_at(theta)
        own = after.colour(before.whiten(self.position[self.partition.own])) if before and after else None
        output = self.target.function(position := self.placed(theta, own))
        is_possible = np.isfinite(output[0])
        logliks = self.logliks(output, self.seeds) if is_possible else np.full(len(self.units), -np.inf)
        return PanelState(position, output, logliks, after)

    def _move_shared(self, rng: np.random.Generator) -> None:
        kind, counts, accepted = rng.integers(len(self.panel.shared_steps)), self.blocks[0], False
        (theta,), (log_ratio,) = self.panel.shared_steps[kind].propose(self.theta[None], rng)
        if log_ratio > -np.inf:
            proposed = self.carried(theta)
            if accepted := np.log(rng.random()) < proposed.height - self.state.height + log_ratio:
                self.take(proposed)
        self.shared_tally.add(kind, accepted)
        counts["rejections"] = 0 if accepted else counts["rejections"] + 1
        self._count(accepted, counts["rejections"])

    def _count(self, accepted: float, rejections: int) -> None:
        record = self.record
        record["moves"] += 1
        record["accepted"] += accepted
        record["longest_rejection"] = max(record["longest_rejection"], rejections)

    def move_groups(self, rng: np.random.Generator) -> None:
        held, partition, log_ratios = self.state, self.partition, np.zeros(self.partition.count)
        is_renewed = (rng.random(len(self.units)) < self._renewal)[self._unit_of_seed]
        seeds, proposed = np.where(is_renewed, self.fresh_seeds(rng), self.seeds), held
        kind = rng.integers(len(self.panel.own_steps) + 1)
        if held.gaussians:
            own, log_ratios[: len(partition.own)] = self._propose_own(kind, held.gaussians, rng)
            proposed = replace(held, position=(new := self.placed(own=own)), output=self.target.function(new))
            log_ratios += self.log_priors(proposed.output) - self.log_priors(held.output)
        logliks = self.logliks(proposed.output, seeds) if held.gaussians or self._has_noise else held.logliks
        log_ratios += partition.totals(logliks - held.logliks, partition.units)
        accepted = (np.log(rng.random(partition.count)) < log_ratios) & (log_ratios < np.inf)
        merged = held
        if held.gaussians:
            # Both this and the move back must split as the partition says. Then it need not be trusted.
            if (found := self._merged(held, proposed, accepted)) and self._merged(held, proposed, ~accepted):
                merged = found
            else:
                self.is_entangled, accepted[:] = True, False
        is_taken = accepted[partition.units]
        self.take(replace(merged, logliks=np.where(is_taken, logliks, held.logliks)))
        np.copyto(self.seeds, seeds, where=is_taken[self._unit_of_seed])
        self.own_tally.add(kind, accepted)
        self._rejections = np.where(accepted, 0, self._rejections + 1)
        self._count(accepted.mean(), self._rejections.max())

    def _merged(self, held: PanelState, proposed: PanelState, chosen: np.ndarray) -> PanelState | None:
        """The chosen groups from one state and the rest from the other, if their outputs merge likewise."""
        own = self.partition.own
        values = np.where(chosen[: len(own), None], proposed.position[own], held.position[own])
        output = self.target.function(position := self.placed(own=values))
        expected = np.where(np.append(chosen, False)[self.partition.outputs], proposed.output, held.output)
        is_same = np.all((output[1:] == expected[1:]) | (np.isnan(output[1:]) & np.isnan(expected[1:])))
        return replace(held, position=position, output=output) if is_same else None

    def _propose_own(
        self, kind: np.integer, gaussians: Gaussians, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        old = self.position[self.partition.own]
        if kind < len(self.panel.own_steps):
            new, log_ratios = self.panel.own_steps[kind].propose(old, rng)
        else:
            new, log_ratios = step(old, gaussians, GroupSteps.correlations[0], rng)
        if leaps := self.panel.leaps:
            groups = leaps.choose(rng)
            new[groups], log_ratios[groups] = leaps.propose(groups, old[groups], rng)
        return new, log_ratios


def chain_for(target: Target, position: np.ndarray) -> Chain:
    return (PanelChain if target.is_large_panel else Chain)(target, position)

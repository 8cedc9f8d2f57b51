"""The Python side of the compiled chain: it owns the memory, and loads states, filters and proposals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmc_smc.distributions.choice import Choice
from pmc_smc.kernels.chain_loop import iterate
from pmc_smc.kernels.chain_records import BLOCK, CHAIN, UNIT, Phase
from pmc_smc.kernels.jit import native
from pmc_smc.kernels.job import N_STREAMS
from pmc_smc.kernels.particle_filter import NANOSECONDS_PER_CALL, ParticleFilter, row_addresses
from pmc_smc.kernels.proposing import scratch_size
from pmc_smc.kernels.simd.intrinsics import CALL_SIGNATURE
from pmc_smc.sampling.blocks import Block, Kernel
from pmc_smc.sampling.target import Target

_LONGEST_SILENT_MOVE = 5 * NANOSECONDS_PER_CALL
_MOVE_COST, _PYTHON_MOVE_COST = 1e3, 2e4


@dataclass(frozen=True)
class Samples:
    """Points with their log densities. `kinds` is each trial's `Move`, or each state's log-likelihood."""

    points: np.ndarray
    log_densities: np.ndarray
    kinds: np.ndarray

    @classmethod
    def join(cls, parts: Sequence["Samples"]) -> "Samples":
        return cls(
            *(np.concatenate([getattr(part, name) for part in parts]) for name in cls.__dataclass_fields__)
        )


class Chain:
    """A state (`position`, `seeds`), the estimate held there, and a kernel to move it.

    A unit is one series of one state-space variable. `seeds` holds every unit's, in order.
    """

    def __init__(self, target: Target, position: np.ndarray) -> None:
        self.target, self.likelihoods = target, target.likelihoods
        self.position, self._proposal = position.copy(), position.copy()
        self.output = target.function(position).copy()
        self._proposed_output = self.output.copy()
        self._frame = target.function.frame(self._proposal, self._proposed_output)
        self._scratch = np.zeros(scratch_size(target.size))
        self._iterate = native(iterate, CALL_SIGNATURE).ctypes

        estimators = [likelihood.estimator for likelihood in self.likelihoods]
        self.unit_ends = np.cumsum([0, *(estimator.n_series for estimator in estimators)])
        self.units = np.zeros(self.unit_ends[-1], UNIT)
        seed_ends = np.cumsum([estimator.n_series * estimator.n_blocks for estimator in estimators])
        self.seeds = np.zeros(seed_ends[-1])
        parts = np.split(self.seeds, seed_ends[:-1])
        self.seed_tables = [part.reshape(e.n_series, -1) for part, e in zip(parts, estimators, strict=True)]
        for likelihood, units, seeds in zip(
            self.likelihoods, self.by_term(self.units), self.seed_tables, strict=True
        ):
            series, tables = np.arange(len(units)), likelihood.fixed.covariates
            n_values = likelihood.covariates.stop - likelihood.covariates.start
            units["n_parameters"] = width = likelihood.fixed.parameters.shape[1]
            units["parameters"] = likelihood.parameters.start + series * width
            units["n_covariates"] = tables.shape[1] if n_values else 0
            units["covariates"] = likelihood.covariates.start + series % len(tables) * (
                n_values // len(tables)
            )
            units["substeps"] = likelihood.estimator.spec.substeps
            units["seeds"], units["n_seeds"] = row_addresses(seeds), seeds.shape[1]

        self._records = np.zeros(1, CHAIN)
        self.record, self._address = self._records[0], self._records.ctypes.data
        self._set(position=self.position, proposal=self._proposal, output=self.output, frame=self._frame)
        self._set(proposed_output=self._proposed_output, scratch=self._scratch, units=self.units)
        self._set(size=target.size, n_outputs=len(self.output), n_units=len(self.units))
        self._set(evaluate=target.function.address)
        self.choices: list[Choice] = []
        self.filters: list[tuple[ParticleFilter, int]] = []

    def _set(self, **fields: int | np.ndarray) -> None:
        for name, value in fields.items():
            self.record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value

    def by_term(self, per_unit: Sequence | np.ndarray) -> list:
        return [per_unit[first:last] for first, last in zip(self.unit_ends, self.unit_ends[1:], strict=False)]

    @property
    def log_density(self) -> float:
        return self.output[0] + self.record["loglik"]

    def compile(self) -> None:
        """Compile every filter that tuning might choose."""
        for likelihood in self.likelihoods:
            for method in likelihood.estimator.spec.methods():
                likelihood.estimator.filter(method, likelihood.fixed)

    def move_to(self, position: np.ndarray, seeds: np.ndarray) -> None:
        """Follow another step method. If it changed no filter's inputs, the estimate is still held."""
        inputs, same_seeds = self.output[1:].tobytes(), np.array_equal(seeds, self.seeds)
        self.position[:], self._proposal[:], self.seeds[:] = position, position, seeds
        self.output[:] = self.target.function(position)
        if not same_seeds or self.output[1:].tobytes() != inputs:
            self.settle()

    def reseed(self, choices: Sequence[Choice], rng: np.random.Generator) -> None:
        """Switch each unit to a filter, with fresh seeds and so a fresh estimate."""
        for seeds, own in zip(self.seed_tables, self.by_term(choices), strict=True):
            seeds[:] = [choice.fresh_seeds(rng, seeds.shape[1]) for choice in own]
        self.settle()

    def settle(self) -> None:
        """Take up `position` and `seeds` as they now stand: the filters that they name, and the estimate."""
        self._proposal[:], self.output[:] = self.position, self.target.function(self.position)
        self.choices, self.filters = [], []
        for likelihood, units, seeds in zip(
            self.likelihoods, self.by_term(self.units), self.seed_tables, strict=True
        ):
            estimator, inputs = likelihood.estimator, likelihood.inputs(self.output)
            units["loglik"] = estimator.loglik(inputs, seeds) if np.isfinite(self.output[0]) else -np.inf
            choices = [estimator.spec.choice(seed) for seed in seeds[:, 0]]
            filters = estimator.loaded(inputs, seeds, choices)
            units["job"] = [loaded.addresses[series] for series, loaded in enumerate(filters)]
            units["choice"] = [choice.bits() for choice in choices]
            self.choices += choices
            self.filters += [(loaded, series) for series, loaded in enumerate(filters)]
        self.record["loglik"], self.record["advance"] = (
            self.units["loglik"].sum(),
            self.filters[0][0].advance.address,
        )
        self.run_costs = np.array(
            [f.cost(c.n_particles, s) for (f, s), c in zip(self.filters, self.choices, strict=True)]
        )
        self._costliest_move = self.run_costs.sum() + _MOVE_COST

    def shift_seeds(self, rng: np.random.Generator) -> None:
        """Add one random offset to all of a long series' seeds, which changes none of its streams.

        Correlated PMH renews streams slowly by design. Stored bare they would fail PyMC's convergence
        checks in every run, whereas any harm that their slowness does shows in the parameters' own ESS.
        """
        for seeds in self.seed_tables:
            if seeds.shape[1] > 1:
                shift = rng.integers(N_STREAMS) / N_STREAMS
                seeds += np.where(seeds < 1 - shift, shift, shift - 1)

    def share_estimate(self) -> None:
        """Let the model's log density, which other step methods call, reuse the held estimate."""
        for likelihood, units, seeds in zip(
            self.likelihoods, self.by_term(self.units), self.seed_tables, strict=True
        ):
            likelihood.estimator.remember(likelihood.inputs(self.output), seeds, units["loglik"])

    def load(self, kernel: Kernel, searching: bool = False) -> None:
        """Use `kernel` from here on, with its counters at zero."""
        self.kernel, self.blocks = kernel, np.zeros(len(kernel.blocks), BLOCK)
        self.axis_scales = [np.ones(len(block.coordinates)) for block in kernel.blocks]
        self._arrays: list[np.ndarray] = [
            np.repeat(np.arange(len(kernel.blocks)), [block.repeats for block in kernel.blocks])
        ]
        for record, block, scales in zip(self.blocks, kernel.blocks, self.axis_scales, strict=True):
            self._fill(record, block, scales)
        self._set(blocks=self.blocks, schedule=self._arrays[0], n_slots=len(self._arrays[0]), slot=0)
        self._set(
            searching=searching,
            shear=kernel.shear,
            sheared_by=kernel.shared,
            n_sheared_by=kernel.shear.shape[1],
        )

    def _fill(self, record: np.void, block: Block, axis_scales: np.ndarray) -> None:
        proposal = block.proposal
        root, table = (
            np.ascontiguousarray(proposal.root),
            proposal.mixture.table() if proposal.mixture else np.empty(0),
        )
        self._arrays += [root, table]
        record["coordinates"], record["size"] = block.coordinates.ctypes.data, len(block.coordinates)
        record["first_unit"], record["n_units"] = block.units.start, len(block.units)
        record["seeds_refreshed"], record["shears"] = block.seeds_refreshed, block.shears
        record["root"], record["axis_scales"] = root.ctypes.data, axis_scales.ctypes.data
        record["components"], record["n_components"] = table.ctypes.data, len(table)
        record["walk_scale"], record["independent_share"] = proposal.walk_scale, proposal.independent_share

    def sweep_cost(self) -> float:
        """Rough nanoseconds for one move of every block."""
        move = _MOVE_COST if self.record["evaluate"] else _PYTHON_MOVE_COST
        return sum(
            b.repeats * (move + self.run_costs[b.units.start : b.units.stop].sum())
            for b in self.kernel.blocks
        )

    def run(self, sweeps: int, rng: np.random.Generator) -> None:
        record, address = self.record, self._address
        record["key"] = rng.bit_generator.random_raw() >> 1
        moves = sweeps * int(record["n_slots"])
        if record["evaluate"] and self._costliest_move < _LONGEST_SILENT_MOVE:
            at_once = int(NANOSECONDS_PER_CALL / self._costliest_move) + 1
            for done in range(0, moves, at_once):
                self._iterate(address, Phase.ALL, min(at_once, moves - done))
            return
        for _ in range(moves):
            self._iterate(address, Phase.PROPOSE, 1)
            self._proposed_output[:] = self.target.function(self._proposal)
            if self._costliest_move < _LONGEST_SILENT_MOVE:
                self._iterate(address, Phase.STAGE | Phase.FILTER | Phase.DECIDE, 1)
                continue
            self._iterate(address, Phase.STAGE, 1)
            for unit in np.flatnonzero(self.units["pending"]):
                self.filters[unit][0].run(self.filters[unit][1])
            self._iterate(address, Phase.DECIDE, 1)

    def observe(self, sweeps: int, rng: np.random.Generator) -> tuple[Samples, Samples]:
        """Run, and give the state after each sweep and, for a kernel of one block, each proposal."""
        states, trials = (
            np.empty((sweeps * wanted, self.target.size + 2)) for wanted in (1, len(self.blocks) == 1)
        )
        self._set(states=states, n_states=0, trials=trials if len(trials) else 0, n_trials=0)
        try:
            self.run(sweeps, rng)
        finally:
            self._set(states=0, trials=0)
        return Samples(states[:, :-2], *states[:, -2:].T), Samples(trials[:, :-2], *trials[:, -2:].T)

"""The Python side of the compiled chain: it owns the memory, and loads states, filters and proposals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmc_smc.distributions.choice import FITTED_FILTERS, Choice
from pmc_smc.distributions.safety import needs_comparison, referee
from pmc_smc.kernels.chain_loop import iterate
from pmc_smc.kernels.chain_records import BLOCK, CHAIN, N_COUNTERS, SAMPLE_TAIL, SCREEN, UNIT, Move, Phase
from pmc_smc.kernels.jit import native
from pmc_smc.kernels.job import N_STREAMS
from pmc_smc.kernels.particle_filter import NANOSECONDS_PER_CALL, ParticleFilter, row_addresses
from pmc_smc.kernels.proposing import scratch_size
from pmc_smc.kernels.simd.intrinsics import CALL_SIGNATURE
from pmc_smc.sampling.blocks import Block, Kernel, joint_kernel
from pmc_smc.sampling.particle_rule import ParticleRule
from pmc_smc.sampling.proposals import Mixture
from pmc_smc.sampling.surrogate import Surrogate
from pmc_smc.sampling.target import Target

_LONGEST_SILENT_MOVE = 5 * NANOSECONDS_PER_CALL
_MOVE_COST, _PYTHON_MOVE_COST = 1e3, 2e4
_SCREENING_SHARE, _FEWEST_STEPS, _MOST_STEPS = 0.12, 5, 60  # The share is of a filter run's cost.


@dataclass(frozen=True)
class Samples:
    """States or proposals of a chain, a row each."""

    table: np.ndarray

    @classmethod
    def join(cls, parts: Sequence["Samples"]) -> "Samples":
        return cls(np.concatenate([part.table for part in parts]))

    @property
    def points(self) -> np.ndarray:
        return self.table[:, :-SAMPLE_TAIL]

    @property
    def log_densities(self) -> np.ndarray:
        return self.table[:, -3]

    @property
    def logliks(self) -> np.ndarray:
        return self.table[:, -2]

    def independent(self) -> "Samples":
        """The proposals that came from the mixture."""
        return Samples(self.table[self.table[:, -1] == Move.INDEPENDENT])


def _store(record: np.void, **fields: float | np.ndarray) -> None:
    """Arrays go in as their addresses."""
    for name, value in fields.items():
        record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value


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
        self.counters = self._records.view(float)[-N_COUNTERS:]
        self._set(position=self.position, proposal=self._proposal, output=self.output, frame=self._frame)
        self._set(proposed_output=self._proposed_output, scratch=self._scratch, units=self.units)
        self._set(size=target.size, n_outputs=len(self.output), n_units=len(self.units))
        self._set(evaluate=target.function.address)
        self._is_compiled = bool(target.function.address)
        self.kernel = joint_kernel(target.size, len(self.units))
        self._loads: list[int] = []
        self.choices: list[Choice] = []
        self.filters: list[tuple[ParticleFilter, int]] = []

    def _set(self, **fields: float | np.ndarray) -> None:
        _store(self.record, **fields)

    def by_term(self, per_unit: Sequence | np.ndarray) -> list:
        return [per_unit[first:last] for first, last in zip(self.unit_ends, self.unit_ends[1:], strict=False)]

    @property
    def log_density(self) -> float:
        return self.output[0] + self.record["loglik"]

    def compile(self) -> None:
        """Compile every filter that tuning might choose."""
        for likelihood in self.likelihoods:
            estimator, methods = likelihood.estimator, likelihood.estimator.spec.methods()
            compares = (
                len(methods) > 1 and methods[-1].filter in FITTED_FILTERS and needs_comparison(estimator)
            )
            for method in [*methods, referee(estimator)] if compares else methods:
                estimator.filter(method, likelihood.fixed)

    def move_to(self, position: np.ndarray, seeds: np.ndarray) -> None:
        """Follow another step method. If it changed no filter's inputs, the estimate is still held."""
        inputs, same_seeds = self.output[1:].tobytes(), np.array_equal(seeds, self.seeds)
        self.position[:], self._proposal[:], self.seeds[:] = position, position, seeds
        self.output[:] = self.target.function(position)
        if not same_seeds or self.output[1:].tobytes() != inputs:
            self.settle()
        self.reclaim_filters()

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
        self._costliest_move = float(self.run_costs.sum()) + _MOVE_COST
        self._loads = [likelihood.estimator.loads for likelihood in self.likelihoods]

    def reclaim_filters(self) -> None:
        """Set the filters up again if another step method has run them, maybe with other particle counts."""
        if self._loads != [likelihood.estimator.loads for likelihood in self.likelihoods]:
            self.settle()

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
        self._schedule = np.repeat(np.arange(len(kernel.blocks)), [block.repeats for block in kernel.blocks])
        self._arrays: list[np.ndarray] = []  # What the records point to.
        self._screening_cost = 0.0
        for record, block, scales in zip(self.blocks, kernel.blocks, self.axis_scales, strict=True):
            self._fill(record, block, scales)
        self._set(blocks=self.blocks, schedule=self._schedule, n_slots=len(self._schedule), slot=0)
        self._set(
            searching=searching,
            shear=kernel.shear,
            sheared_by=kernel.shared,
            n_sheared_by=kernel.shear.shape[1],
        )
        self._set(n_levels=0)
        if rule := kernel.particle_rule:
            self._follow_rule(rule)

    def _follow_rule(self, rule: ParticleRule) -> None:
        (likelihood,), self.choices = self.likelihoods, [rule.typical]
        loaded = likelihood.estimator.filter(rule.typical.method, likelihood.inputs(self.output))
        jobs = loaded.resized_jobs([choice.n_particles for choice in rule.choices])
        tables = {
            "level_jobs": row_addresses(jobs),
            "level_choices": np.array([c.bits() for c in rule.choices]),
        }
        self._arrays += [jobs, *tables.values(), *loaded.workspace.values()]
        self._set(**tables, n_levels=len(jobs), level_slopes=rule.slopes, level_intercept=rule.intercept)
        self.run_costs = np.array([loaded.cost(rule.typical.n_particles)])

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
        chart, n_charted = (
            (mixture.chart, len(mixture.weights)) if (mixture := proposal.mixture) else (None, 0)
        )
        self._arrays.append(rates := chart.rates if chart else np.zeros(len(root)))
        _store(record, rates=rates, n_charted=n_charted if chart else 0)
        if mixture and block.surrogate:
            _store(record, screen=self._screen(mixture, block.surrogate))

    def _screen(self, mixture: Mixture, surrogate: Surrogate) -> np.ndarray:
        screen, n_terms = np.zeros(1, SCREEN), len(surrogate.coefficients)
        memory = {"terms": np.zeros(n_terms + self.target.size)}
        if prior := self.target.prior:
            log_prior = prior(self.position)
            memory |= {"log_prior": log_prior, "prior_frame": prior.frame(self._proposal, log_prior)}
            screen["prior"] = prior.address
        steps, self._screening_cost = self.screening(mixture, surrogate)
        self._arrays += [screen, *memory.values()]
        _store(screen[0], **vars(surrogate), **memory, n_terms=n_terms, steps=steps)
        return screen

    def screening(self, mixture: Mixture, surrogate: Surrogate) -> tuple[int, float]:
        """How many steps to take on a surrogate, and rough nanoseconds for them all."""
        size, prior = self.target.size, self.target.prior
        step = (
            200
            + 60 * size
            + (len(mixture.weights) + 3) * (30 + size**2 / 2)
            + 2 * len(surrogate.coefficients)
        )
        step += prior.cost if prior else 0
        fewest = min(_FEWEST_STEPS + size, 2.5 * _FEWEST_STEPS)
        steps = int(np.clip(_SCREENING_SHARE * self.run_costs.sum() / step, fewest, _MOST_STEPS))
        return steps, steps * step

    def sweep_cost(self) -> float:
        """Rough nanoseconds for one move of every block."""
        move = _MOVE_COST if self._is_compiled else _PYTHON_MOVE_COST
        move += self._screening_cost
        return sum(
            b.repeats * (move + self.run_costs[b.units.start : b.units.stop].sum())
            for b in self.kernel.blocks
        )

    def run(self, sweeps: int, rng: np.random.Generator) -> None:
        record, address = self.record, self._address
        record["key"] = rng.bit_generator.random_raw() >> 1
        moves = sweeps * len(self._schedule)
        if self._is_compiled and self._costliest_move < _LONGEST_SILENT_MOVE:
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
            np.empty((sweeps * wanted, self.target.size + SAMPLE_TAIL))
            for wanted in (1, len(self.blocks) == 1)
        )
        self._set(states=states, n_states=0, trials=trials if len(trials) else 0, n_trials=0)
        try:
            self.run(sweeps, rng)
        finally:
            self._set(states=0, trials=0)
        return Samples(states), Samples(trials)

    def rehearse(self, kernel: Kernel, count: int, rng: np.random.Generator) -> Samples:
        """Draws from a screened block's mixture, with the surrogate's log density. No filter runs.

        In place of the log-likelihood is the log of the surrogate over the mixture.
        """
        self.load(kernel)
        self._set(trials=(table := np.empty((count, self.target.size + SAMPLE_TAIL))))
        self._set(key=rng.bit_generator.random_raw() >> 1)
        self._iterate(self._address, Phase.REHEARSE, count)
        self._set(trials=0)
        return Samples(table)

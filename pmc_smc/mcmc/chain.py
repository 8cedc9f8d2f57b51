"""The Python side of the compiled chain: it owns the state, and loads filters and kernels."""

from collections.abc import Sequence

import numpy as np

from pmc_smc.filters.choice import Choice, fresh_seeds
from pmc_smc.machine.jit import native
from pmc_smc.machine.memory import Records, fenced
from pmc_smc.machine.particles.job import N_STREAMS, STREAM_SCALE
from pmc_smc.machine.particles.particle_filter import NANOSECONDS_PER_CALL, ParticleFilter
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE
from pmc_smc.mcmc.kernel.blocks import Kernel, joint_kernel, starts_with_leapfrog
from pmc_smc.mcmc.kernel.records import store_kernel, surrogate_record, surrogate_tries
from pmc_smc.mcmc.leapfrog.proposal import Proposer
from pmc_smc.mcmc.leapfrog.surface import compile_surface
from pmc_smc.mcmc.loop.chain_loop import iterate
from pmc_smc.mcmc.loop.chain_records import CHAIN, N_COUNTERS, SAMPLE_TAIL, UNIT, Move, Phase, Task
from pmc_smc.mcmc.loop.proposing import scratch_size
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.screening.proposal import Screener
from pmc_smc.mcmc.target import Target

_LONGEST_SILENT_MOVE = 5 * NANOSECONDS_PER_CALL  # A longer one is run in pieces, so that Ctrl-C is seen.
_MOVE_COST, _PYTHON_MOVE_COST = 1e3, 2e4  # Nanoseconds besides the filters: compiled, and through Python.


class Chain:
    """A state (`position`, `seeds`), the estimate held there, and a kernel to move it.

    A unit is one series of one state-space variable. `seeds` holds every unit's, in order.
    """

    def __init__(self, target: Target, position: np.ndarray) -> None:
        self.target, self.likelihoods = target, target.likelihoods
        self.position, self._proposal = fenced(position.copy()), fenced(position.copy())
        self.output = fenced(target.function(position).copy())
        self._proposed_output = fenced(self.output.copy())
        self._frame = target.function.frame(self._proposal, self._proposed_output)
        self._scratch = fenced(np.zeros(scratch_size(target.size)))
        self._iterate = native(iterate, CALL_SIGNATURE).ctypes

        estimators = [likelihood.estimator for likelihood in self.likelihoods]
        self.unit_ends = np.cumsum([0, *(estimator.n_series for estimator in estimators)])
        records = Records(UNIT, self.unit_ends[-1])
        self.units = records.table
        seed_ends = np.cumsum([estimator.n_series * estimator.n_blocks for estimator in estimators])
        self.seeds = fenced(np.zeros(seed_ends[-1]))
        parts = np.split(self.seeds, seed_ends[:-1])
        self.seed_tables = [part.reshape(e.n_series, -1) for part, e in zip(parts, estimators, strict=True)]
        for likelihood, first, seeds in zip(self.likelihoods, self.unit_ends, self.seed_tables, strict=False):
            units = self.units[own := slice(first, first + len(seeds))]
            series, tables = np.arange(len(units)), likelihood.fixed.covariates
            n_values = likelihood.covariates.stop - likelihood.covariates.start
            units["n_parameters"] = width = likelihood.fixed.parameters.shape[1]
            units["parameters"] = likelihood.parameters.start + series * width * likelihood.is_per_series
            units["n_covariates"] = tables.shape[1] if n_values else 0
            units["covariates"] = likelihood.covariates.start + series % len(tables) * (
                n_values // len(tables)
            )
            units["substeps"] = likelihood.repeats
            units["n_seeds"] = seeds.shape[1]
            records.store_rows(own, seeds=seeds)

        self._records = Records(CHAIN)
        self.record, self._address = self._records.table[0], self._records.table.ctypes.data
        self.counters = self._records.table.view(float)[-N_COUNTERS:]
        self._set(position=self.position, proposal=self._proposal, output=self.output, frame=self._frame)
        self._set(proposed_output=self._proposed_output, scratch=self._scratch, units=records)
        self._set(size=target.size, n_outputs=len(self.output), n_units=len(self.units))
        self._set(evaluate=target.function.address)
        self._is_compiled = bool(target.function.address)
        self.kernel = joint_kernel(0, len(self.units))  # Until one is loaded.
        self.proposer: Proposer | Screener | None = None  # Where the compiled loop does not propose.
        self._loads: list[int] = []
        self.choices: list[Choice] = []
        self.filters: list[tuple[ParticleFilter, int]] = []

    def _set(self, **fields: float | np.ndarray | Records) -> None:
        self._records.store(**fields)

    def by_term(self, per_unit: Sequence | np.ndarray) -> list:
        return [per_unit[first:last] for first, last in zip(self.unit_ends, self.unit_ends[1:], strict=False)]

    @property
    def leapfrog(self) -> Proposer | None:
        return self.proposer if isinstance(self.proposer, Proposer) else None

    @property
    def n_rows(self) -> int:
        """Of the longest series."""
        return max(likelihood.estimator.n_rows for likelihood in self.likelihoods)

    @property
    def log_density(self) -> float:
        return self.output[0] + self.record["loglik"]

    def compile(self) -> None:
        """Compile every filter that tuning might choose, and the gradient if it is sure to be tried."""
        if starts_with_leapfrog(self.target, self.position, len(self.units)):
            compile_surface(self.target, self.position)
        for likelihood in self.likelihoods:
            estimator, spec = likelihood.estimator, likelihood.estimator.spec
            for method in [*spec.methods(), spec.referee(fitted=True), spec.referee(fitted=False)]:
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
            seeds[:] = fresh_seeds(np.array([[choice.bits()] for choice in own]), rng, seeds.shape)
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
            choices = estimator.choices_in(seeds)
            filters = estimator.loaded(inputs, seeds, choices)
            units["job"] = [loaded.addresses[series] for series, loaded in enumerate(filters)]
            units["choice"] = [choice.bits() for choice in choices]
            self.choices += choices
            self.filters += [(loaded, series) for series, loaded in enumerate(filters)]
        self._set(loglik=self.units["loglik"].sum(), advance=self.filters[0][0].advance.address)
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
                shift, period = rng.integers(N_STREAMS) / STREAM_SCALE, N_STREAMS / STREAM_SCALE
                seeds += np.where(seeds < period - shift, shift, shift - period)

    def share_estimate(self) -> None:
        """Let the model's log density, which other step methods call, reuse the held estimate."""
        for likelihood, units, seeds in zip(
            self.likelihoods, self.by_term(self.units), self.seed_tables, strict=True
        ):
            likelihood.estimator.remember(likelihood.inputs(self.output), seeds, units["loglik"])

    def load(self, kernel: Kernel, task: Task = Task.SAMPLE) -> None:
        """Use `kernel` from here on, with its counters at zero."""
        blocks, self.axis_scales = store_kernel(self._records, kernel)
        self.kernel, self.blocks = kernel, blocks.table
        self.record["task"], self._surrogate_cost = task, 0.0
        self.proposer = None
        if (leapfrog := kernel.blocks[0].leapfrog) and task == Task.SAMPLE:
            self.proposer = Proposer(leapfrog, self.target, self.position)
        if (screen := kernel.blocks[0].screen) and task == Task.SAMPLE:
            self.proposer = Screener(screen, self.target)
        if self.proposer:
            self._surrogate_cost = self.proposer.cost
        mixture, surrogate = kernel.blocks[0].proposal.mixture, kernel.blocks[0].surrogate
        if mixture and surrogate:
            tries, self._surrogate_cost = surrogate_tries(
                mixture, surrogate, self.target.prior, self.run_costs.sum()
            )
            blocks.store(0, surrogate=surrogate_record(surrogate, tries, self.target.prior, self._proposal))

    def sweep_cost(self) -> float:
        """Rough nanoseconds for one move of every block."""
        move = _MOVE_COST if self._is_compiled and not self.proposer else _PYTHON_MOVE_COST
        move += self._surrogate_cost
        return sum(
            b.repeats * (move + self.run_costs[b.units.start : b.units.stop].sum())
            for b in self.kernel.blocks
        )

    def run(self, sweeps: int, rng: np.random.Generator) -> None:
        record, address = self.record, self._address
        record["key"] = rng.bit_generator.random_raw() >> 1
        moves = sweeps * int(record["n_slots"])
        if self._is_compiled and not self.proposer and self._costliest_move < _LONGEST_SILENT_MOVE:
            at_once = int(NANOSECONDS_PER_CALL / self._costliest_move) + 1
            for done in range(0, moves, at_once):
                self._iterate(address, Phase.ALL, min(at_once, moves - done))
            return
        for _ in range(moves):
            if self.proposer:
                self._proposal[:], record["log_proposal_ratio"] = self.proposer.propose(self.position, rng)
                record["move"] = Move.WALK
            else:
                self._iterate(address, Phase.PROPOSE, 1)
            if self._is_compiled:
                self._iterate(address, Phase.EVALUATE, 1)
            else:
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
            fenced(np.empty((sweeps * wanted, self.target.size + SAMPLE_TAIL)))
            for wanted in (1, len(self.blocks) == 1)
        )
        self._set(states=states, n_states=0, trials=trials if len(trials) else 0, n_trials=0)
        try:
            self.run(sweeps, rng)
        finally:
            self._set(states=0, trials=0)
        return Samples(states), Samples(trials)

    def visit(self, kernel: Kernel, points: np.ndarray, task: Task, rng: np.random.Generator) -> Samples:
        """Propose each of `points`, which are values of the coordinates of the kernel's one block."""
        self.load(kernel, task)
        self._set(given=fenced(np.ascontiguousarray(points, dtype=float)))
        return self.observe(len(points), rng)[1]

    def sample_surrogate(
        self, kernel: Kernel, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        """Draws from the mixture q, with the surrogate's log s and log s - log q. No filter runs."""
        self.load(kernel)
        draws = Samples(fenced(np.empty((count, self.target.size + SAMPLE_TAIL))))
        self._set(trials=draws.table, key=rng.bit_generator.random_raw() >> 1)
        self._iterate(self._address, Phase.SAMPLE_SURROGATE, count)
        self._set(trials=0)
        return draws.points, draws.log_densities, draws.logliks

"""The particle filters of one distribution on one data set."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np

from pmc_smc.filters.beliefs.belief import Integrates
from pmc_smc.filters.choice import Choice, Method, low_bits
from pmc_smc.filters.programs.tilting.moments import MomentTilting
from pmc_smc.filters.programs.tilting.tilted import Tilting
from pmc_smc.filters.programs.twisted import Twist
from pmc_smc.filters.simulation.strays import find_strays
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.machine.moments.solver import step_cost
from pmc_smc.machine.particles.in_turn import run_in_turn
from pmc_smc.machine.particles.laplace_solver import LaplaceSolver
from pmc_smc.machine.particles.particle_filter import ParticleFilter
from pmc_smc.symbolic.expr import Source

_REMEMBERED = 4
_TILTED = Method("tilted")
_FEW_STATES = 3  # The approximation's code grows as the cube of their number.
CONVERGED = (
    1e-8  # Nats that a further Newton step would gain. The approximation is then smooth to about 1e-4.
)


class Estimator:
    """`observed` is (series, row, component). Seeds are (series, block): see `Chain.shift_seeds`."""

    def __init__(self, spec: Spec, observed: np.ndarray, times: np.ndarray, n_blocks: int = 1) -> None:
        self.spec, self.observed, self.times, self.n_blocks = spec, observed.copy(), times.copy(), n_blocks
        self.n_series, self.n_rows, _ = observed.shape
        self.data = spec.data_table(observed, times)
        seen = ~np.isnan(observed).all(axis=2)
        self._last_step = spec.substeps * np.where(seen, np.arange(1, self.n_rows + 1), 1).max(axis=1)
        self.numbers = np.arange(self.n_series)  # In the user's panel.
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._filters: dict[Method, ParticleFilter] = {}
        self._running: list[tuple[ParticleFilter, np.ndarray]] = []  # Last loaded, each with its series.
        self._solvers: dict[tuple[Source, ...], LaplaceSolver] = {}
        self._n_steps = self.data.shape[2]
        self.loads = 0  # Counts the calls of `loaded`.
        self._recent: OrderedDict[bytes, np.ndarray] = OrderedDict()

    def of_series(self, series: np.ndarray) -> Estimator:
        """One for these series alone."""
        few = copy(self)
        few.observed, few.data, few.numbers = self.observed[series], self.data[series], self.numbers[series]
        few.times = self.times[series] if self.times.ndim > 1 else self.times
        few.n_series, few._last_step = len(series), self._last_step[series]
        few._start_afresh()
        return few

    def choices_in(self, seeds: np.ndarray) -> list[Choice]:
        """The filter that each series' seeds ask for."""
        firsts = seeds[:, 0].tolist()
        bits = list(map(low_bits, firsts))
        distinct = {key: self.spec.choice(seed) for key, seed in dict(zip(bits, firsts, strict=True)).items()}
        return [distinct[key] for key in bits]

    def filter(self, method: Method, inputs: Inputs) -> ParticleFilter:
        """The method's filter, loaded with `inputs`."""
        if method not in self._filters:
            program, settings = self.spec.derived.program(method.filter), self.spec.loop_settings(method)
            self._filters[method] = ParticleFilter(
                program, settings, self.data, inputs.covariates, self.n_blocks
            )
            self._filters[method].jobs["last_step"] = self._last_step
        loaded = self._filters[method]
        loaded.parameters[:], loaded.covariates[:] = inputs.parameters, inputs.covariates
        return loaded

    @property
    def has_approximation(self) -> bool:
        return has_approximation(self.spec)

    def approximation(
        self, inputs: Inputs, by: tuple[Source, ...] = (), tolerance: float = CONVERGED
    ) -> LaplaceSolver:
        """Laplace's approximation, run at `inputs`, with its slopes `by` parameters, covariates or both.

        Its arrays are written over by the next run.
        """
        if by not in self._solvers:
            program = _newtons_fit(self.spec).expansion.program(by, inputs.covariates.shape[1])
            self._solvers[by] = LaplaceSolver(program, by, self.data, inputs.covariates)
        solver = self._solvers[by]
        solver.parameters[:], solver.covariates[:] = inputs.parameters, inputs.covariates
        solver.release()
        solver.jobs["tolerance"] = tolerance
        solver.jobs["n_steps"] = np.minimum(self._last_step + 1, self._n_steps)
        solver.run()
        return solver

    def approximate(self, inputs: Inputs, tolerance: float = CONVERGED) -> np.ndarray:
        """Each series' approximate log-likelihood, which depends on `inputs` alone. It may be -inf."""
        return self.approximation(inputs, (), tolerance).logliks.copy()

    @property
    def has_moments(self) -> bool:
        """Whether the moment filter suits the model, and particles are needed."""
        is_sampled = not any(method.kind.integrates for method in self.spec.methods())
        return is_sampled and isinstance(self.spec.derived.analysis(_TILTED.filter), MomentTilting)

    def moment_logliks(self, inputs: Inputs) -> np.ndarray:
        """What each row of each series adds to the moment filter's log-likelihood. It is deterministic."""
        loaded, substeps = self.filter(_TILTED, inputs), self.spec.substeps
        return np.concatenate(
            [loaded.approximate(i)[substeps::substeps].copy() for i in range(self.n_series)]
        )

    def moment_cost(self, inputs: Inputs, n_particles: int = 0) -> float:
        """Rough nanoseconds for that or, given particles, for the tilted filter that it steers."""
        loaded = self.filter(_TILTED, inputs)
        if n_particles:
            return sum(loaded.cost(n_particles, series) for series in range(self.n_series))
        return self._last_step.sum() * step_cost(loaded.program, self.spec.substeps, only_forward=True)

    @contextmanager
    def first_rows(self, n_rows: int) -> Iterator[None]:
        """Within this, the filters that have been made stop after so many rows."""

        def stop_at(n_steps: int) -> None:
            self._recent.clear()
            self._n_steps = n_steps
            for loaded in self._filters.values():
                loaded.jobs["n_steps"], loaded.jobs["last_step"] = (
                    n_steps,
                    np.minimum(self._last_step, n_steps - 1),
                )

        stop_at(1 + min(n_rows, self.n_rows) * self.spec.substeps)
        try:
            yield
        finally:
            stop_at(self.data.shape[2])

    def loaded(
        self, inputs: Inputs, seeds: np.ndarray, choices: list[Choice] | None = None
    ) -> list[ParticleFilter]:
        """For each series, a filter ready to `run` or `record` it: the seed's own unless `choices` says."""
        self.loads += 1
        choices, methods = choices or self.choices_in(seeds), dict[Method, int]()
        numbers = np.array([methods.setdefault(choice.method, len(methods)) for choice in choices])
        counts = np.array([choice.n_particles for choice in choices])
        filters = [self.filter(method, inputs) for method in methods]
        self._running = [(loaded, np.flatnonzero(numbers == k)) for k, loaded in enumerate(filters)]
        for k, loaded in enumerate(filters):
            loaded.set_particles(np.where(numbers == k, counts, 1))
            loaded.seeds[:] = seeds
        return [filters[k] for k in numbers.tolist()]

    def rerun(self, inputs: Inputs, seeds: np.ndarray) -> np.ndarray:
        """Each series' log-likelihood estimate, by the filters that were last `loaded`."""
        logliks = np.empty(self.n_series)
        for loaded, series in self._running:
            loaded.parameters[:], loaded.covariates[:] = inputs.parameters, inputs.covariates
            loaded.seeds[:] = seeds
            logliks[series] = run_in_turn(loaded, series)
        return logliks

    def replicate(
        self, inputs: Inputs, choices: list[Choice], count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Independent log-likelihood estimates, as (count, series)."""
        return self.estimates(inputs, choices, rng.random((count, self.n_series, self.n_blocks)))

    def estimates(self, inputs: Inputs, choices: list[Choice], seeds: np.ndarray) -> np.ndarray:
        """For each table of seeds, each series' log-likelihood estimate."""
        self.loaded(inputs, seeds[0], choices)
        return np.array([self.rerun(inputs, table) for table in seeds])

    def loglik(self, inputs: Inputs, seeds: np.ndarray) -> np.ndarray:
        """The estimate for each series. Other step methods ask for the same one again and again."""
        key = _key(inputs, seeds)
        if key not in self._recent:
            self.loaded(inputs, seeds)
            self.remember(inputs, seeds, self.rerun(inputs, seeds))
        self._recent.move_to_end(key)
        return self._recent[key].copy()

    def remember(self, inputs: Inputs, seeds: np.ndarray, loglik: np.ndarray) -> None:
        self._recent[_key(inputs, seeds)] = loglik.copy()
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)

    def explain_failure(self, failed: ParticleFilter, series: int) -> str:
        """Where a run that gave -inf lost its last particle."""
        steps = failed.record(series, steps_at_once=max(1, 2**20 // int(failed.jobs["width"][series])))
        step = next(
            part.first_step + int(np.argmin(part.loglik)) for part in steps if part.loglik[-1] == -np.inf
        )
        point = Inputs(failed.parameters, failed.covariates, self.times)
        if (strays := find_strays(self.spec, self.data, [point])) and strays.are_all:
            return f"{strays.problem(self.spec.describe_row)} ({strays.fault.cure})"
        if step == 0:
            return "`initial` has invalid parameters"
        row = self.spec.describe_row(series, (step - 1) // self.spec.substeps)
        return f"no particle can explain the observation at {row}"


def has_approximation(spec: Spec) -> bool:
    """Whether the moves have a smooth stand-in, as Laplace's approximation needs.

    Where some states can be integrated out, others set their spread, and the mode of all is a poor guide.
    """
    if any(method.kind.integrates is Integrates.SOME for method in spec.methods()):
        return False
    return isinstance(_newtons_fit(spec), Twist | Tilting)


def _newtons_fit(spec: Spec) -> Any:
    """The analysis whose solver finds the likeliest path, if the model has one."""
    analysis = spec.derived.analysis("hedged")
    return analysis.by_newton if isinstance(analysis, MomentTilting) else analysis


def has_exact_gradient(spec: Spec) -> bool:
    """Whether to take the exact recursion's, where a few linear states would compile faster by Laplace's."""
    is_exact = all(method.kind.integrates is Integrates.ALL for method in spec.methods())
    return is_exact and not (spec.description.layout.size <= _FEW_STATES and has_approximation(spec))


def has_gradient(spec: Spec) -> bool:
    return has_exact_gradient(spec) or has_approximation(spec)


def _key(inputs: Inputs, seeds: np.ndarray) -> bytes:
    return inputs.parameters.tobytes() + inputs.covariates.tobytes() + seeds.tobytes()

"""One path of the states for each posterior draw, from p(x_1..x_T | parameters, y_1..y_T).

PMH samples the parameters jointly with the filter's seed. Running that seed again and drawing a path
from its particles therefore gives the joint posterior exactly, with any number of particles. Where
there is no seed, an exact smoother serves if the model has one. Otherwise a seed is found anew, by a
short Metropolis chain over runs of a quiet filter.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched, chain
from typing import Any

import numpy as np

from pmc_smc.analysis.draws import Batch, Draws
from pmc_smc.exact.forward import forward_sample_path
from pmc_smc.exact.kalman_states import kalman_sample_path
from pmc_smc.filters.choice import Choice, low_bits
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.exact_values import ExactValues
from pmc_smc.filters.programs.backward import backward
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.filters.tuning import choose_at_point, particles_for
from pmc_smc.machine.particles.particle_filter import ParticleFilter
from pmc_smc.machine.particles.smoother import Smoother, draw_last_state
from pmc_smc.machine.progress import Advance
from pmc_smc.variables.terms import Term

# At this variance of the log-likelihood, so many Metropolis iterations leave the seed within 0.4% of its
# target in total variation, if the noise is Gaussian. Fewer of more particles, or the reverse, cost no less.
_QUIET_VARIANCE, _ITERATIONS, _MOST_ITERATIONS = 0.12, 5, 100
_RUNS_MEASURED, _FEWEST_PARTICLES, _LARGEST_GROWTH = 24, 64, 8
_BATCHES_IN_FLIGHT = 256


@dataclass(frozen=True, eq=False)
class PathTask:
    """What a process needs, besides a batch, to draw its paths."""

    spec: Spec
    observed: np.ndarray
    entropy: int
    choices: list[Choice] | None  # The filters to run, where there is neither a seed nor an exact smoother.
    last_row_only: bool

    def __call__(self, batch: Batch) -> np.ndarray:
        return _PathSampler(self, batch).draw(batch, lambda _: None)


def draw_paths(
    term: Term,
    draws: Draws,
    rng: np.random.Generator,
    advance: Advance,
    *,
    last_row_only: bool = False,
    client: Any = None,
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Each batch, with its paths as (draw, series, row, state). A forecast needs the `last_row_only`."""
    batches, spec, choices = draws.batches(term), term.spec, None
    first = next(batches)
    batches = chain([first], batches)
    if first.seeds is None and not spec.derived.exact:
        spec = replace(spec, options=replace(spec.options, n_particles=None))
        choices = _quiet_filters(Estimator(spec, term.observed, first.times), first.inputs(0), rng)
    task = PathTask(spec, term.observed, int(rng.integers(2**62)), choices, last_row_only)
    if client is None:
        sampler = _PathSampler(task, first)
        yield from ((batch, sampler.draw(batch, advance)) for batch in batches)
        return
    for wave in batched(batches, _BATCHES_IN_FLIGHT, strict=False):
        for batch, future in zip(wave, client.map(task, wave, pure=False), strict=True):
            yield batch, client.gather([future])[0]
            advance(len(batch))


def _quiet_filters(estimator: Estimator, inputs: Inputs, rng: np.random.Generator) -> list[Choice]:
    """Each series settles its own seed, so each needs only its own noise to be small."""
    tuned, quiet = choose_at_point(estimator, inputs, rng), []
    with np.errstate(invalid="ignore"):
        variances = estimator.replicate(inputs, tuned, _RUNS_MEASURED, rng).var(axis=0, ddof=1)
    for choice, variance in zip(tuned, np.nan_to_num(variances, nan=1e6), strict=True):
        needed = particles_for(variance, choice.n_particles, choice.method, _QUIET_VARIANCE)
        count = np.clip(
            needed, _FEWEST_PARTICLES, max(_FEWEST_PARTICLES, _LARGEST_GROWTH * choice.n_particles)
        )
        quiet.append(Choice(choice.method, int(count)))
    return quiet


class _PathSampler:
    def __init__(self, task: PathTask, example: Batch) -> None:
        self.task, self.spec = task, task.spec
        n_blocks = 1 if example.seeds is None else example.seeds.shape[2]
        self.estimator = Estimator(task.spec, task.observed, example.times, n_blocks)
        self._smoothers: dict[tuple[int, ...], Smoother] = {}
        self._bits: list[int] = []
        self._filters: list[ParticleFilter] = []

    def draw(self, batch: Batch, advance: Advance) -> np.ndarray:
        estimator, substeps = self.estimator, self.spec.substeps
        rows = np.s_[-1:] if self.task.last_row_only else np.s_[substeps - 1 :: substeps]
        n_rows = 1 if self.task.last_row_only else estimator.n_rows
        paths = np.empty((len(batch), estimator.n_series, n_rows, self.spec.description.layout.size))
        exact = (
            None
            if batch.seeds is not None or self.task.choices
            else batch.exact_values(self.spec, estimator.data)
        )
        for draw, out in enumerate(paths):
            number, inputs = batch.first + draw, batch.inputs(draw)
            if batch.seeds is not None:
                drawn = self._from_runs(self._replayed(inputs, batch.seeds[draw]), number)
            elif exact:
                drawn = self._exactly(exact, draw, self._generator(number))
            else:
                drawn = self._from_runs(self._settled(inputs, self._generator(number)), number)
            for series, path in enumerate(drawn):
                out[series] = path[rows]
            advance(1)
        return paths

    def _generator(self, number: int) -> np.random.Generator:
        return np.random.default_rng([self.task.entropy, number])

    def _exactly(self, exact: ExactValues, draw: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        sample = forward_sample_path if exact.is_finite else kalman_sample_path
        for series in range(self.estimator.n_series):
            path = sample(**exact.arguments(draw, series), rng=rng)
            yield path.reshape(len(path), -1)

    def _replayed(self, inputs: Inputs, seeds: np.ndarray) -> list[ParticleFilter]:
        """A chain keeps one choice of filter, so most draws need only their numbers copied in."""
        bits = [low_bits(seed) for seed in seeds[:, 0].tolist()]
        if bits != self._bits:
            self._bits, self._filters = bits, self.estimator.loaded(inputs, seeds)
        for loaded in set(self._filters):
            loaded.parameters[:], loaded.covariates[:] = inputs.parameters, inputs.covariates
            loaded.seeds[:] = seeds
        return self._filters

    def _from_runs(self, filters: list[ParticleFilter], number: int) -> Iterator[np.ndarray]:
        for series, loaded in enumerate(filters):
            draw = draw_last_state if self.task.last_row_only else self._smoother_for(loaded).draw_path
            path = draw(loaded, series, self.task.entropy + number * len(filters) + series)
            if path is None:
                raise ValueError(
                    f"Draw {number} has no path: {self.estimator.explain_failure(loaded, series)}. "
                    "Give the model and the data that the trace was sampled from."
                )
            yield path.T if self.task.last_row_only else path.T[1:]

    def _smoother_for(self, loaded: ParticleFilter) -> Smoother:
        logged = loaded.program.logged_states
        if logged not in self._smoothers:
            program = backward(self.spec.description, logged)
            self._smoothers[logged] = Smoother(program, self.estimator.data, loaded.covariates)
        return self._smoothers[logged]

    def _settled(self, inputs: Inputs, rng: np.random.Generator) -> list[ParticleFilter]:
        """Filters whose seeds are drawn in proportion to their likelihood estimates, as PMH's are."""
        filters = self.estimator.loaded(inputs, np.zeros((self.estimator.n_series, 1)), self.task.choices)
        for series, loaded in enumerate(filters):
            held, held_seed = -np.inf, 0.0
            for iteration in range(_MOST_ITERATIONS):
                if iteration >= _ITERATIONS and held > -np.inf:
                    break
                loaded.seeds[series] = seed = rng.random()
                if (estimate := loaded.run(series)) > held - rng.exponential():
                    held, held_seed = estimate, seed
            loaded.seeds[series] = held_seed
        return filters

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
from pmc_smc.variables.terms import Term, find_terms

# At this variance of the log-likelihood, so many Metropolis iterations leave the seed within 0.4% of its
# target in total variation, if the noise is Gaussian. Fewer of more particles, or the reverse, cost no less.
_QUIET_VARIANCE, _ITERATIONS, _MOST_ITERATIONS = 0.12, 5, 100
_RUNS_MEASURED, _FEWEST_PARTICLES, _LARGEST_GROWTH = 24, 64, 8
_BATCHES_IN_FLIGHT = 256
_SAME_LOGLIK = 1e-4  # Far above rounding, and a weight that is off by this much biases nothing.
# Whether a draw matches can depend on its seed, so to keep the matches alone biases a probability by up to
# the share of the others. With this many times sqrt(draws) of them, that is half a standard error at most.
_MOST_STALE = 0.25


@dataclass(frozen=True, eq=False)
class PathTask:
    """What a process needs, besides a batch, to draw its paths."""

    spec: Spec
    observed: np.ndarray
    entropy: int
    choices: list[Choice] | None  # The filters to run, where there is neither a seed nor an exact smoother.
    last_row_only: bool

    def __call__(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        return _PathSampler(self, batch).draw(batch, lambda _: None)


class Paths:
    """Paths for the `draws` of one trace. A forecast needs the `last_row_only`."""

    def __init__(
        self,
        draws: Draws,
        rng: np.random.Generator,
        advance: Advance,
        *,
        last_row_only: bool = False,
        client: Any = None,
    ) -> None:
        self.draws, self.rng, self.advance = draws, rng, advance
        self.last_row_only, self.client = last_row_only, client
        self._stored = draws.stored_logliks()
        self._replayed: dict[str, np.ndarray] = {}  # Each variable's share of the stored estimates.

    def fill(self, term: Term, out: np.ndarray) -> None:
        """Write the paths into `out`, as (draw, series, row, state)."""
        if len(stale := self._replay(term, out)):
            batches = (replace(batch, seeds=None) for batch in self.draws.subset(stale).batches(term))
            for batch, (paths, _) in self._each_batch(term, batches):
                out[stale[batch.span]] = paths

    def _replay(self, term: Term, out: np.ndarray) -> np.ndarray:
        """Fill in the paths that seeds give, and return the numbers of the draws that are left."""
        draws, everything = self.draws, np.arange(self.draws.count)
        filtered = [each for each in find_terms(term.model) if each.seed is not None]
        if self._stored is None or term.seed is None or any(draws.seeds(each) is None for each in filtered):
            return everything
        expected = self._stored - sum(self._logliks(each) for each in filtered if each.name != term.name)
        logliks, stale = np.empty(draws.count), np.zeros(draws.count, bool)
        for batch, (paths, estimates) in self._each_batch(term, draws.batches(term)):
            out[batch.span], logliks[batch.span] = paths, estimates
            with np.errstate(invalid="ignore"):
                stale[batch.span] = ~(np.abs(estimates - expected[batch.span]) < _SAME_LOGLIK)
            if stale.sum() > _MOST_STALE * np.sqrt(draws.count):
                self._stored = None
                self.advance(-batch.first - len(batch))
                return everything
        self._replayed[term.name] = logliks
        self.advance(-int(stale.sum()))
        return everything[stale]

    def _logliks(self, term: Term) -> np.ndarray:
        if term.name not in self._replayed:
            logliks, estimator = [], None
            for batch in self.draws.batches(term):
                assert batch.seeds is not None
                n_blocks = batch.seeds.shape[2]
                estimator = estimator or Estimator(term.spec, term.observed, batch.times, n_blocks)
                logliks += [
                    estimator.loglik(batch.inputs(d), seeds).sum() for d, seeds in enumerate(batch.seeds)
                ]
            self._replayed[term.name] = np.array(logliks)
        return self._replayed[term.name]

    def _each_batch(
        self, term: Term, batches: Iterator[Batch]
    ) -> Iterator[tuple[Batch, tuple[np.ndarray, np.ndarray]]]:
        first, spec, choices = next(batches), term.spec, None
        batches = chain([first], batches)
        if first.seeds is None and not spec.derived.exact:
            spec = replace(spec, options=replace(spec.options, n_particles=None))
            choices = _quiet_filters(Estimator(spec, term.observed, first.times), first.inputs(0), self.rng)
        task = PathTask(spec, term.observed, int(self.rng.integers(2**62)), choices, self.last_row_only)
        if self.client is None:
            sampler = _PathSampler(task, first)
            yield from ((batch, sampler.draw(batch, self.advance)) for batch in batches)
            return
        for wave in batched(batches, _BATCHES_IN_FLIGHT, strict=False):
            for batch, future in zip(wave, self.client.map(task, wave, pure=False), strict=True):
                result = self.client.gather([future])[0]
                self.advance(len(batch))
                yield batch, result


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

    def draw(self, batch: Batch, advance: Advance) -> tuple[np.ndarray, np.ndarray]:
        """The paths, and the log-likelihood estimate of each draw's runs."""
        estimator, substeps = self.estimator, self.spec.substeps
        rows = np.s_[-1:] if self.task.last_row_only else np.s_[substeps - 1 :: substeps]
        n_rows = 1 if self.task.last_row_only else estimator.n_rows
        paths = np.empty((len(batch), estimator.n_series, n_rows, self.spec.description.layout.size))
        exact = (
            None
            if batch.seeds is not None or self.task.choices
            else batch.exact_values(self.spec, estimator.data)
        )
        logliks = np.zeros(len(batch))
        for draw, out in enumerate(paths):
            number, inputs = batch.first + draw, batch.inputs(draw)
            if batch.seeds is not None:
                drawn = self._from_runs(self._replayed(inputs, batch.seeds[draw]), number, True)
            elif exact:
                drawn = self._exactly(exact, draw, self._generator(number))
            else:
                drawn = self._from_runs(self._settled(inputs, self._generator(number)), number, False)
            for series, (path, loglik) in enumerate(drawn):
                out[series] = path[rows]
                logliks[draw] += loglik
            advance(1)
        return paths, logliks

    def _generator(self, number: int) -> np.random.Generator:
        return np.random.default_rng([self.task.entropy, number])

    def _exactly(
        self, exact: ExactValues, draw: int, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, float]]:
        sample = forward_sample_path if exact.is_finite else kalman_sample_path
        for series in range(self.estimator.n_series):
            path = sample(**exact.arguments(draw, series), rng=rng)
            yield path.reshape(len(path), -1), 0.0

    def _replayed(self, inputs: Inputs, seeds: np.ndarray) -> list[ParticleFilter]:
        """A chain keeps one choice of filter, so most draws need only their numbers copied in."""
        bits = [low_bits(seed) for seed in seeds[:, 0].tolist()]
        if bits != self._bits:
            self._bits, self._filters = bits, self.estimator.loaded(inputs, seeds)
        for loaded in set(self._filters):
            loaded.parameters[:], loaded.covariates[:] = inputs.parameters, inputs.covariates
            loaded.seeds[:] = seeds
        return self._filters

    def _from_runs(
        self, filters: list[ParticleFilter], number: int, may_fail: bool
    ) -> Iterator[tuple[np.ndarray, float]]:
        for series, loaded in enumerate(filters):
            draw = draw_last_state if self.task.last_row_only else self._smoother_for(loaded).draw_path
            path, loglik = draw(loaded, series, self.task.entropy + number * len(filters) + series)
            if loglik == -np.inf and not may_fail:
                raise ValueError(
                    f"Draw {number} has no path: {self.estimator.explain_failure(loaded, series)}. "
                    "Give the model and the data that the trace was sampled from."
                )
            yield path.T if self.task.last_row_only else path.T[1:], loglik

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

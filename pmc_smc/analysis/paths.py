"""One path of the states for each posterior draw, from p(x_1..x_T | parameters, y_1..y_T).

PMH samples the parameters jointly with the filter's seed. Running that seed again and drawing a path
from its particles therefore gives the joint posterior exactly, with any number of particles. But the seed
is only a cache: it serves if its run gives the estimate that PMH stored. Otherwise the path is drawn
afresh, by an exact smoother if the model has one and by conditional SMC if not.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import Any

import numpy as np

from pmc_smc.analysis.draws import DrawBatch, Draws
from pmc_smc.filters.beliefs.series import Smoothing, choose_smoothing, shared_last_states
from pmc_smc.filters.choice import low_bits
from pmc_smc.filters.conditional import N_POINTS
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.programs.backward import backward
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.machine.particles.particle_filter import ParticleFilter
from pmc_smc.machine.particles.smoother import Smoother, draw_last_states
from pmc_smc.machine.progress import Advance
from pmc_smc.variables.terms import Term, find_terms

_BATCHES_IN_FLIGHT = 256
_SAME_LOGLIK = 1e-4  # Far above rounding, and a weight that is off by this much biases nothing.
# Whether a draw matches can depend on its seed, so to keep the matches alone biases a probability by up to
# the share of the others. With this many times sqrt(draws) of them, that is half a standard error at most.
_MOST_STALE = 0.25


class Paths:
    """Paths for the `draws` of one trace."""

    def __init__(
        self,
        draws: Draws,
        rng: np.random.Generator,
        advance: Advance,
        *,
        client: Any = None,
    ) -> None:
        self.draws, self.rng, self.advance = draws, rng, advance
        self.client = client
        self._stored = draws.stored_logliks()
        self._logliks: dict[str, np.ndarray] = {}  # Each variable's share of the stored estimates.

    def fill(self, term: Term, out: np.ndarray, row: int | None = None) -> None:
        """Write the paths into `out`, as (draw, series, row, state). A forecast needs only one `row`."""
        if not len(stale := self._replay(term, out, row)):
            return
        draws = self.draws.subset(stale)
        spread = draws.subset(np.unique((2 * np.arange(N_POINTS) + 1) * draws.count // (2 * N_POINTS)))
        points = (batch.inputs(0) for batch in spread.batches(term, 1))
        smoothing = choose_smoothing(term.spec, term.observed, points, self.rng)
        for batch, paths in self._shared(_Afresh, self._task(term, row, smoothing), draws.batches(term)):
            out[stale[batch.span]] = paths

    def fill_last_at_a_point(self, term: Term, out: np.ndarray) -> None:
        """As `fill` for the last row, where all draws are one point. They can then share their filters."""
        inputs = next(self.draws.batches(term, 1)).inputs(0)
        states = shared_last_states(term.spec, term.observed, inputs, len(out), self.rng)
        if states is None:
            return self.fill(term, out, term.observed.shape[1] - 1)
        out[:, :, 0] = states
        return self.advance(len(out))

    def _replay(self, term: Term, out: np.ndarray, row: int | None) -> np.ndarray:
        """Fill in the paths that seeds give, and return the numbers of the draws that are left."""
        draws, everything = self.draws, np.arange(self.draws.count)
        filtered = [each for each in find_terms(term.model) if each.seed is not None]
        is_sampled = term.seed is not None and term.spec.belief.is_noisy
        if self._stored is None or not is_sampled or any(draws.seeds(each) is None for each in filtered):
            return everything
        expected = self._stored - sum(self._share_of(each) for each in filtered if each.name != term.name)
        logliks, stale = np.empty(draws.count), np.zeros(draws.count, bool)
        for batch, (paths, estimates) in self._shared(_Replayed, self._task(term, row), draws.batches(term)):
            out[batch.span], logliks[batch.span] = paths, estimates
            with np.errstate(invalid="ignore"):
                stale[batch.span] = ~(np.abs(estimates - expected[batch.span]) < _SAME_LOGLIK)
            if stale.sum() > _MOST_STALE * np.sqrt(draws.count):
                self._stored = None
                self.advance(-batch.span.stop)
                return everything
        self._logliks[term.name] = logliks
        self.advance(-int(stale.sum()))
        return everything[stale]

    def _share_of(self, term: Term) -> np.ndarray:
        if term.name not in self._logliks:
            parts = self._shared(
                _Replayed, self._task(term, term.observed.shape[1] - 1), self.draws.batches(term)
            )
            self._logliks[term.name] = np.concatenate([logliks for _, (_, logliks) in parts])
            self.advance(-self.draws.count)
        return self._logliks[term.name]

    def _task(self, term: Term, row: int | None, smoothing: Callable | None = None) -> _Task:
        return _Task(term.spec, term.observed, int(self.rng.integers(2**62)), row, smoothing)

    def _shared(
        self, kind: type[_Sampler], task: _Task, batches: Iterator[DrawBatch]
    ) -> Iterator[tuple[DrawBatch, Any]]:
        """Each batch with what a sampler draws for it, on the client's workers if there are any."""
        if self.client is None:
            sampler = kind(task, first := next(batches))
            yield from ((batch, sampler.draw(batch, self.advance)) for batch in chain([first], batches))
            return
        for wave in batched(batches, _BATCHES_IN_FLIGHT, strict=False):
            futures = self.client.map(partial(_draw_alone, kind, task), wave, pure=False)
            for batch, future in zip(wave, futures, strict=True):
                (result,) = self.client.gather([future])
                self.advance(len(batch))
                yield batch, result


@dataclass(frozen=True, eq=False)
class _Task:
    """What a process needs, besides a batch, to draw its paths."""

    spec: Spec
    observed: np.ndarray
    entropy: int
    row: int | None  # The only one that is wanted.
    smoothing: Callable[[np.ndarray], Smoothing] | None  # For paths that no seed gives.

    def room(self, batch: DrawBatch) -> np.ndarray:
        """For paths, as (draw, series, row, state)."""
        n_series, n_rows, _ = self.observed.shape
        return np.empty(
            (len(batch), n_series, n_rows if self.row is None else 1, self.spec.description.layout.size)
        )

    def rows_of(self, steps: np.ndarray) -> np.ndarray:
        """The rows that are wanted, from a path that has the steps after x_0 first."""
        rows = steps[self.spec.substeps - 1 :: self.spec.substeps]
        return rows if self.row is None else rows[self.row, None]


def _draw_alone(kind: type[_Sampler], task: _Task, batch: DrawBatch) -> Any:
    return kind(task, batch).draw(batch, lambda _: None)


class _Replayed:
    def __init__(self, task: _Task, example: DrawBatch) -> None:
        assert example.seeds is not None
        self.task = task
        self.estimator = Estimator(task.spec, task.observed, example.times, example.seeds.shape[2])
        self._smoothers: dict[ParticleFilter, Smoother] = {}
        self._bits: list[int] = []
        self._filters: list[ParticleFilter] = []

    def draw(self, batch: DrawBatch, advance: Advance) -> tuple[np.ndarray, np.ndarray]:
        """The paths of the seeds' runs, and each draw's log-likelihood estimate."""
        assert batch.seeds is not None
        task, paths, logliks = self.task, self.task.room(batch), np.zeros(len(batch))
        rng = np.random.default_rng([task.entropy, batch.first])
        for draw, seeds in enumerate(batch.seeds):
            inputs, held = batch.inputs(draw), []
            is_last = task.row == task.observed.shape[1] - 1
            filters = self._loaded(inputs, seeds)
            if not self._belief.has_states:
                logliks[draw] = np.nan
                advance(1)
                continue
            for series, loaded in enumerate(filters):
                key = task.entropy + (batch.first + draw) * len(seeds) + series
                if is_last:
                    (path,), loglik = draw_last_states(loaded, series, range(key, key + 1))
                else:
                    path, loglik = self._smoother_for(loaded).draw_path(loaded, series, key)
                held.append(path.copy())
                logliks[draw] += loglik
            if is_last:
                paths[draw, :, 0] = self._belief.points(np.array(held), rng)
            elif logliks[draw] > -np.inf:
                tables = self.estimator.data, inputs.parameters, inputs.covariates
                paths[draw] = list(map(task.rows_of, self._belief.completed(np.array(held), *tables, rng)))
            advance(1)
        return paths, logliks

    def _loaded(self, inputs: Inputs, seeds: np.ndarray) -> list[ParticleFilter]:
        """A chain keeps one choice of filter, so most draws need only their numbers copied in."""
        bits = [low_bits(seed) for seed in seeds[:, 0].tolist()]
        if bits != self._bits:
            self._bits, self._filters = bits, self.estimator.loaded(inputs, seeds)
            self._belief = self.task.spec.belief_of(self.task.spec.choice(seeds[0, 0]).method)
        for loaded in set(self._filters):
            loaded.parameters[:], loaded.covariates[:] = inputs.parameters, inputs.covariates
            loaded.seeds[:] = seeds
        return self._filters

    def _smoother_for(self, loaded: ParticleFilter) -> Smoother:
        if loaded not in self._smoothers:
            program = backward(self.task.spec.description, loaded.program)
            self._smoothers[loaded] = Smoother(program, self.estimator.data, loaded.covariates)
        return self._smoothers[loaded]


class _Afresh:
    def __init__(self, task: _Task, example: DrawBatch) -> None:
        assert task.smoothing
        self.task, self._smoothing = task, task.smoothing(example.times)

    def draw(self, batch: DrawBatch, advance: Advance) -> np.ndarray:
        task, paths, each_series = self.task, self.task.room(batch), self._smoothing(batch)
        for draw, out in enumerate(paths):
            rng = np.random.default_rng([task.entropy, batch.first + draw])
            for series, path in enumerate(each_series(draw, rng)):
                out[series] = task.rows_of(path.reshape(len(path), -1))
            advance(1)
        return paths


type _Sampler = _Replayed | _Afresh

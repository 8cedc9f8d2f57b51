"""Paths at given parameters, by conditional SMC (Andrieu, Doucet and Holenstein 2010).

A path from an ordinary run of N particles is biased by a share of order 1 / N. A sweep runs the filter
again with one particle pinned to that path, and draws a new one. That leaves p(x | y) invariant for any N,
and keeps the old path about as often as the filter is noisy, so each sweep multiplies the bias by that.

The bias of a state comes from the noise of the rows that it remembers, not of the whole series. So N is set
by the noisiest stretch of rows, and the cost of a path is linear in their number.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from pmc_smc.filters.choice import Choice, FilterOptions, Method
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.programs.backward import backward
from pmc_smc.filters.reach import OutOfReach
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.filters.tuning import choose_once, pilot_at_point
from pmc_smc.machine.particles.particle_filter import ParticleFilter
from pmc_smc.machine.particles.smoother import Smoother, draw_last_states

N_POINTS = 4  # Noise is measured at so many values of the parameters,
_RUNS = 8  # by so many runs at each, which gives a variance to about a quarter.
_WINDOW = 25  # Rows. A longer memory shows as correlation between windows.
_SWEEPS = 3
# Variances of the log-likelihood estimate. At the first, three sweeps leave about 1% of the bias. The second
# is for a stretch that sweeps may not reach: without backward sampling, they renew only the path's end.
_QUIET, _SILENT = 0.2, 0.04
_FEWEST, _MOST = 32, 2**14  # Fewer particles save no time, and tuning knows best if more are needed.
_LONG_SERIES, _MOST_FOR_LENGTH = 500, 256  # Rows, and particles that quieten so many for most filters.
_GROWTH = 4  # Variance is not extrapolated further than this factor in the particles.
_SURE = 3.0  # Standard errors by which a noisy filter must be higher, to rule out a quiet one.
_ATTEMPTS = 4  # At a first path, each with `_GROWTH` times the particles of the last.
_MOST_IN_A_SHARED_RUN = 2**14  # Particles. More would not stay in the processor's cache.
_FEWEST_SHARING = 16  # Draws. Their particles leave as little bias as the sweeps would.

_PINNABLE = FilterOptions(resampling="multinomial", ess_threshold=0.5, noise="independent")
_MEASURABLE = FilterOptions(ess_threshold=1.0, noise="independent")


def choose_for_paths(
    spec: Spec, observed: np.ndarray, points: Sequence[Inputs], rng: np.random.Generator
) -> list[Choice]:
    """A filter for each series. What the user chose for the likelihood has no bearing on it."""
    tuner, pilot = (
        Estimator(replace(spec, options=options).with_particles(), observed, points[0].times)
        for options in (FilterOptions(), _MEASURABLE)
    )
    choices, points = [], list(islice(cycle(points), N_POINTS))
    for series, tuned in enumerate(_sound_filters(tuner, points[0], rng)):
        best = _trial(pilot, points, series, tuned.method.filter, max(tuned.n_particles, _FEWEST), rng)
        if best.is_short:
            # A fit that tuning would not vouch for is still better if it is quiet and no lower.
            for name in dict.fromkeys(method.filter for method in tuner.spec.methods() if method.kind.fits):
                rival = _trial(pilot, points, series, name, _MOST_FOR_LENGTH, rng)
                if not rival.is_short and rival.height > best.height - _SURE * best.error:
                    best = rival
        choices.append(best.choice)
    return choices


def last_states(
    spec: Spec, observed: np.ndarray, inputs: Inputs, count: int, rng: np.random.Generator
) -> np.ndarray | None:
    """`count` draws of the last row's state at one point, as (draw, series, state). None if a run fails.

    Draws pool the particles that each would have had, and a run with so many has next to no bias.
    """
    estimator = Estimator(replace(spec, options=_PINNABLE), observed, inputs.times)
    states = np.empty((count, len(observed), spec.description.layout.size))
    for series, choice in enumerate(choose_for_paths(spec, observed, [inputs], rng)):
        loaded, belief = estimator.filter(choice.method, inputs), estimator.spec.belief_of(choice.method)
        sharing = max(_MOST_IN_A_SHARED_RUN // choice.n_particles, _FEWEST_SHARING)
        for out in np.array_split(states[:, series], -(-count // sharing)):
            loaded.set_particles(max(len(out), _FEWEST_SHARING) * choice.n_particles)
            loaded.seeds[series], key = rng.random(), int(rng.integers(2**62))
            held, loglik = draw_last_states(loaded, series, range(key, key + len(out)))
            if loglik == -np.inf:
                return None
            out[:] = belief.points(held, rng)
    return states


class _Trial(NamedTuple):
    choice: Choice
    height: float  # The typical log-likelihood estimate.
    error: float  # The standard error of that.
    is_short: bool  # Whether it needs more than `_MOST` particles.


def _trial(
    pilot: Estimator, points: Sequence[Inputs], series: int, name: str, count: int, rng: np.random.Generator
) -> _Trial:
    """Grow a filter's particles, from `count`, until its noise says how many it needs."""
    spec, method, most = pilot.spec, Method(name), max(count, _MOST)
    routines = backward(spec.description, spec.derived.program(name), conditional=True).routines
    while True:
        gains = np.array([_gains(pilot.filter(method, point), series, count, spec, rng) for point in points])
        needed = count * _excess_noise(gains, _QUIET if "score" in routines else _SILENT)
        if needed <= _GROWTH * count or count == most:
            break
        count = min(_GROWTH * count, most)
    totals = gains.sum(axis=2)
    height = np.median(np.where(np.isnan(totals), -np.inf, totals), axis=1).mean()
    error = np.sqrt(np.nan_to_num(totals.var(axis=1, ddof=1)).mean() / totals.size)
    return _Trial(Choice(method, int(np.clip(needed, _FEWEST, most))), height, error, needed > _MOST)


def _sound_filters(estimator: Estimator, inputs: Inputs, rng: np.random.Generator) -> list[Choice]:
    """Tuning's choice. It would give a long series particles in step with its rows, which no path needs."""
    pilot, methods = pilot_at_point(estimator, inputs, rng, load=1.0), estimator.spec.methods()
    if estimator.n_rows > _LONG_SERIES:
        with suppress(OutOfReach):  # A few hard rows do need more.
            return choose_once(replace(pilot, most=_MOST_FOR_LENGTH), methods)
    return choose_once(pilot, methods)


def _gains(
    loaded: ParticleFilter, series: int, n_particles: int, spec: Spec, rng: np.random.Generator
) -> np.ndarray:
    """What each window adds to the estimate, look-ahead included, as (run, window). NaN if the run fails."""
    loaded.set_particles(n_particles)
    job, edges = loaded.jobs[series], [*range(0, loaded.n_steps, _WINDOW * spec.substeps), loaded.n_steps]
    totals = np.zeros((_RUNS, len(edges)))
    for run in totals:
        loaded.seeds[series] = rng.random()
        for window in range(1, len(edges)):
            loaded.advance.ctypes(int(loaded.addresses[series]), edges[window - 1], edges[window])
            run[window] = job["settled_loglik"]
        run[-1] = job["loglik"] if job["loglik"] > -np.inf else np.nan
    return np.diff(totals)


def _excess_noise(gains: np.ndarray, allowed_nearby: float) -> float:
    """By what factor the particles must grow for the whole series, or else every stretch, to be quiet."""
    # A point at which every run fails is refused when its turn comes.
    gains = gains[~np.isnan(gains[..., -1]).all(axis=1)]
    if not gains.size or np.isnan(gains).any():
        return np.inf if gains.size else 1.0
    whole, windows = gains.sum(axis=2).var(axis=1, ddof=1).mean(), gains.var(axis=1, ddof=1).mean(axis=0)
    # Errors that last for m windows make the whole m times the sum, and a stretch m^2 times one window.
    memory = whole / windows.sum() if whole > windows.sum() else 1.0
    return min(whole / _QUIET, memory**2 * windows.max() / allowed_nearby)


class ConditionalPaths:
    """Draws paths on one data set, with a choice of filter for each series."""

    def __init__(self, spec: Spec, observed: np.ndarray, times: np.ndarray, choices: list[Choice]) -> None:
        self.estimator, self.choices = Estimator(replace(spec, options=_PINNABLE), observed, times), choices
        self._smoothers: dict[Method, Smoother] = {}

    def draw(self, inputs: Inputs, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Each series' path after x_0, as (step, state)."""
        estimator = self.estimator
        filters = {method: estimator.filter(method, inputs) for method in {c.method for c in self.choices}}
        for method in filters.keys() - self._smoothers.keys():
            program = backward(estimator.spec.description, filters[method].program, conditional=True)
            self._smoothers[method] = Smoother(program, estimator.data, inputs.covariates)
        for series, choice in enumerate(self.choices):
            loaded = filters[choice.method]
            for attempt in range(_ATTEMPTS):
                loaded.set_particles(choice.n_particles * _GROWTH**attempt)
                if (path := self._smoothers[choice.method].sweep(loaded, series, _SWEEPS, rng)) is not None:
                    own, belief = np.s_[series : series + 1], estimator.spec.belief_of(choice.method)
                    tables = estimator.data[own], inputs.parameters[own], inputs.covariates[own]
                    yield belief.completed(path[None], *tables, rng)[0]
                    break
            else:
                raise ValueError(
                    f"A draw has no path: {estimator.explain_failure(loaded, series)}. "
                    "Give the model and the data that the trace was sampled from."
                )

"""The observations that give a filter trouble, or that the model did not see coming."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.analysis.diagnosis.noise import NoiseReport
from pmc_smc.analysis.draws import Draws
from pmc_smc.analysis.filtering import summarise
from pmc_smc.analysis.forward_pass import usual_count
from pmc_smc.variables.labels import Labels
from pmc_smc.variables.terms import Term

_COLLAPSED_SHARE, _COLLAPSED_COUNTS = 0.05, (1.5, 10)  # The share, held within these numbers of particles.
# Past the log of the number of rows: about one sound Gaussian series in 100 gets there.
_SURPRISE_MARGIN = 3.0
_SD_OF_A_CERTAIN_COUNT = 0.4  # A Gaussian this narrow has a peak density of 1.
_DRAWS_FOR_SURPRISE = 8


@dataclass(frozen=True)
class HardRow:
    """`problem` is "impossible", "outlier" or "collapse".

    `size` is, in turn, the share of runs that fail there, the surprise as a number of Gaussian standard
    deviations, or the effective share of particles left.
    """

    variable: str
    series: int
    row: int
    time: Any
    problem: str
    size: float


def describe(row: HardRow, term: Term) -> str:
    index = Labels.of(term).index
    plain = index.equals(pd.RangeIndex(1, len(index) + 1))
    return replace(term.spec, index=None if plain else index).describe_row(row.series, row.row)


def find_hard_rows(
    term: Term, source: Any, noise: NoiseReport | None, rng: np.random.Generator
) -> list[HardRow]:
    """For each problem, the worst rows first."""
    labels, seen = Labels.of(term), ~np.isnan(term.observed).all(axis=2)
    surprise = _surprise(term, Draws(source, _DRAWS_FOR_SURPRISE), labels, rng)
    usual = np.log(seen.sum() or 1) + _SURPRISE_MARGIN + term.observed.shape[2] - 1
    found = {"outlier": (seen & (usual < surprise) & (surprise < np.inf), np.sqrt(2 * np.fmax(surprise, 0)))}
    if noise is None:
        first_failure = np.diff(surprise == np.inf, prepend=False, axis=1)
        found["impossible"] = first_failure, np.ones(seen.shape)
    else:
        counts = np.array([[choice.n_particles] for choice in noise.choices])
        found["impossible"] = noise.failures > 0, noise.failures
        least = np.where(counts > 2, np.clip(_COLLAPSED_SHARE * counts, *_COLLAPSED_COUNTS) / counts, 0)
        found["collapse"] = seen & (noise.support < least), noise.support
    rows = [
        HardRow(term.name, int(series), int(row), labels.index[row], problem, float(sizes[series, row]))
        for problem, (flags, sizes) in found.items()
        for series, row in np.argwhere(flags)
    ]
    return sorted(rows, key=lambda row: (row.problem, row.size if row.problem == "collapse" else -row.size))


def _surprise(term: Term, draws: Draws, labels: Labels, rng: np.random.Generator) -> np.ndarray:
    """How far each log increment lies below the peak of a Gaussian as wide as its forecast: z^2 / 2."""
    count = term.spec.options.n_particles or usual_count(draws)  # Fixed, or a hard row would stop the filter.
    result = summarise(term, draws, labels, np.empty(0), {"n_particles": count}, rng, lambda _: None)
    spread = result["forecast_sd"].values.reshape(term.observed.shape)
    spread = np.maximum(spread, _SD_OF_A_CERTAIN_COUNT * np.array(term.spec.description.counted))
    loglik = result["loglik"].values.reshape(spread.shape[:2])
    with np.errstate(divide="ignore", invalid="ignore"):
        peak = -np.where(np.isnan(term.observed), 0, np.log(np.sqrt(2 * np.pi) * spread)).sum(axis=2)
        return np.where(loglik == -np.inf, np.inf, peak - loglik)

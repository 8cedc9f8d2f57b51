"""`diagnose`: what ArviZ cannot know about a pseudo-marginal chain.

A chain that draws a lucky, high estimate of the likelihood stays where it is until it draws another.
So noise in the estimate shows as long runs of rejections, and the cure is more particles or a better
filter. The noise often comes from a few observations, which are named.
"""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats import summary

from pmc_smc.analysis.diagnosis.hard_rows import HardRow, describe, find_hard_rows
from pmc_smc.analysis.diagnosis.noise import NoiseReport, measure_noise, require_replicates
from pmc_smc.analysis.draws import Draws, select_terms
from pmc_smc.analysis.trace import has_group, parameters_of
from pmc_smc.filters.measure import CORRELATED_ALLOWANCE
from pmc_smc.filters.tuning import particles_for
from pmc_smc.machine.progress import progress
from pmc_smc.variables.terms import Term

_NOISY_VARIANCE = 2.25  # Of the log-likelihood estimate.
_QUIET_ENOUGH, _VARIANCE_OF_A_FAILURE = 1.3, 10.0
_LONG_RUN, _STUCK_DRAWS = 60, 50  # Rejections in a row, in iterations and in draws.
_LOW_ACCEPTANCE, _FEWEST_EFFECTIVE_DRAWS = 0.05, 100
_MOST_MEASURED = 10_000  # A larger particle count is advised without being tried.
_ROWS_NAMED = 3
_FAILURES_TOLERATED = 0.05  # The share of runs that may give -inf without comment.
_ROW_ADVICE = {
    "impossible": "No particle can explain {name} at {rows}, so runs of the filter give -inf. Check those "
    "data, widen the observation's distribution, or use more particles.",
    "outlier": "{name} is far outside its one-step forecast at {rows}. Check those data, or give the noise "
    "heavier tails.",
    "collapse": "The weights collapse onto a few particles for {name} at {rows}. Use more particles, or a "
    "filter that looks at the observation.",
}


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """Prints as a short report. A figure is NaN or None where the input cannot give it."""

    loglik_sd: float  # The root mean square of `loglik_sds`.
    loglik_sds: np.ndarray  # The sd of the log-likelihood estimate at each draw that was probed.
    acceptance_rate: float
    longest_rejection_run: int | None  # In Metropolis-Hastings iterations.
    autocorrelation_time: pd.Series  # For each parameter, the draws that are worth one independent draw.
    hard_rows: pd.DataFrame  # The columns are those of `HardRow`.
    advice: list[str]  # A line for each problem found.

    def __repr__(self) -> str:
        figures = {}
        if len(sds := self.loglik_sds):
            spread = f" ({sds.min():.2f} to {sds.max():.2f} across the posterior)" * (len(sds) > 1)
            figures["Log-likelihood sd"] = f"{self.loglik_sd:.2f}{spread}"
        if self.longest_rejection_run is not None:
            figures["Acceptance rate"] = f"{self.acceptance_rate:.2f}"
            figures["Longest rejection run"] = f"{self.longest_rejection_run:,} iterations"
        if len(times := self.autocorrelation_time.dropna()):
            figures["Autocorrelation time"] = f"{times.max():.1f} draws at worst ({times.idxmax()})"
        lines = [f"{name:<23}{value}" for name, value in figures.items()]
        return "\n".join(lines + ([f"- {line}" for line in self.advice] or ["No problems found."]))


def diagnose(
    idata: xr.DataTree | Mapping[str, Any],
    *,
    draws: int = 12,
    replicates: int = 10,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Diagnosis:
    """Check a trace, or the filter at one point, and give a line of advice for each problem.

    The chain's own filter is run `replicates` times at each of `draws` evenly spaced draws. Without a
    model, only the chain is checked.
    """
    require_replicates(replicates)
    probed, rng = Draws(idata, draws), np.random.default_rng(random_seed)
    if probed.count == 1:
        replicates *= draws
    acceptance, longest_run, iterations = _chain_figures(idata)
    times = _autocorrelation_times(idata) if probed.posterior is not None else pd.Series(dtype=float)
    unchecked = probed.posterior is not None and (model or pm.Model.get_context(error_if_none=False)) is None
    terms = [] if unchecked else select_terms(model, None)
    variances, rows, advice = [], [], list[str]()
    with progress("Diagnosing", probed.count * len(terms), progressbar) as advance:
        for term in terms:
            noise = None if term.seed is None else measure_noise(term, probed, replicates, rng, advance)
            variances.append(np.zeros(probed.count) if noise is None else noise.variance.sum(axis=1))
            if noise and _is_noisy(term, probed, noise, longest_run or 0):
                advice.append(_noise_advice(term, Draws(idata, min(draws, 4)), noise, longest_run, rng))
            found = find_hard_rows(term, idata, noise, rng)
            rows += found
            advice += _row_advice(term, found)
    if longest_run is not None:
        advice += _chain_advice(acceptance, longest_run, iterations)
    if times.notna().any() and (effective := Draws(idata).count / times.max()) < _FEWEST_EFFECTIVE_DRAWS:
        advice.append(
            f"The draws of {times.idxmax()} are worth {effective:.0f} independent ones. Sample longer."
        )
    if unchecked:
        advice.append(
            "The filter was not checked. Pass model= to measure its noise and find hard observations."
        )
    total = np.sum(variances, axis=0) if variances else np.empty(0)
    table = pd.DataFrame(map(astuple, rows), columns=[field.name for field in fields(HardRow)])
    sd = float(np.sqrt(total.mean())) if variances else np.nan
    return Diagnosis(sd, np.sqrt(total), acceptance, longest_run, times, table, advice)


def _chain_figures(idata: Any) -> tuple[float, int | None, float]:
    """The acceptance rate, the longest rejection run and the iterations in a draw, if PMH made the trace."""
    if not has_group(idata, "sample_stats") or "pmh_rejection_run" not in idata["sample_stats"]:
        return np.nan, None, np.nan
    stats = idata["sample_stats"]
    rate, run, iterations = (
        stats[f"pmh_{name}"] for name in ("acceptance_rate", "rejection_run", "iterations")
    )
    return float(rate.mean()), int(run.max()), float(iterations.mean())


def _autocorrelation_times(idata: Any) -> pd.Series:
    parameters = parameters_of(idata)
    if not parameters or parameters.sizes["draw"] < 4:
        return pd.Series(dtype=float)
    with np.errstate(invalid="ignore"):  # A Deterministic may be constant.
        effective = summary(parameters, kind="diagnostics", round_to="none")["ess_bulk"]
    return (Draws(idata).count / effective).rename("autocorrelation_time")


def _is_noisy(term: Term, draws: Draws, noise: NoiseReport, longest_run: int) -> bool:
    """PMH can move the series of a panel one at a time, and the seeds of a long series a few at a time."""
    seeds = draws.seeds(term)
    allowance = CORRELATED_ALLOWANCE if seeds is not None and seeds.shape[2] > 1 else 1
    by_series = noise.variance.mean(axis=0)
    stalled = longest_run >= _LONG_RUN and by_series.sum() > _NOISY_VARIANCE
    is_loud = stalled or by_series.max() > _NOISY_VARIANCE * allowance
    return bool(is_loud and np.isfinite(noise.variance).any())


def _noise_advice(term: Term, draws: Draws, noise: NoiseReport, longest_run: int | None, rng: Any) -> str:
    """The count is measured again, because a variance far above 1 says little about how fast it falls."""

    def variance_of(measured: NoiseReport) -> float:
        return float(
            np.ma.masked_invalid(measured.variance).mean(axis=0).filled(_VARIANCE_OF_A_FAILURE).sum()
        )

    used = noise.choices[int(np.argmax(noise.variance.mean(axis=0)))]
    enough = particles_for(variance_of(noise), used.n_particles, used.method)
    while enough < _MOST_MEASURED:
        larger = measure_noise(term, draws, 12, rng, n_particles=enough)
        if variance_of(larger) < _QUIET_ENOUGH:
            break
        enough = particles_for(variance_of(larger), enough, used.method)
    run = "" if longest_run is None else f", and the longest rejection run was {longest_run:,} iterations"
    return (
        f"With {used.n_particles:,} particles the log-likelihood estimate of {term.name} is too noisy "
        f"(sd {np.sqrt(variance_of(noise)):.1f}){run}. Use about n_particles={enough}."
    )


def _row_advice(term: Term, rows: list[HardRow]) -> Iterator[str]:
    for problem, line in _ROW_ADVICE.items():
        found = [row for row in rows if row.problem == problem]
        if found and (problem != "impossible" or sum(row.size for row in found) >= _FAILURES_TOLERATED):
            more = f" and {len(found) - _ROWS_NAMED} more" * (len(found) > _ROWS_NAMED)
            yield line.format(
                name=term.name, rows=", ".join(describe(r, term) for r in found[:_ROWS_NAMED]) + more
            )


def _chain_advice(acceptance: float, longest_run: int, iterations: float) -> Iterator[str]:
    if longest_run >= max(_LONG_RUN, _STUCK_DRAWS * iterations):
        yield (
            f"A chain was stuck for {longest_run:,} iterations, so its draws may mislead. If the filter is "
            "not noisy, reparameterise."
        )
    if acceptance < _LOW_ACCEPTANCE:
        yield (
            f"Only {acceptance:.1%} of proposals were accepted. If the filter is not noisy, take smaller "
            "steps if you gave `proposal_cov`, and else reparameterise."
        )

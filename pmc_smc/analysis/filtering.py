"""`filter_states`: what is known at each time from the data up to that time."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import rcParams
from scipy.special import ndtr

from pmc_smc.analysis.diagnosis.pit import Transform
from pmc_smc.analysis.draws import Draws, select_terms
from pmc_smc.analysis.forward_pass import describing_filter, each_draw
from pmc_smc.analysis.marginals import MixtureOverDraws
from pmc_smc.filters.beliefs.exact import count_values
from pmc_smc.filters.beliefs.marginals import Normal, WeightedPoints
from pmc_smc.filters.simulation.dynamics import SimulationTables
from pmc_smc.machine.progress import Advance, progress
from pmc_smc.variables.labels import Labels, as_one_dataset
from pmc_smc.variables.terms import Term


def filter_states(
    point_or_idata: Mapping[Any, Any] | xr.DataTree,
    *,
    draws: int = 100,
    quantiles: Sequence[float] | None = None,
    var_names: str | Sequence[str] | None = None,
    filter: str | None = None,
    n_particles: int | None = None,
    resampling: str | None = None,
    ess_threshold: float | None = None,
    noise: str | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """The one-step predicted and the filtered states, at a point or mixed over `draws` of a trace's draws.

    The filter's options are as in `estimate_loglik`. The twisted filter's particles describe the filtering
    distribution poorly, so an untwisted filter runs in its place. With several state-space
    variables, each name below is prefixed with the variable's.

    Returns
    -------
    predicted_mean, predicted_sd, predicted_quantile
        Of p(x_t | y_1..y_{t-1}). The default `quantiles` are the median and ArviZ's default interval.
    filtered_mean, filtered_sd, filtered_quantile
        Of p(x_t | y_1..y_t).
    forecast_mean, forecast_sd, forecast_quantile
        Of p(y_t | y_1..y_{t-1}).
    predicted_probability, filtered_probability
        Of each value of the state, for a hidden Markov model.
    pit, residual
        P(Y_t <= y_t | y_1..y_{t-1}) for each component, randomised for counts, and its normal quantile. Under
        a right model they are uniform and standard normal, and independent over time.
    loglik
        log p(y_t | y_1..y_{t-1}). The increments sum to the log-likelihood. Over draws, their mean.
    ess, resampled
        The effective number of particles after y_t, and whether they were resampled on the way to x_t.
        Over draws, the mean and the share. An exact filter has an `ess` of NaN.
    """
    terms, kept, levels = select_terms(model, var_names), Draws(point_or_idata, draws), _levels(quantiles)
    options: dict[str, Any] = {"filter": filter, "n_particles": n_particles, "resampling": resampling}
    options |= {"ess_threshold": ess_threshold, "noise": noise}
    rng, results = np.random.default_rng(random_seed), {}
    n_runs = kept.count * sum(len(term.observed) for term in terms)
    with progress("Filtering", n_runs, progressbar) as advance:
        for term in map(Term.drawing_lags, terms):
            labels = Labels.of(term, len(terms) > 1)
            kept.require_valid(term)
            results[term.name] = summarise(term, kept, labels, levels, options, rng, advance)
            _warn_of_failure(term, results[term.name]["loglik"].values)
    return as_one_dataset(results)


def _levels(quantiles: Sequence[float] | None) -> np.ndarray:
    tail = round((1 - rcParams["stats.ci_prob"]) / 2, 12)
    levels = np.array([tail, 0.5, round(1 - tail, 12)] if quantiles is None else quantiles, float, ndmin=1)
    if levels.ndim > 1 or not np.all((levels > 0) & (levels < 1)):
        raise ValueError(f"quantiles={quantiles!r} are not probabilities. Give numbers between 0 and 1.")
    return levels


def _warn_of_failure(term: Term, increments: np.ndarray) -> None:
    for series, row in np.argwhere(increments.reshape(len(term.observed), -1) == -np.inf)[:1]:
        warnings.warn(
            f"The filter cannot explain {term.name} at {term.spec.describe_row(series, row)}, so `loglik` "
            "is -inf from there on. Check that observation and the parameters, or use more particles.",
            stacklevel=3,
        )


def summarise(
    term: Term,
    draws: Draws,
    labels: Labels,
    levels: np.ndarray,
    options: Mapping[str, Any],
    rng: np.random.Generator,
    advance: Advance,
) -> xr.Dataset:
    """The result of `filter_states` for one variable."""
    spec, choice = describing_filter(term, draws, rng, **options)
    (n_series, n_rows, n_observed), n_states = term.observed.shape, spec.description.layout.size
    sizes = {"predicted": n_states, "filtered": n_states, "forecast": n_observed}
    mixtures = {
        name: MixtureOverDraws((size, n_series, n_rows), draws.count, levels) for name, size in sizes.items()
    }
    n_values = count_values(term.declared.derived.exact)
    chances = {
        name: MixtureOverDraws((n_values, n_series, n_rows), draws.count, levels[:0])
        for name in ("predicted", "filtered")
        if n_values
    }

    transform = Transform(spec, term.observed, draws.count, rng.spawn(1)[0])

    def report(
        draw: int,
        series: int,
        tables: SimulationTables,
        name: str,
        first_row: int,
        part: WeightedPoints | Normal,
    ) -> None:
        transform.add(tables, series, name, first_row, part)
        mixtures[name].add(draw, series, first_row, part, rng)
        if name in chances and isinstance(part, WeightedPoints):
            indicators = part.values[:1] == np.arange(n_values)[:, None, None]
            chances[name].add(
                draw, series, first_row, WeightedPoints(indicators.astype(float), part.weights), rng
            )

    totals = {name: np.zeros((n_series, n_rows)) for name in ("loglik", "ess", "resampled")}
    for draw, forward in enumerate(each_draw(term, spec, draws, rng)):
        for series in range(n_series):
            course = forward.run(series, choice, partial(report, draw, series, forward.tables(series)))
            for name, total in totals.items():
                total[series] += getattr(course, name)
            advance(1)

    result = xr.Dataset()
    for name, mixture in mixtures.items():
        axes = labels.observation if name == "forecast" else labels.state
        mean, sd, points = mixture.summary()
        result[f"{name}_mean"], result[f"{name}_sd"] = labels.array(mean, axes), labels.array(sd, axes)
        result[f"{name}_quantile"] = labels.array(points, axes, {"quantile": levels})
    residuals = transform.residuals(
        *(result[f"forecast_{key}"].values.reshape(term.observed.shape) for key in ("mean", "sd"))
    )
    result["pit"], result["residual"] = (
        labels.array(x, labels.observation) for x in (ndtr(residuals), residuals)
    )
    for name, mixture in chances.items():
        result[f"{name}_probability"] = labels.array(
            mixture.summary()[0], {f"{term.name}_value": range(n_values)}
        )
    result.update({name: labels.array(total / draws.count) for name, total in totals.items()})
    if draws.posterior is None:
        result["resampled"] = result["resampled"] > 0
    count = {"n_particles": choice.n_particles} if spec.belief.is_noisy else {}
    return result.assign_attrs(filter=choice.method.filter, **count)

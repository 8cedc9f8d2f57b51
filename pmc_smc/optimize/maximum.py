"""`maximize`: the maximum likelihood estimate, with its standard errors."""

import warnings
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pmc_smc.machine.progress import progress
from pmc_smc.optimize.coordinates import Coordinates
from pmc_smc.optimize.edges import Edges, find_edges, split_ridges
from pmc_smc.optimize.finishing import Peak, finish
from pmc_smc.optimize.objective import Objective
from pmc_smc.optimize.search import N_STAGES, MaximumSearch, Route, Starts, require_starts

DEFAULT_STARTS = 20  # They miss a peak that a quarter of all starts reach in one call of 300.
_MEASURING_RUNS, _MOST_GROWTH = 24, 4
_TIED = 0.9  # Entries that change this much, beside the one that changes most, are named with it.
_MOST_NAMED = 8


@dataclass(frozen=True, eq=False, repr=False)
class Maximum:
    """What `maximize` found. Its docstring describes the fields."""

    point: dict[str, Any]
    loglik: float
    loglik_error: float
    standard_errors: dict[str, Any]
    starts: pd.DataFrame
    covariance: pd.DataFrame
    on_boundary: list[str]
    on_ridge: list[str]
    converged: bool

    def __repr__(self) -> str:
        columns = {"estimate": self.point, "standard_error": self.standard_errors}
        table = pd.DataFrame(
            {name: np.concatenate(list(values.values()), axis=None) for name, values in columns.items()},
            self.covariance.index,
        )
        notes = dict.fromkeys(self.on_boundary, "on a boundary") | dict.fromkeys(self.on_ridge, "on a ridge")
        table[""] = [notes.get(label, "") for label in table.index]
        head = f"Log-likelihood {self.loglik:.3f}, with Monte Carlo error {self.loglik_error:.2g}"
        return f"{head}{'' if self.converged else '; not converged'}\n{table}"


def maximize(
    *,
    prior: bool = False,
    starts: Starts = DEFAULT_STARTS,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Maximum:
    """The values of the free variables that maximise the likelihood of all the model's data.

    The result's `point` and `standard_errors` map names to values on their natural scale, and `covariance`
    is a table of all entries. `loglik` is the log-likelihood at `point`, and `loglik_error` its Monte Carlo
    error as an estimate of the maximum. The table `starts` shows where each start led, the highest first.
    `on_boundary` lists the entries at an end of their range, whose standard error is NaN, and `on_ridge`
    those that the data leave undetermined, whose standard error is infinite. Either gives a warning, and so
    does `converged` if it is False.

    Parameters
    ----------
    prior
        If True, maximise the posterior density on the natural scale. Otherwise the priors only give each
        parameter's range and scatter the starts. `loglik` never includes them.
    starts
        How many to scatter about the initial point, or a list of points. A point may leave variables out.
        With a count, an axis that has many peaks, such as a period's, adds starts at its highest.
    """
    require_options(prior, starts)
    objective = Objective(model, prior, np.random.default_rng(random_seed))
    with progress("Maximising", N_STAGES + 1, progressbar) as advance, np.errstate(all="ignore"):
        search = MaximumSearch(objective)
        routes, peak = search.run(starts, advance)
        result = _report(search, _hold_edges(search, peak), routes)
        advance(1)
    _warn(result)
    return result


def require_options(prior: bool, starts: Starts) -> None:
    if not isinstance(prior, bool | np.bool):
        raise ValueError(f"prior={prior!r} is not True or False. The priors themselves belong in the model.")
    require_starts(starts)


def measure(objective: Objective, position: np.ndarray, peak: Peak) -> tuple[float, float]:
    """The height at a peak, and its error as an estimate of the height at the very top."""
    with objective.trying_filters():
        if (noise := objective.noise(position)) > 1:  # The mean of such likelihoods would rest on a few runs.
            objective.quieten(min(noise**2, _MOST_GROWTH))
        height, error = objective.measure(position, _MEASURING_RUNS)
    return height, float(np.hypot(error, peak.shortfall))


def _hold_edges(search: MaximumSearch, peak: Peak) -> Edges:
    surface, own = search.surface(peak.position), search.objective.coordinates
    # The way to change one entry of a simplex alone is along no axis.
    alone = np.linalg.pinv(_relative_jacobian(own, peak.position)).T
    edges = find_edges(surface, peak, np.vstack([alone, np.eye(len(own.initial))]), search.noise)
    if edges.peak is peak or search.is_screened:
        return edges
    return replace(edges, peak=finish(surface, edges.peak, search.noise))


def _relative_jacobian(own: Coordinates, position: np.ndarray) -> np.ndarray:
    jacobian = own.jacobian(position)
    return jacobian / (np.linalg.norm(jacobian, axis=1, keepdims=True) + 1e-300)


def _report(search: MaximumSearch, edges: Edges, routes: list[Route]) -> Maximum:
    objective, peak = search.objective, edges.peak
    root, ridges = split_ridges(surface := search.surface(peak.position), peak, search.noise)
    peak = replace(peak, root=root) if ridges.size else peak
    if ridges.size and not search.is_screened:  # Their bends have spoilt the curvature across them.
        peak = finish(surface, peak, search.noise)
    own, position, root = objective.coordinates, peak.position, peak.root
    jacobian, relative = own.jacobian(position), _relative_jacobian(own, position)

    def moved_by(ways: list[np.ndarray]) -> np.ndarray:
        changes = np.abs(relative @ np.reshape(ways, (-1, len(position))).T)
        return (changes >= _TIED * changes.max(axis=0)).any(axis=1)

    covariance = jacobian @ root @ (jacobian @ root).T
    on_boundary = moved_by(edges.boundaries)
    on_ridge = moved_by(edges.flats) | (np.sum((jacobian @ ridges) ** 2, axis=1) > covariance.diagonal())
    on_ridge &= ~on_boundary
    covariance[on_boundary | on_ridge] = covariance[:, on_boundary | on_ridge] = np.nan
    covariance[on_ridge, on_ridge] = np.inf

    def loglik(height: float, position: np.ndarray) -> float:
        return height - (objective.log_prior(position) if objective.with_prior else 0.0)

    starts = pd.DataFrame(
        [[loglik(route.height, route.top), route.error, *own.entries(route.top)] for route in routes],
        columns=["loglik", "loglik_error", *own.labels],
    )
    starts = starts.rename_axis("start").iloc[np.argsort([-route.height for route in routes])]
    height, error = measure(objective, position, peak)
    return Maximum(
        own.named(own.entries(position)),
        loglik(height, position),
        error,
        own.named(np.sqrt(covariance.diagonal())),
        starts,
        pd.DataFrame(covariance, own.labels, own.labels),
        list(compress(own.labels, on_boundary)),
        list(compress(own.labels, on_ridge)),
        peak.is_settled,
    )


def _warn(result: Maximum) -> None:
    def listed(labels: list[str]) -> str:
        return ", ".join(labels[:_MOST_NAMED]) + f" and {len(labels) - _MOST_NAMED} more" * (
            len(labels) > _MOST_NAMED
        )

    messages = [
        f"The maximum is on a boundary of {listed(result.on_boundary)}, where no standard error is valid. "
        "Those of the others take it as fixed. Use pmc_smc.profile for an interval."
        * bool(result.on_boundary),
        f"The likelihood has a flat ridge: the data do not determine {listed(result.on_ridge)}. "
        "Fix one of them with pm.do, or give prior=True." * bool(result.on_ridge),
        "The search did not converge, so the maximum may be higher and the standard errors are rough. "
        "Call maximize again with starts=[result.point]." * (not result.converged),
    ]
    for message in filter(None, messages):
        warnings.warn(message, RuntimeWarning, stacklevel=3)

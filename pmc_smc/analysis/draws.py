"""Posterior draws, or one point, as the tables that the filters run on. They come a batch at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.pytensorf import extract_obs_data
from pytensor.graph.replace import graph_replace, vectorize_graph

from pmc_smc.analysis.trace import SAMPLE_DIMS, has_group, posterior_of
from pmc_smc.filters.beliefs.series import Batch
from pmc_smc.filters.choice import Choice, require_count
from pmc_smc.filters.derived import Derived
from pmc_smc.filters.simulation.dynamics import SimulationTables
from pmc_smc.filters.simulation.strays import POINTS_CHECKED, may_stray, require_no_strays
from pmc_smc.model.parameters import Input
from pmc_smc.variables.terms import INTERPRETED, Term, find_terms, without_dims

_VALUES_PER_BATCH, _LARGEST_BATCH, _FEWEST_BATCHES = 2**21, 256, 16
_PARAMETERS_PER_BATCH = 2**23  # A large linear model has about a million in each draw.


def select_terms(
    model: pm.Model | None, var_names: str | Sequence[str] | None, unobserved: bool = False
) -> list[Term]:
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        raise TypeError("A trace does not hold its model. Pass model=, or call this inside `with model:`.")
    terms = {term.name: term for term in find_terms(model, unobserved)}
    names = list(terms) if var_names is None else [var_names] if isinstance(var_names, str) else var_names
    if not names or not set(names) <= set(terms):
        raise ValueError(
            f"var_names={var_names!r} must name state-space variables. Choose from {list(terms)}."
        )
    return [terms[name] for name in names]


def is_point(source: Any) -> bool:
    if isinstance(source, xr.DataTree | xr.Dataset):
        return isinstance(source, xr.Dataset) and not set(SAMPLE_DIMS) & set(source.dims)
    if not isinstance(source, Mapping):
        raise TypeError(
            f"Expected a trace or a dict of values, not {type(source).__name__}. Give one of those."
        )
    return True


@dataclass(frozen=True)
class DrawBatch(Batch):
    """Consecutive draws, from number `first`."""

    first: int
    seeds: np.ndarray | None  # (draw, series, block), if the runs can be replayed.

    def __len__(self) -> int:
        return len(self.parameters)

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + len(self))

    def tables(self, data: np.ndarray) -> SimulationTables:
        """For states that end in the axes (draw, series)."""
        by_column = self.parameters.transpose(2, 0, 1)
        return SimulationTables(
            by_column, data.transpose(1, 2, 0)[:, :, None], self.covariates.transpose(2, 3, 0, 1)
        )


class Draws:
    """The draws of a trace in a row, chain after chain; at `most` so many, evenly spaced; or one point."""

    def __init__(self, source: Any, most: int | None = None) -> None:
        if most is not None:
            require_count(most, "draws")
        self.source, self.posterior = source, None if is_point(source) else posterior_of(source)
        total = 1 if self.posterior is None else self.posterior.sizes["chain"] * self.posterior.sizes["draw"]
        self.count = min(total, most or total)
        self._kept = (2 * np.arange(self.count) + 1) * total // (2 * self.count)

    def subset(self, numbers: np.ndarray) -> Draws:
        fewer = copy(self)
        fewer.count, fewer._kept = len(numbers), self._kept[numbers]
        return fewer

    def stored_logliks(self) -> np.ndarray | None:
        """The estimate that PMH held at each draw, summed over all its filters; NaN where it is lost."""
        if not has_group(self.source, "sample_stats") or "pmh_loglik" not in self.source["sample_stats"]:
            return None
        assert self.posterior is not None
        stored = self.source["sample_stats"]["pmh_loglik"]
        if not set(SAMPLE_DIMS) <= set(stored.indexes) & set(self.posterior.indexes):
            return None
        for dim in SAMPLE_DIMS:  # The posterior may have been thinned alone.
            if not stored.indexes[dim].equals(self.posterior.indexes[dim]):
                stored = stored.drop_duplicates(dim).reindex({dim: self.posterior.indexes[dim]})
        values = stored.transpose(*SAMPLE_DIMS, ...).values
        # Several PMH steps each store one, and the last is the draw's.
        return values.reshape(values.shape[0] * values.shape[1], -1)[self._kept, -1]

    def _values(self, name: str, span: slice) -> np.ndarray:
        assert self.posterior is not None
        if name not in self.posterior:
            raise KeyError(
                f"The posterior lacks {name!r}. Give the trace of this model, with all its parameters."
            )
        values = self.posterior.variables[name].transpose(*SAMPLE_DIMS, ...).values
        return values[np.divmod(self._kept[span], values.shape[1])]

    def seeds(self, term: Term) -> np.ndarray | None:
        """The seeds as (draw, series, block), if PMH wrote them and the trace names no other data."""
        if self.posterior is None or term.seed is None or term.seed.name not in self.posterior:
            return None
        if has_group(self.source, "observed_data") and term.name in self.source["observed_data"]:
            fitted = self.source["observed_data"][term.name].values
            if not np.array_equal(fitted.ravel(), term.observed.ravel(), equal_nan=True):
                return None
        seeds = self._values(term.seed.name, slice(None))
        if seeds[0].size % len(term.observed):
            return None
        seeds = seeds.reshape(self.count, len(term.observed), -1)
        return seeds if all(Choice.in_seed(seed) for seed in seeds[[0, -1], 0, 0]) else None

    def batch_size(self, term: Term, n_rows: int) -> int:
        """Small enough for memory, and to share among workers, however many there are."""
        description = term.spec.description
        columns = description.layout.size + description.n_data + description.n_parameters
        columns += sum(covariate.size for covariate in description.covariates.values())
        fitting = _VALUES_PER_BATCH // (len(term.observed) * n_rows * term.spec.substeps * columns)
        return max(1, min(fitting, _LARGEST_BATCH, -(-self.count // _FEWEST_BATCHES)))

    def batches(self, term: Term, size: int | None = None) -> Iterator[DrawBatch]:
        most = _PARAMETERS_PER_BATCH // max(1, len(term.observed) * term.spec.description.n_parameters)
        size = max(1, min(size or self.batch_size(term, term.observed.shape[1]), most))
        evaluate, seeds = self._evaluator(term), self.seeds(term)
        for first in range(0, self.count, size):
            span = slice(first, first + size)
            yield DrawBatch(*_as_tables(term, evaluate(span)), first, None if seeds is None else seeds[span])

    def require_valid(self, term: Term) -> None:
        """Raise if invalid draws of the states or observations touch the posterior, judged at a few draws."""
        if may_stray(term.spec):
            batch = next(Draws(self.source, POINTS_CHECKED).batches(term, POINTS_CHECKED))
            data = term.spec.data_table(term.observed, batch.times)
            require_no_strays(term.spec, data, [batch.inputs(draw) for draw in range(len(batch))])

    def _evaluator(self, term: Term) -> Callable[[slice], list[np.ndarray]]:
        """The term's arguments for a span of draws, each with the draws as its first axis."""
        if self.posterior is None:
            return lambda _: [np.asarray(value)[None] for value in term.values_at(self.source)]
        free = [parent for parent in term.parents if parent not in term.model.observed_RVs]
        stand_ins = {parent: parent.type() for parent in free}
        data = {
            parent: parent.type.make_constant(extract_obs_data(term.model.rvs_to_values[parent]))
            for parent in term.parents
            if parent not in stand_ins
        }
        arguments = graph_replace(term.arguments, stand_ins | data, strict=False)
        inputs, arguments = without_dims(list(stand_ins.values()), arguments)
        stacked = {one: pt.tensor(dtype=one.dtype, shape=(None, *one.type.shape)) for one in inputs}
        outputs = vectorize_graph(arguments, stacked)
        function = pytensor.function(
            list(stacked.values()), outputs, mode=INTERPRETED, on_unused_input="ignore"
        )

        def evaluate(span: slice) -> list[np.ndarray]:
            with np.errstate(all="ignore"):
                results = function(*(self._values(parent.name, span).astype(parent.dtype) for parent in free))
            return [
                np.broadcast_to(result, (len(self._kept[span]), *result.shape[result.ndim - argument.ndim :]))
                for result, argument in zip(results, arguments, strict=True)
            ]

        return evaluate


def _as_tables(term: Term, values: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tables of many draws at once, by treating each draw of each series as a series of its own."""
    (times, *values), description = values, term.spec.description
    n_draws, (n_series, n_rows, _) = len(times), term.observed.shape

    def spread(value: np.ndarray, column: Input) -> np.ndarray:
        each = value if column.per_series else np.repeat(value[:, None], n_series, axis=1)
        return each.reshape(-1, *each.shape[2:])

    separate = replace(
        description,
        parameters=tuple(replace(column, per_series=True) for column in description.parameters),
        covariates={
            name: replace(column, per_series=True) for name, column in description.covariates.items()
        },
    )
    columns = [*description.parameters, *description.covariates.values()]
    inputs = replace(term.spec, derived=Derived(separate)).inputs(
        n_draws * n_series, n_rows, times[0], *map(spread, values, columns, strict=True)
    )
    covariates = np.broadcast_to(inputs.covariates, (n_draws * n_series, *inputs.covariates.shape[1:]))
    return (
        inputs.parameters.reshape(n_draws, n_series, description.n_parameters),
        covariates.reshape(n_draws, n_series, *covariates.shape[1:]),
        inputs.times,
    )

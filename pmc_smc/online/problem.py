"""What online learning needs of a model: its parameters, the terms besides the series, and a filter."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm

from pmc_smc.filters.choice import Method
from pmc_smc.filters.programs.exact import exact_program
from pmc_smc.filters.spec import Derived
from pmc_smc.machine.limits import MAX_STEPS
from pmc_smc.machine.particles.particle_filter import LoopSettings
from pmc_smc.model.description import FIRST_OBSERVED_COLUMN, INTERVAL, TIME
from pmc_smc.online.covariates import Covariates, value_of
from pmc_smc.online.parameters import Parameters, on_rows
from pmc_smc.online.population.cloud_filter import CloudFilter, FilterParts, Window
from pmc_smc.online.table import Table
from pmc_smc.variables.labels import Labels
from pmc_smc.variables.new_rows import RowReader
from pmc_smc.variables.terms import Term, is_state_space

_TIME, _INTERVAL = TIME.value[1], INTERVAL.value[1]  # Their columns.


@dataclass(frozen=True, eq=False)
class _Unobserved(Term):
    @functools.cached_property
    def observed(self) -> np.ndarray:
        return np.full((*value_of(self.rv.owner.inputs[2]), self.spec.description.n_observed), np.nan)


def _only_term(model: pm.Model) -> Term:
    series = [rv for rv in model.basic_RVs if is_state_space(rv)]
    if not series:
        raise ValueError("The model has no state-space variable. Add one, such as pmc_smc.StateSpace.")
    if len(series) > 1:
        raise NotImplementedError(
            f"SMC2 follows one state-space variable, and the model has {[rv.name for rv in series]}. "
            "Join them in a panel or a vector observation, or use pm.sample()."
        )
    return (Term if series[0] in model.observed_RVs else _Unobserved)(model, series[0])


class Problem:
    def __init__(self, model: pm.Model | None) -> None:
        self.model = model = pm.modelcontext(model).root
        self.term = term = _only_term(model)
        self.is_observed = term.rv in model.observed_RVs
        self.n_series, n_rows, _ = term.observed.shape
        self.parameters, self.labels, self.reader = Parameters(term), Labels.of(term), RowReader(term)

        count = len(term.spec.description.parameters)
        times, *values = term.arguments
        self.times = value_of(times) if term.spec.timed else np.arange(n_rows + 1.0)  # With that of x_0.
        self.covariates = Covariates(term.spec.description, values[count:], model, n_rows)
        spec, description = term.spec, self.covariates.description
        if description is not spec.description:
            spec = replace(spec, derived=Derived(description))
        if all(method.kind.fits for method in spec.methods()):  # They cannot take in one row at a time.
            spec = replace(spec, options=replace(spec.options, filter="auto"))
        self.spec = spec
        self._inputs = self.parameters.compile(
            [*self.parameters.log_densities(), *values[:count], *self.covariates.variables], n_densities=2
        )
        self._places, end = np.empty((self.n_series, description.n_parameters), int), 2
        for known in description.parameters:
            places = np.arange(end, end := end + known.size * (self.n_series if known.per_series else 1))
            self._places[:, known.column : known.column + known.size] = places.reshape(-1, known.size)

        self.exact = spec.derived.exact if spec.options.filter == "exact" else None
        methods = [Method("exact")] if self.exact else spec.methods()
        self.method = methods[0]
        self.fitted_method = methods[-1] if not self.exact and methods[-1].kind.fits else None
        self.engine = functools.cache(self._engine)

    def _engine(self, method: Method) -> CloudFilter:
        if self.exact:
            never_resample = LoopSettings(ess_threshold=0.0, check_every=MAX_STEPS)
            return CloudFilter(exact_program(self.spec.description, self.exact), never_resample)
        return CloudFilter(self.spec.derived.program(method.filter), self.spec.loop_settings(method))

    def parts(self, filters: np.ndarray) -> FilterParts:
        return self.engine(self.method).parts(filters)

    @property
    def size(self) -> int:
        """How many numbers there are to learn."""
        return self.parameters.columns.size

    def inputs(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row, the log prior, the log of the other terms, and the filters' parameters by series."""
        outputs = on_rows(self._inputs, positions)
        log_prior, log_others = np.where(outputs[:, :2] < np.inf, outputs[:, :2], -np.inf).T
        return log_prior, log_others, np.ascontiguousarray(outputs[:, self._places])

    def clock(self, rows: Table, first: int, stop: int) -> np.ndarray:
        """The time before row `first`, then those of the rows up to `stop`."""
        return rows["times"][first - 1 : stop] if first else np.append(self.times[0], rows["times"][:stop])

    def tables(self, rows: Table, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The data and covariate columns of some rows, as (series or 1, column, step)."""
        observed, covariates = rows["observed"][first:stop], rows["covariates"][first:stop]
        times = self.clock(rows, first, stop)
        if len(observed) == 1 and not math.isnan(observed.sum()):
            # A stream's usual case. Editing the table of another row is much quicker than building one.
            data, row_of_step = self._one_row[0].copy(), self._one_row[1]
            data[:, _TIME], data[:, _INTERVAL] = times[1], (times[1] - times[0]) / self.spec.substeps
            data[:, FIRST_OBSERVED_COLUMN : -observed.shape[2], -1] = observed[0]
        else:
            data = self.spec.data_table(observed.swapaxes(0, 1), times)
            row_of_step = self.spec.row_of_step(stop - first)
        return data, covariates.take(row_of_step, axis=0).transpose(1, 2, 0)

    @functools.cached_property
    def _one_row(self) -> tuple[np.ndarray, np.ndarray]:
        ones = np.ones((self.n_series, 1, self.spec.description.n_observed))
        return self.spec.data_table(ones, np.arange(2.0)), self.spec.row_of_step(1)

    def window(self, method: Method, rows: Table, first: int, stop: int) -> Window:
        if stop == 0:  # x_0 depends on no data.
            blank = np.zeros((self.n_series, 1, 1))
            return self.engine(method).window(blank, blank, 0)
        return self.engine(method).window(*self.tables(rows, first, stop), first * self.spec.substeps)

"""What online learning needs of a model: its parameters, the terms besides the series, and a filter."""

import copy
import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pmc_smc.data.clock.timeline import from_start
from pmc_smc.data.presample import Presample
from pmc_smc.filters.beliefs.belief import Integrates
from pmc_smc.filters.choice import Method
from pmc_smc.filters.derived import Derived
from pmc_smc.filters.spec import Spec
from pmc_smc.machine.particles.job import Noise
from pmc_smc.model.description import FIRST_OBSERVED_COLUMN, INTERVAL, STEP_START, TIME, Description, leaves
from pmc_smc.online.approximate.statistics import Statistics
from pmc_smc.online.covariates import Covariates, value_of
from pmc_smc.online.parameters import Parameters, on_rows
from pmc_smc.online.population.cloud import Cloud
from pmc_smc.online.population.cloud_filter import CloudFilter, FilterParts, Window
from pmc_smc.online.table import RowStore
from pmc_smc.symbolic.expr import Expr, Source, walk
from pmc_smc.variables.labels import Labels
from pmc_smc.variables.new_rows import NewCovariates, RowReader
from pmc_smc.variables.past import carrying_lags, for_data
from pmc_smc.variables.terms import Term, is_state_space

_TIME, _INTERVAL, _STEP_START = (leaf.value[1] for leaf in (TIME, INTERVAL, STEP_START))  # Their columns.


@dataclass(frozen=True, eq=False)
class _Unobserved(Term):
    @functools.cached_property
    def observed(self) -> np.ndarray:
        return np.full((*value_of(self.rv.owner.inputs[2]), self.declared.description.n_observed), np.nan)


def terms_of(model: pm.Model | None) -> list[Term]:
    model = pm.modelcontext(model).root
    series = [rv for rv in model.basic_RVs if is_state_space(rv)]
    if not series:
        raise ValueError("The model has no state-space variable. Add one, such as pmc_smc.StateSpace.")
    for rv in series:
        if used := [other.name for other in ancestors(rv.owner.inputs) if other in series]:
            raise NotImplementedError(
                f"SMC2 needs state-space variables that are independent given the parameters, and "
                f"{rv.name!r} reads {used[0]!r}. Pass its data as a covariate, or join the two variables."
            )
    return [(Term if rv in model.observed_RVs else _Unobserved)(model, rv) for rv in series]


def _require_points(spec: Spec) -> None:
    try:
        spec.require_suitable()
    except ValueError as reason:
        raise NotImplementedError(
            "Particle learning samples every state, which a diffuse start or an observation without noise "
            'rules out. Use method="variational" or "smc2".'
        ) from reason


class Track(NamedTuple):
    """A state-space variable that waits while another takes in rows. See `tracks.py`."""

    problem: Problem
    rows: RowStore
    n_particles: int


class Problem:
    def __init__(
        self,
        terms: list[Term],
        number: int = 0,
        integrates: Integrates = Integrates.ALL,
        needs_statistics: bool = False,
        forgets: bool = False,
    ) -> None:
        """That of one of the `terms`. If the learner `forgets` rows, its filters never run again."""
        self.term = term = terms[number]
        self.model = model = term.model
        self.number, self.others = number, tuple[Track, ...]()
        if term.spec.description.matrices:
            raise NotImplementedError("SMC2 cannot take a linear model of this size. Use pm.sample().")
        self.is_observed = term.rv in model.observed_RVs
        self.n_series, n_rows, _ = term.observed.shape
        self.parameters, self.labels, self.reader = Parameters(terms), Labels.of(term), RowReader(term)

        count = len(term.spec.description.parameters)
        times, *values = term.arguments
        self.grid = value_of(times) if term.spec.timed else np.arange(n_rows + 1.0)  # With the time of x_0.
        self.times = np.atleast_2d(self.grid).min(axis=0)  # Of the earliest series.
        # Whether lags are missing is left to `allowing_for`, which sees the rows as they come.
        spec = for_data(term.declared, term.observed[:, :0], values, insist=False)
        spec, self._carries = (
            replace(term.declared, presample=spec.presample, integrates=integrates),
            bool(spec.description.layout.hidden),
        )
        self.covariates = Covariates(spec.description, values[count:], model, n_rows, term.spec.layout.knots)
        self.forced = self.covariates.forced
        description = self.covariates.description
        if description is not spec.description:
            spec = replace(spec, derived=Derived(description))
        needs_statistics, self._forgets = needs_statistics and bool(self.size), forgets and bool(self.size)
        self._may_fit = len(terms) == 1 and not self._forgets
        spec = spec.with_states()
        if needs_statistics:  # They are those of a sampled path.
            spec = replace(spec, integrates=Integrates.NONE)
        # Fitted filters cannot take in one row at a time.
        if all(each.kind.fits or (needs_statistics and each.kind.integrates) for each in spec.methods()):
            spec = replace(spec, options=replace(spec.options, filter="auto"))
        if needs_statistics:
            _require_points(spec)
        given = [*values[:count], *self.covariates.variables]
        self._inputs = self.parameters.compile([*self.parameters.log_densities(), *given], n_densities=2)
        self._owners = self._owners_of(description, given) if needs_statistics else None
        self._places, end = np.empty((self.n_series, description.n_parameters), int), 2
        for known in description.parameters:
            places = np.arange(end, end := end + known.size * (self.n_series if known.per_series else 1))
            self._places[:, known.column : known.column + known.size] = places.reshape(-1, known.size)
        self._use(spec)
        self._first_covariates = self.covariates.own_table(n_rows, self.n_series)[:1]
        read = set(walk(description.initial.values))
        for name in () if self.is_observed else self.covariates.values:
            known = self.covariates.inputs[name]
            if not read.isdisjoint(leaves(Source.COVARIATE, known.size, known.column)):
                raise NotImplementedError(
                    f"`initial` reads the first row of covariate {name!r}, which has not arrived. Give the "
                    "model its first row, or make the covariate a Forcing."
                )

    def _owners_of(self, description: Description, given: list[Variable]) -> dict[Expr, list[str]]:
        """The names of the free variables behind each parameter leaf that has any."""
        owners: dict[Expr, list[str]] = {}
        for known, value in zip(description.parameters, given, strict=True):
            used = set(ancestors([value], blockers=self.model.basic_RVs))
            if names := [rv.name for rv in self.parameters.free if rv in used]:
                owners |= dict.fromkeys(leaves(Source.PARAMETER, known.size, known.column), names)
        return owners

    def _use(self, spec: Spec) -> None:
        self.declared = spec  # With its lags as data.
        self.spec = spec = carrying_lags(spec) if self._carries else spec
        # Each step of the one row is then like those of any other, but for its time and length.
        is_plain = spec.max_dt is None and not (spec.layout.knots or spec.presample) and self.grid.ndim == 1
        self._one_row = None
        if is_plain:
            ones = np.ones((self.n_series, 1, spec.description.n_observed))
            self._one_row = spec.data_table(ones, np.arange(2.0)), spec.row_of_step(1)
        self.method = spec.methods()[0]
        # Where noise builds up for ever, a lattice is worth its cost.
        if self._forgets and (quieter := replace(self.method, noise=Noise.LATTICE)) in spec.methods():
            self.method = quieter
        # A fitted filter hands its particles over, so they must hold the same numbers.
        methods = [each for each in spec.methods() if each.kind.integrates is self.method.kind.integrates]
        # A cloud is wide at first, so it prefers one that keeps to the data far from the posterior.
        fitted = [each for each in reversed(methods) if each.kind.fits and self._may_fit]
        self.fitted_method = max(fitted, key=lambda each: each.kind.follows_anywhere, default=None)
        self.statistics = None if self._owners is None else Statistics(spec.description, self._owners)
        self.engine = functools.cache(self._engine)

    def suited_to(self, rows: RowStore, first: int = 0) -> Problem:
        """This problem, or a copy with the steps that the rows from `first` on need."""
        if not self.spec.timed or first == len(rows):
            return self
        return self._with(self.declared.suited_to(self.clock(rows, first, len(rows))), self.forced)

    def allowing_for(self, rows: RowStore, first: int = 0) -> Problem:
        """This problem or, if a lag is missing from row `first` on, a copy whose states carry the lags."""
        if self._carries or first == len(rows) or not (lags := self.spec.description.lags):
            return self
        presample = self._presample(rows, first)
        if not (
            presample
            and presample.missing(rows.between("observed", first).swapaxes(0, 1), lags.components).any()
        ):
            return self
        return self.carrying()

    def carrying(self) -> Problem:
        """A copy whose states carry the lags."""
        changed = copy.copy(self)
        changed._carries = True
        changed._use(self.declared)
        return changed

    def _presample(self, rows: RowStore, first: int) -> Presample | None:
        """That of the rows from `first` on."""
        if not (presample := self.spec.presample):
            return None
        if rows["times"].ndim == 1:  # A series may start after the model's own rows.
            presample = replace(presample, waiting=rows["times"].searchsorted(self.grid[..., :1].ravel()))
        return presample.after(rows.between("observed", 0, first).swapaxes(0, 1))

    def forced_by(self, new: NewCovariates, past: RowStore | None) -> Problem:
        """With the `new` forcings from where they begin. They may not change the rows of a `past`."""
        if not new.knots:
            return self
        knots, forced = dict(self.spec.layout.knots), dict(self.forced)
        for name, values in self.covariates.new_forcings(new).items():
            axis = int(self.covariates.inputs[name].per_series)
            knots[name], n_kept = new.knots[name].after(knots[name])
            forced[name] = np.concatenate([forced[name].take(range(n_kept), axis), values], axis)
        changed = self._with(replace(self.declared, layout=replace(self.spec.layout, knots=knots)), forced)
        if not past:
            return changed
        before, after = (each.tables(past, past.first_runnable, len(past))[1] for each in (self, changed))
        if not np.allclose(before, after, rtol=1e-9, atol=1e-12 * np.abs(before).max()):
            raise ValueError(
                "The new Forcing changes rows that were taken in already. Give one that agrees with the old "
                "up to the last row, or start a new learner."
            )
        return changed

    def _with(self, spec: Spec, forced: dict[str, np.ndarray]) -> Problem:
        if spec is self.declared:
            return self
        changed = copy.copy(self)
        changed.forced = forced
        changed._use(spec)
        return changed

    def _engine(self, method: Method) -> CloudFilter:
        program = self.spec.derived.program(method.filter)
        program = self.statistics.carried_by(program) if self.statistics else program
        return CloudFilter(program, self.spec.loop_settings(method))

    def parts(self, filters: np.ndarray) -> FilterParts:
        return self.engine(self.method).parts(filters)

    def beliefs(self, filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The particles without their statistics, and their log weights."""
        states, log_weights, _, _ = self.parts(filters)
        return states[..., : states.shape[-2] - len(self.statistics or ()), :], log_weights

    def sums(self, filters: np.ndarray) -> np.ndarray:
        """The statistics of each filter's first particle, as (member, series, statistic)."""
        states = self.parts(filters).states
        return states[..., states.shape[-2] - len(self.statistics or ()) :, 0]

    def with_copies(self, cloud: Cloud, copies: int) -> Cloud:
        """With each particle repeated, if that makes the filters quieter from now on."""
        if not self.spec.belief.is_noisy:
            return cloud
        parts = self.parts(cloud.members.filters)
        parts = parts._replace(
            states=np.tile(parts.states, copies), log_weights=np.tile(parts.log_weights, copies)
        )
        members = replace(cloud.members, filters=parts.joined())
        return replace(cloud, members=members, n_particles=copies * cloud.n_particles)

    @property
    def size(self) -> int:
        """How many numbers there are to learn."""
        return self.parameters.columns.size

    def inputs(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row, the log prior, the log of the other terms, and the filters' parameters by series."""
        outputs = on_rows(self._inputs, positions)
        log_prior, log_others = np.where(outputs[:, :2] < np.inf, outputs[:, :2], -np.inf).T
        return log_prior, log_others, np.ascontiguousarray(outputs[:, self._places])

    def clock(self, rows: RowStore, first: int, stop: int) -> np.ndarray:
        """The time before row `first`, then those of the rows up to `stop`."""
        times = rows.between("times", max(first - 1, 0), stop).T
        if first and self.grid.ndim == 1:
            return times
        return from_start(self.grid[..., 0], times)[..., int(first > 0) :]

    def tables(self, rows: RowStore, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The data and covariate columns of some rows, as (series or 1, column, step)."""
        observed, covariates = rows.between("observed", first, stop), rows.between("covariates", first, stop)
        times = self.clock(rows, first, stop)
        if self._one_row and len(observed) == 1 and times[1] > times[0] and not math.isnan(observed.sum()):
            # A stream's usual case. Editing the table of another row is much quicker than building one.
            data, row_of_step = self._one_row[0].copy(), self._one_row[1]
            data[:, _TIME], data[:, _INTERVAL] = (
                times[1],
                (length := (times[1] - times[0]) / self.spec.substeps),
            )
            data[:, _STEP_START] = times[0] + np.maximum(np.arange(-1, self.spec.substeps), 0) * length
            data[:, FIRST_OBSERVED_COLUMN : -observed.shape[2], -1] = observed[0]
            return data, covariates.take(row_of_step, axis=0).transpose(1, 2, 0)
        return self._tables(observed, covariates, times, self._presample(rows, first))

    def _tables(
        self,
        observed: np.ndarray,
        covariates: np.ndarray,
        times: np.ndarray,
        presample: Presample | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        values = self.covariates.split(covariates) | self.forced
        data = self.spec.data_table(observed.swapaxes(0, 1), times, presample)
        return data, self.spec.covariate_table(self.n_series, times, list(values.values()))

    def window(self, method: Method, rows: RowStore, first: int, stop: int) -> Window:
        if stop == 0:  # x_0 reads only the first step of the model's own first row.
            unseen = np.full((1, self.n_series, self.spec.description.n_observed), np.nan)
            tables = self._tables(unseen, self._first_covariates, self.grid[..., :2])
            return self.engine(method).window(tables[0][..., :1], tables[1][..., :1], 0)
        return self.engine(method).window(*self.tables(rows, first, stop), first * self.spec.substeps)

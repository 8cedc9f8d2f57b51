"""Everything that is fixed about one state-space distribution, and its inputs as the kernels' tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.clock.steps import Steps, count_moves
from pmc_smc.data.layout import Layout
from pmc_smc.data.observed import Labelled, require_counts
from pmc_smc.data.presample import Presample
from pmc_smc.filters.beliefs.belief import Belief, Integrates
from pmc_smc.filters.beliefs.exact import require_representable
from pmc_smc.filters.catalogue import FILTERS
from pmc_smc.filters.choice import Choice, FilterOptions, Method
from pmc_smc.filters.derived import Derived
from pmc_smc.machine.limits import MAX_STEPS, require_memory
from pmc_smc.machine.particles.job import Noise, Scheme, coarse
from pmc_smc.machine.particles.particle_filter import LoopSettings
from pmc_smc.model.description import FIRST_OBSERVED_COLUMN, INTERVAL, IS_START, STEP_START, TIME, Description
from pmc_smc.symbolic.expr import walk

UNTUNED_PARTICLES = 1_000


@dataclass(frozen=True)
class Inputs:
    """The numbers that a filter runs on, besides the observations."""

    parameters: np.ndarray  # (series, column)
    covariates: np.ndarray  # (series or 1, column, step)
    times: np.ndarray  # The time of x_0, then of each row; for each series if they have their own.


@dataclass(frozen=True, eq=False)
class Spec:
    derived: Derived
    options: FilterOptions
    substeps: int
    is_panel: bool
    row_shape: tuple[int, ...]  # Of one observation in the user's data.
    index: pd.Index | None
    timed: bool  # Whether its times are other than 0, 1, 2, ...
    layout: Layout
    max_dt: float | None = None  # If given, `substeps` is as many as the longest gap takes.
    presample: Presample | None = None  # Its values are set in `variables/past.py`.
    integrates: Integrates = Integrates.ALL  # The most that "auto" may.

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def scratch(self) -> dict[str, Any]:
        """Filters and their memory, which belong to this process."""
        return {}

    @property
    def description(self) -> Description:
        return self.derived.description

    @cached_property
    def belief(self) -> Belief:
        """What a particle of the most robust filter holds."""
        return self.belief_of(Method(self._names[0]))

    def belief_of(self, method: Method) -> Belief:
        return method.kind.belief(self.derived.analysis(method.filter))

    @property
    def has_seed(self) -> bool:
        """Whether it is for PMH. "auto" always is, whatever it comes to."""
        return self.options.filter not in FILTERS or self.belief.is_noisy

    @property
    def n_particles(self) -> int | None:
        """The count, unless it is left to tuning."""
        return self.options.n_particles if self.belief.is_noisy else 1

    def with_particles(self) -> Spec:
        return replace(self.with_states(), integrates=min(self.integrates, Integrates.SOME))

    def with_states(self) -> Spec:
        """With only filters that describe the states."""
        if all(self.belief_of(method).has_states for method in self.methods()):
            return self
        options = self.options if self.belief.has_states else FilterOptions()
        return replace(self, options=options, integrates=Integrates.SOME)

    def require_suitable(self) -> None:
        name = self.options.filter
        require_representable(self.description, self.derived.exact, name)
        if self.derived.needs_belief and not (self._names and FILTERS[self._names[0]].integrates):
            raise ValueError(
                "`observation` has no noise, so no particle can match it. "
                'Leave out `filter`, or use filter="exact" if the model is linear.'
            )
        if reason := self.derived.objection(name):
            raise ValueError(f'filter="{name}" {reason}. Use filter="auto", which suits every model.')
        if name == "auto" and self.description.proposal and (reason := self.derived.objection("guided")):
            raise ValueError(f"The guided filter {reason}. Change `proposal`, or leave it out.")
        if self.options.noise == "lattice" and self.description.layout.size > 1:
            raise ValueError(
                'noise="lattice" sorts the particles, so it needs a scalar state. Use noise="auto".'
            )

    @cached_property
    def _names(self) -> list[str]:
        if self.options.filter in FILTERS:
            return [self.options.filter]
        # Any other option is about particles, and so asks for them.
        most = self.integrates if self.options == FilterOptions() else min(self.integrates, Integrates.SOME)
        return self.derived.automatic(most) or self.derived.automatic(Integrates.ALL)

    def methods(self) -> list[Method]:
        """The methods that tuning may choose from, from the most robust."""
        return list(self._methods)

    @cached_property
    def _methods(self) -> list[Method]:
        # A filter that needs many particles to be robust has them only if tuning sets the count.
        names = [name for name in self._names if not (FILTERS[name].fewest and self.options.n_particles)]
        return [Method(name, noise) for name in names or self._names for noise in self._noises(name)]

    def referees(self, fitted: bool) -> list[Method]:
        """Any `fitted` methods with bounded weights, from the quietest, and then the most robust."""
        names = self.derived.automatic(min(self.integrates, Integrates.SOME))
        names = names if self.belief.is_noisy else self._names
        bounded = [name for name in names if fitted and FILTERS[name].fits and not FILTERS[name].is_steered]
        return [Method(name, self._noises(name)[0]) for name in dict.fromkeys([*bounded[::-1], names[0]])]

    def referee(self, fitted: bool) -> Method:
        return self.referees(fitted)[0]

    def _noises(self, name: str) -> list[Noise]:
        options, kind = self.options, FILTERS[name]
        if options.noise != "auto" and kind.noises:
            return [Noise[options.noise.upper()]]
        # A filter that the user specified in full is the textbook one.
        is_textbook = options.resampling != "systematic" or (options.filter != "auto" and options.n_particles)
        if is_textbook and kind.noises != (Noise.ANTITHETIC,):
            return [Noise.INDEPENDENT]
        is_scalar = self._draws_a_scalar(Method(name))
        return [noise for noise in kind.noises if noise is not Noise.LATTICE or is_scalar] or [
            Noise.INDEPENDENT
        ]

    def _draws_a_scalar(self, method: Method) -> bool:
        return (self.belief_of(method).n_sampled or self.description.layout.size) == 1

    def choice(self, seed: float = 0.0) -> Choice:
        """The filter that a seed asks for, within what the user fixed."""
        methods, tuned = self.methods(), Choice.in_seed(seed)
        if tuned is None or tuned.method not in methods:
            tuned = Choice(methods[0], UNTUNED_PARTICLES)
        return Choice(tuned.method, self.n_particles or tuned.n_particles)

    def loop_settings(self, method: Method) -> LoopSettings:
        if settings := self.belief_of(method).loop_settings:
            return settings
        scheme = Scheme[self.options.resampling.upper()]
        if self.options.ess_threshold is not None:
            return LoopSettings(method.noise, scheme, self.options.ess_threshold, self.substeps)
        kind, is_scalar = method.kind, self._draws_a_scalar(method)
        drifts_slowly = kind.is_steered or (method.noise is Noise.ANTITHETIC and is_scalar)
        steps = kind.stretch if drifts_slowly else 1
        # Negatively correlated noise cancels only between particles of equal weight.
        always = method.noise is not Noise.INDEPENDENT or kind.always_resamples
        rows = max(1, steps // self.substeps)
        return LoopSettings(method.noise, scheme, 1.0 if always else 0.5, rows * self.substeps)

    def as_panel(self, observed: np.ndarray) -> np.ndarray:
        """Observations in the distribution's shape, as (series, row, component)."""
        panel = (
            np.asarray(observed, dtype=float) if self.is_panel else np.asarray(observed, dtype=float)[None]
        )
        if panel.shape[2:] != self.row_shape:
            raise ValueError(f"Each observation must have shape {self.row_shape}, not {panel.shape[2:]}.")
        return panel.reshape(*panel.shape[:2], self.description.n_observed)

    def row_of_step(self, n_rows: int) -> np.ndarray:
        """The row that each step leads up to. Step 0, for x_0, borrows the first."""
        n_steps = n_rows * self.substeps
        require_memory(64 * n_steps, f"A series of {n_steps:,} steps", n_steps, MAX_STEPS)
        return np.maximum(np.arange(-1, n_steps), 0) // self.substeps

    def inputs(self, n_series: int, n_rows: int, times: np.ndarray, *values: Any) -> Inputs:
        """From the values of a distribution's parameters, then of its covariates."""
        description = self.description
        count = len(description.parameters)
        parameters = np.empty((n_series, description.n_parameters))
        for parameter, value in zip(description.parameters, values[:count], strict=True):
            expected = (n_series,) * parameter.per_series + parameter.shape
            if np.shape(value) != expected:
                raise ValueError(
                    f"A parameter has shape {np.shape(value)}, not {expected}. Build the model again."
                )
            parameters[:, parameter.column : parameter.column + parameter.size] = np.reshape(
                value, (-1, parameter.size)
            )
        times = np.asarray(times, dtype=float) if self.timed else np.arange(n_rows + 1.0)
        if times.shape[-1] != n_rows + 1:
            raise ValueError(f"The series has {n_rows} rows, so `times` must be {n_rows} increasing values.")
        if self.timed and (np.any(np.diff(times) < 0) or self.suited_to(times) is not self):
            raise ValueError(
                "`times` no longer increase from t0, or need other sub-steps than the model was built with. "
                "Give them in order, or build the model again."
            )
        return Inputs(
            coarse(parameters), coarse(self.covariate_table(n_series, times, values[count:])), times
        )

    def suited_to(self, times: np.ndarray) -> Spec:
        """This spec, or if these times need it one with more steps to a row, or with idle steps."""
        counts = count_moves(np.diff(times), self.substeps, self.max_dt)
        substeps = int(counts.max(initial=self.substeps))
        if substeps == self.substeps and (np.all(counts == substeps) or self.description.idles):
            return self
        derived = self.derived if self.description.idles else Derived(self.description.idling())
        return replace(self, substeps=substeps, derived=derived)

    def steps(self, times: Any, xp: Any = np) -> Steps:
        return Steps.of(times, self.substeps, self.max_dt, xp)

    def covariate_steps(self, name: str, value: Any, steps: Steps | None, xp: Any = np) -> Any:
        """A covariate as (series or 1, step, column), without the step of x_0. A `Forcing` needs `steps`."""
        known = self.description.covariates[name]
        rows = value if known.per_series else value[None]
        rows = rows.reshape((rows.shape[0], rows.shape[1], known.size)) if known.shape else rows[:, :, None]
        if name not in self.layout.knots:
            return rows if self.substeps == 1 else xp.repeat(rows, self.substeps, axis=1)
        assert steps is not None
        return self.layout.knots[name].read(rows, steps, xp)

    def covariate_table(self, n_series: int, times: np.ndarray, values: Sequence[Any]) -> np.ndarray:
        """The `COVARIATE` columns, as (series or 1, column, step). Step 0, for x_0, borrows the first."""
        covariates, knots, n_rows = self.description.covariates, self.layout.knots, times.shape[-1] - 1
        is_shared = not any(known.per_series for known in covariates.values()) and not (
            knots and times.ndim > 1
        )
        n_columns = sum(known.size for known in covariates.values())
        table = np.empty((1 if is_shared else n_series, n_columns, len(self.row_of_step(n_rows))))
        # The series may be those of a panel, over and over for many draws.
        each = times if times.ndim == 1 else np.resize(times, (n_series, n_rows + 1))
        steps = self.steps(each) if knots else None
        for (name, known), value in zip(covariates.items(), values, strict=True):
            expected = len(knots[name].times) if name in knots else n_rows
            if (rows := np.shape(value)[known.per_series]) != expected:
                raise ValueError(
                    f"{'Its Forcing' if name in knots else 'The series'} has {expected} rows but covariate "
                    f"{name!r} has {rows}. Give one row per {'time' if name in knots else 'observation'}."
                )
            if name in knots:
                knots[name].require_cover(times)
            columns = table[:, known.column : known.column + known.size]
            columns[..., 1:] = self.covariate_steps(name, np.asarray(value), steps).transpose(0, 2, 1)
        table[..., 0] = table[..., 1]
        return table

    def data_table(
        self, observed: np.ndarray, times: np.ndarray, presample: Presample | None = None
    ) -> np.ndarray:
        """The `DATA` columns, as (series, column, step), from observations as (series, row, component)."""
        n_series, n_rows, size = observed.shape
        self.require_valid(observed)
        at_rows, seen = np.s_[self.substeps :: self.substeps], ~np.isnan(observed)
        table = np.zeros((n_series, self.description.n_data, len(self.row_of_step(n_rows))))
        steps = self.steps(times)
        for column, values in enumerate(vars(steps).values()):
            table[:, column, 1:] = values
        for leaf in (TIME, INTERVAL, STEP_START):
            table[:, leaf.value[1], 0] = table[:, leaf.value[1], 1]
        table[:, IS_START.value[1], 0] = 1
        values, flags, past = np.split(table[:, FIRST_OBSERVED_COLUMN:], [size, 2 * size], axis=1)
        values[:] = 1.0
        values[..., at_rows] = np.where(seen, observed, 1.0).transpose(0, 2, 1)
        flags[..., at_rows] = seen.transpose(0, 2, 1)
        if presample := presample or self.presample:
            past[..., 1:] = presample.columns(observed, self.substeps).transpose(0, 2, 1)
            past[:, 1:, 0] = past[:, 1:, 1]
        return table

    def require_exposure(self, seen: np.ndarray, times: np.ndarray) -> None:
        """`seen` is (series, row, component). An observation cannot be a rate over no time."""
        is_instant = (np.diff(times) == 0) & seen.any(axis=2)
        if is_instant.any() and INTERVAL in walk([self.description.log_observation]):
            row = self.describe_row(*np.argwhere(is_instant)[0])
            raise ValueError(
                f"`observation` takes `dt`, but no time has passed at {row}. "
                "Give each row's exposure as a covariate."
            )

    def require_valid(self, observed: np.ndarray, columns: pd.Index | None = None) -> None:
        """The checks on (series, row, component), which run again after `pm.set_data` or `pm.observe`."""
        if any(self.description.counted):
            counts = np.where(self.description.counted, observed, 0)
            index = self.index if self.index is not None and len(self.index) == counts.shape[1] else None
            counts = counts.reshape(counts.shape[not self.is_panel : 2] + self.row_shape)
            require_counts(Labelled(counts, index, columns, int(self.is_panel)), "`observed`")
        problems = {"is infinite. Use NaN for a missing value": np.isinf(observed).any(axis=2)}
        for group in self.description.inseparable:
            missing = np.isnan(observed[..., group])
            problem = f"lacks some of components {list(group)}, which share one density. Set them all to NaN"
            problems[problem] = missing.any(axis=2) & ~missing.all(axis=2)
        for problem, rows in problems.items():
            if rows.any():
                raise ValueError(f"`observed` at {self.describe_row(*np.argwhere(rows)[0])} {problem}.")

    def describe_row(self, series: int, row: int) -> str:
        label = f", {self.index[row]}" if self.index is not None and row < len(self.index) else ""
        return f"row {row} (t = {row + 1}{label})" + f" of series {series}" * self.is_panel

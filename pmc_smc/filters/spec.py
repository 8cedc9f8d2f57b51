"""Everything that is fixed about one state-space distribution, and its inputs as the kernels' tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, cast

import numpy as np
import pandas as pd

from pmc_smc.data.observed import Labelled, require_counts
from pmc_smc.filters.choice import FITTED_FILTERS, Choice, FilterOptions, Method
from pmc_smc.filters.programs import plain
from pmc_smc.filters.programs.defensive import Linearisation, defensive
from pmc_smc.filters.programs.tilted import Tilting
from pmc_smc.filters.programs.twisted import Twist
from pmc_smc.machine.limits import MAX_STEPS, require_memory
from pmc_smc.machine.particles.job import Noise, Scheme, coarse
from pmc_smc.machine.particles.particle_filter import LoopSettings
from pmc_smc.machine.program import Program
from pmc_smc.model.description import FIRST_OBSERVED_COLUMN, Description
from pmc_smc.model.structure import FiniteSystem, LinearSystem, exact_system, gaussian_form
from pmc_smc.symbolic.expr import ZERO

type Fitted = Twist | Tilting | Linearisation

_FITTERS: dict[str, type[Fitted]] = {
    "twisted": Twist,
    "tilted": Tilting,
    "linearised": Linearisation,
    "hedged": Twist,
}
UNTUNED_PARTICLES = 1_000
_TWISTED_CHECK_EVERY = 12  # Twisted weights drift slowly, and a check costs as much as a step.
_ADAPTED_CHECK_EVERY = (
    3  # For a scalar state. Where its weights drift fast, tuning prefers the sorted filter.
)


class Derived:
    """What is worked out from a description on demand, shared by every copy of a model."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self._programs: dict[str, Program] = {}
        self._fitted: dict[type[Fitted], Fitted] = {}
        self._objections: dict[str, str | None] = {"auto": None}

    def __reduce__(self) -> tuple:
        return Derived, (self.description,)

    @cached_property
    def exact(self) -> LinearSystem | FiniteSystem | None:
        return exact_system(self.description)

    @cached_property
    def lacks_observation_noise(self) -> bool:
        """Whether only the Kalman filter can score the observations."""
        sensor = gaussian_form(self.description.observation)
        return bool(
            sensor and ZERO in list(sensor.covariance.diagonal()) and isinstance(self.exact, LinearSystem)
        )

    @cached_property
    def automatic(self) -> list[str]:
        """The filters that "auto" considers, from the most robust. At most one likely path is fitted."""

        def first_suitable(*names: str) -> list[str]:
            return list(islice((name for name in names if not self.objection(name)), 1))

        robust = first_suitable("adapted", "defensive", "bootstrap")
        fitted = first_suitable("twisted", "tilted", *["linearised"] * (robust == ["bootstrap"]))
        hedged = ["hedged"] * (fitted == ["twisted"] and self.fitted("twisted").may_add_modes)
        return [*robust, *["bootstrap"] * (robust == ["defensive"]), *hedged, *fitted]

    def fitted(self, name: str) -> Fitted:
        """One of `FITTED_FILTERS`, before its routines are written."""
        if (fitter := _FITTERS[name]) not in self._fitted:
            self._fitted[fitter] = fitter(self.description)
        return self._fitted[fitter]

    def program(self, name: str) -> Program:
        """The named filter, or "simulator". Raises `Unsuitable` with what the filter needs."""
        if name == "hedged":
            return cast(Twist, self.fitted(name)).hedged
        if name in FITTED_FILTERS:
            return self.fitted(name).program
        if name not in self._programs:
            self._programs[name] = (defensive if name == "defensive" else getattr(plain, name))(
                self.description
            )
        return self._programs[name]

    def objection(self, name: str) -> str | None:
        """Why the named filter does not suit the model, if it does not."""
        if name == "exact":
            return (
                None
                if self.exact
                else "needs a linear Gaussian model, or a state that is one Categorical draw"
            )
        if name not in self._objections:
            try:
                _ = self.fitted(name) if name in FITTED_FILTERS else self.program(name)
                self._objections[name] = None
            except plain.Unsuitable as reason:
                self._objections[name] = str(reason)
        return self._objections[name]


@dataclass(frozen=True)
class Inputs:
    """The numbers that a filter runs on, besides the observations."""

    parameters: np.ndarray  # (series, column)
    covariates: np.ndarray  # (series or 1, column, step)
    times: np.ndarray  # The time of x_0, then of each row.


@dataclass(frozen=True, eq=False)
class Spec:
    derived: Derived
    options: FilterOptions
    substeps: int
    is_panel: bool
    row_shape: tuple[int, ...]  # Of one observation in the user's data.
    index: pd.Index | None
    timed: bool  # Whether `times` was given.

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def scratch(self) -> dict[str, Any]:
        """Filters and their memory, which belong to this process."""
        return {}

    @property
    def description(self) -> Description:
        return self.derived.description

    def require_suitable(self) -> None:
        name = self.options.filter
        if name != "exact" and self.derived.lacks_observation_noise:
            raise ValueError('`observation` has no noise, so no particle can match it. Use filter="exact".')
        if reason := self.derived.objection(name):
            raise ValueError(f'filter="{name}" {reason}. Use filter="auto", which suits every model.')
        if name == "auto" and self.description.proposal and (reason := self.derived.objection("guided")):
            raise ValueError(f"The guided filter {reason}. Change `proposal`, or leave it out.")
        if self.options.noise == "lattice" and self.description.layout.size > 1:
            raise ValueError(
                'noise="lattice" sorts the particles, so it needs a scalar state. Use noise="auto".'
            )

    def methods(self) -> list[Method]:
        """The methods that tuning may choose from. The first needs no check that it is safe."""
        options = self.options
        if options.filter not in ("auto", "exact"):
            names = [options.filter]
        elif self.description.lookahead is not None:
            names = ["auxiliary"]
        elif self.description.proposal:
            names = ["guided"]
        else:
            names = self.derived.automatic
            # The hedged filter is robust only with as many particles as tuning gives it.
            names = [name for name in names if name != "hedged" or not options.n_particles]
        return [Method(name, noise) for name in names for noise in self.noises(name)]

    def noises(self, name: str) -> list[Noise]:
        options = self.options
        if options.noise != "auto":
            return [Noise[options.noise.upper()]]
        if name == "twisted":
            return [Noise.ANTITHETIC]
        # A filter that the user specified in full is the textbook one.
        if options.resampling != "systematic" or (options.filter != "auto" and options.n_particles):
            return [Noise.INDEPENDENT]
        sorted_if_scalar = [Noise.LATTICE] * (self.description.layout.size == 1)
        return (
            [Noise.ANTITHETIC, *sorted_if_scalar]
            if name == "adapted"
            else sorted_if_scalar or [Noise.INDEPENDENT]
        )

    def choice(self, seed: float = 0.0) -> Choice:
        """The filter that a seed asks for, within what the user fixed."""
        methods, tuned = self.methods(), Choice.in_seed(seed)
        if tuned is None or tuned.method not in methods:
            tuned = Choice(methods[0], UNTUNED_PARTICLES)
        return Choice(tuned.method, self.options.n_particles or tuned.n_particles)

    def loop_settings(self, method: Method) -> LoopSettings:
        scheme = Scheme[self.options.resampling.upper()]
        if self.options.ess_threshold is not None:
            return LoopSettings(method.noise, scheme, self.options.ess_threshold, self.substeps)
        steps = 1
        if method.filter == "twisted":
            steps = _TWISTED_CHECK_EVERY
        elif method == Method("adapted", Noise.ANTITHETIC) and self.description.layout.size == 1:
            steps = _ADAPTED_CHECK_EVERY
        # Negatively correlated noise cancels only between particles of equal weight.
        always = method.noise is not Noise.INDEPENDENT or method.filter in ("adapted", "auxiliary")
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
        """Arrange the values of a distribution's parameters, then its covariates."""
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
        if len(times) != n_rows + 1 or not np.all(np.diff(times) > 0):
            raise ValueError(f"The series has {n_rows} rows, so `times` must be {n_rows} increasing values.")
        return Inputs(
            coarse(parameters), coarse(self._covariate_table(n_series, n_rows, values[count:])), times
        )

    def _covariate_table(self, n_series: int, n_rows: int, values: Sequence[Any]) -> np.ndarray:
        covariates = self.description.covariates
        shared = not any(covariate.per_series for covariate in covariates.values())
        table = np.empty((1 if shared else n_series, n_rows, sum(c.size for c in covariates.values())))
        for (name, covariate), value in zip(covariates.items(), values, strict=True):
            if (rows := np.shape(value)[covariate.per_series]) != n_rows:
                raise ValueError(
                    f"The series has {n_rows} rows but covariate {name!r} has {rows}. "
                    "Give one row per observation."
                )
            columns = slice(covariate.column, covariate.column + covariate.size)
            table[..., columns] = np.reshape(value, (-1, n_rows, covariate.size))
        return np.ascontiguousarray(table[:, self.row_of_step(n_rows)].transpose(0, 2, 1))

    def data_table(self, observed: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The `DATA` columns, as (series, column, step), from observations as (series, row, component)."""
        n_series, n_rows, size = observed.shape
        self.require_valid(observed)
        rows, seen = self.row_of_step(n_rows), ~np.isnan(observed)
        table = np.zeros((n_series, FIRST_OBSERVED_COLUMN + 2 * size, len(rows)))
        time, interval, restarts, is_start = (table[:, column] for column in range(FIRST_OBSERVED_COLUMN))
        time[:], interval[:] = times[1:][rows], np.diff(times)[rows] / self.substeps
        restarts[:, 1 :: self.substeps], is_start[:, 0] = 1, 1
        values, flags = np.split(table[:, FIRST_OBSERVED_COLUMN:], 2, axis=1)
        values[:] = 1.0
        values[..., self.substeps :: self.substeps] = np.where(seen, observed, 1.0).transpose(0, 2, 1)
        flags[..., self.substeps :: self.substeps] = seen.transpose(0, 2, 1)
        return table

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

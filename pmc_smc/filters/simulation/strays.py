"""Find out whether particles with an invalid draw or index matter to the posterior.

A filter gives such a particle, a stray, zero weight. That is harmless where the data would have ruled it
out anyway, and otherwise it changes the model without a word. To tell which, each row's particles are moved
again to the next row. A stray is put where its nearest valid neighbour went, as if the model had been
clipped at the edge of its domain, and the observation weighs them all. The strays' shares, summed over the
rows, are about what dropping them takes off the log-likelihood.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from pmc_smc.filters.simulation.dynamics import Dynamics, SimulationTables
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.machine.particles.particle_filter import ParticleFilter
from pmc_smc.machine.sampler import Sampler
from pmc_smc.model.description import FIRST_OBSERVED_COLUMN, Description
from pmc_smc.symbolic.evaluation import evaluate
from pmc_smc.symbolic.expr import PER_PARTICLE, Expr, Source, walk
from pmc_smc.symbolic.faults import KEEP_IN_RANGE, Fault, trace_faults

POINTS_CHECKED = 4  # Of a posterior. Strays that matter occur at most of its points.
# An error this small in the log-likelihood moves the posterior by less than a fit's Monte Carlo error.
_NEGLIGIBLE = 0.05
_FIRST_PARTICLES = 256  # At the negligible share, a dozen of them stray.
_CONFIRMING_PARTICLES = 2_048  # Denser particles put the neighbours closer to the edge.
_RETRIES = 8  # One block of lanes.
_VALUES_AT_ONCE = 2**17

_NOT_A_NUMBER = Fault("gives NaN, as from the log or square root of a negative argument", KEEP_IN_RANGE)
# Other operations give NaN for some finite arguments.
_DEFINED_EVERYWHERE = {"leaf", "add", "subtract", "multiply", "negative", "absolute", "exp", "expm1", "expit"}
_DEFINED_EVERYWHERE |= {"where", "rarely", "correlated", "maximum", "minimum", "sin", "cos", "draw_poisson"}
_DEFINED_EVERYWHERE |= {"true", "less", "less_equal", "equal", "logical_and", "logical_or", "logical_not"}


class _Probe:
    """Draws from one of the model's functions, and says which draws were invalid, and why."""

    def __init__(self, function: str, results: Iterable[Expr]) -> None:
        self.function, self.results = function, list(results)
        self.faults = trace_faults(self.results)
        self.kinds = (*self.faults.kinds, _NOT_A_NUMBER)
        self._sampler = Sampler([*self.results, self.faults.number])

    def __call__(self, read: Any, shape: tuple, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The results, and for each draw zero, or one more than its fault's position in `kinds`."""
        drawn = self._sampler(read, shape, rng)
        values, numbers = drawn[:-1], drawn[-1].astype(int)
        return values, np.where((numbers == 0) & np.isnan(values).any(axis=0), len(self.kinds), numbers)

    def has_checks_of_particles(self) -> bool:
        pairs = zip(self.faults.kinds, self.faults.sources, strict=True)
        return any(fault.is_slip or sources & PER_PARTICLE for fault, sources in pairs)


def _may_give_nan(results: Iterable[Expr], sources: frozenset[Source]) -> bool:
    decisive = (node.args[-1] if node.op == "divide" else node for node in walk(results) if _is_partial(node))
    return any(node.sources & sources for node in decisive)


def _is_partial(node: Expr) -> bool:
    return node.op not in _DEFINED_EVERYWHERE


class _Probes:
    def __init__(self, model: Description) -> None:
        self.start, self.move = (
            _Probe("initial", model.initial.values),
            _Probe("transition", model.transition.values),
        )
        self.weigh = _Probe("observation", [model.log_observation])
        self.observe = _Probe("observation", model.observation.values) if model.observation else None

    @cached_property
    def may_stray(self) -> bool:
        """By the model's form. An observation's draw shows its parameters more plainly than its density."""
        return (
            any(probe.has_checks_of_particles() for probe in (self.start, self.move, self.weigh))
            or _may_give_nan([*self.start.results, *self.move.results], PER_PARTICLE)
            or _may_give_nan((self.observe or self.weigh).results, frozenset({Source.STATE}))
        )


_known: weakref.WeakKeyDictionary[Description, _Probes] = weakref.WeakKeyDictionary()


def _probes(model: Description) -> _Probes:
    return _known.get(model) or _known.setdefault(model, _Probes(model))


def may_stray(spec: Spec) -> bool:
    return spec.has_seed and _probes(spec.description).may_stray


@dataclass(frozen=True)
class Strays:
    """Those of one row, with the fault of the weightiest."""

    function: str
    fault: Fault
    series: int
    row: int | None  # None for x_0.
    share: float  # Of the weight after the row's observation.
    are_all: bool

    def problem(self, name_row: Callable[[int, int], str]) -> str:
        place = "" if self.row is None else f" at {name_row(self.series, self.row)}"
        whom = "every particle" if self.are_all else f"particles with {self.share:.2g} of the weight"
        return f"`{self.function}` {self.fault.problem}, for {whom}{place}"


class _Survey:
    """`data` is (series, column, step), as a filter takes it."""

    def __init__(self, spec: Spec, data: np.ndarray, points: Sequence[Inputs], n_particles: int) -> None:
        self.spec, self.data, self.points, self.n_particles = spec, data, points, n_particles
        self.probes, self.rng = _probes(spec.description), np.random.default_rng(0)
        self.reached_the_end = True

    def strays(self) -> Iterator[Strays]:
        spec = self.spec.with_particles()
        method = spec.methods()[0]
        program, settings = spec.derived.program(method.filter), spec.loop_settings(method)
        loaded = ParticleFilter(program, settings, self.data, self.points[0].covariates)
        loaded.set_particles(self.n_particles)
        n_rows = max(1, _VALUES_AT_ONCE // (self.n_particles * spec.description.layout.size * spec.substeps))
        seen = FIRST_OBSERVED_COLUMN + spec.description.n_observed + np.arange(spec.description.n_observed)
        for point in self.points:
            loaded.parameters[:], loaded.covariates[:] = point.parameters, point.covariates
            loaded.seeds[:] = self.rng.random(loaded.seeds.shape)
            for series, data in enumerate(self.data):
                covariates = point.covariates[series % len(point.covariates)]
                tables = SimulationTables(point.parameters[series], data[..., None], covariates[..., None])
                yield from self._at_the_start(tables, series)
                # Past the last observation a filter stops, and nothing bears on the likelihood.
                end = np.flatnonzero(data[seen].any(axis=0)).max(initial=0)
                for part in loaded.record(series, n_rows * spec.substeps):
                    kept = np.flatnonzero(part.loglik[: max(0, end - part.first_step)] > -np.inf)
                    kept = kept[kept % spec.substeps == 0]
                    self.reached_the_end &= part.loglik[-1] > -np.inf
                    states = spec.belief.points(part.states[kept].mT, self.rng).transpose(2, 0, 1)
                    yield from self._ahead(
                        states, part.log_weights[kept], tables, part.first_step + kept, series
                    )

    def _at_the_start(self, tables: SimulationTables, series: int) -> Iterator[Strays]:
        probe = self.probes.start
        numbers = probe(tables.reader(np.empty(0), 0), (self.n_particles,), self.rng)[1]
        if numbers.any():
            fault = probe.kinds[numbers.max() - 1]
            yield Strays(probe.function, fault, series, None, np.mean(numbers > 0), bool(numbers.all()))

    def _ahead(
        self,
        states: np.ndarray,
        log_weights: np.ndarray,
        tables: SimulationTables,
        steps: np.ndarray,
        series: int,
    ) -> Iterator[Strays]:
        """`states` are (state, row, particle), as they were at `steps`."""
        substeps, move, weigh = self.spec.substeps, self.probes.move, self.probes.weigh
        alive, causes = log_weights > -np.inf, np.zeros(log_weights.shape, int)
        none_valid = np.zeros(len(steps), bool)
        for probe, ahead in (*((move, step + 1) for step in range(substeps)), (weigh, substeps)):
            results, numbers = probe(tables.reader(states, steps + ahead), alive.shape, self.rng)
            invalid = alive & (numbers > 0)
            causes = np.where(invalid & (causes == 0), numbers + len(move.kinds) * (probe is weigh), causes)
            for row in np.flatnonzero(invalid.any(axis=1)):
                if (valid := alive[row] & ~invalid[row]).any():
                    results[:, row, invalid[row]] = results[
                        :, row, _nearest(states[:, row], invalid[row], valid)
                    ]
                else:
                    none_valid[row] = True
            states = results
        faults = [(probe.function, fault) for probe in (move, weigh) for fault in probe.kinds]
        for row in np.flatnonzero(causes.any(axis=1)):
            are_all = bool(none_valid[row])
            heights = (log_weights[row] + (0 if are_all else results[0, row]))[alive[row]]
            if heights.max() > -np.inf:
                shares = np.bincount(causes[row, alive[row]], np.exp(heights - np.logaddexp.reduce(heights)))
                cause = faults[np.argmax(shares[1:])]
                yield Strays(*cause, series, steps[row] // substeps, shares[1:].sum(), are_all)


def _nearest(states: np.ndarray, wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each `wanted` particle, the number of the nearest one `among` some others."""
    points = np.arcsinh(np.nan_to_num(states.T, posinf=1e300, neginf=-1e300))  # Keeps an overflow in range.
    spread = points[wanted | among].std(axis=0)
    points /= np.where(spread > 0, spread, 1)
    return np.flatnonzero(among)[KDTree(points[among]).query(points[wanted])[1]]


def find_strays(spec: Spec, data: np.ndarray, points: Sequence[Inputs]) -> Strays | None:
    """The worst row's strays, if those of all rows together matter on average over `points`."""
    if not may_stray(spec):
        return None
    for n_particles in (_FIRST_PARTICLES, _CONFIRMING_PARTICLES):
        survey = _Survey(spec, data, points, n_particles)
        with np.errstate(all="ignore"):
            found = list(survey.strays())
        matter = sum(strays.share for strays in found) > _NEGLIGIBLE * len(points)
        if not matter and (survey.reached_the_end or not found):
            return None
    return max(found, key=lambda strays: strays.share) if matter else None


def require_no_strays(
    spec: Spec, data: np.ndarray, points: Sequence[Inputs], name_row: Callable[[int, int], str] | None = None
) -> None:
    """Raise if strays matter. Parameters that leave no particle valid just have a likelihood of zero."""
    if (strays := find_strays(spec, data, points)) is None:
        return
    problem, cure = strays.problem(name_row or spec.describe_row), strays.fault.cure
    may_be_the_point = spec.description.n_parameters or strays.fault is _NOT_A_NUMBER
    if not (strays.are_all and may_be_the_point) or strays.fault.is_slip:
        raise ValueError(f"{problem}. {cure}.")
    warnings.warn(f"The likelihood is zero: {problem}. {cure}.", RuntimeWarning, stacklevel=3)


def require_valid_times(spec: Spec, data: np.ndarray) -> None:
    """Refuse a fault that the time alone decides, such as `table[t]` past its end."""
    model = spec.description
    for function, results in (
        ("transition", model.transition.values),
        ("observation", [model.log_observation]),
    ):
        timed = [result for result in results if Source.DATA in result.sources]
        faults = trace_faults(timed, lambda condition: condition.sources == {Source.DATA})
        if faults.number.sources == {Source.DATA}:
            (numbers,) = evaluate([faults.number], lambda _, column: data[:, column, 1:])
            for series, step in np.argwhere(numbers)[:1]:
                fault, row = faults.kinds[int(numbers[series, step]) - 1], step // spec.substeps
                raise ValueError(
                    f"`{function}` {fault.problem}, at {spec.describe_row(series, row)}. {fault.cure}."
                )


def warn_of_invalid_path(spec: Spec, path: np.ndarray, tables: SimulationTables) -> None:
    """Say why a simulated path, as (step, state), turns to NaN, by trying that step again.

    This is no error, since a wide prior may hold a few parameters at which the model fails.
    """
    probes, step = _probes(spec.description), int(np.argmax(np.isnan(path).any(axis=1)))
    cause, rng = "a draw is invalid", np.random.default_rng(0)
    for probe, at in ((probes.observe, step), (probes.move, step - 1)) if step else ((probes.start, 0),):
        usable = probe and (step == 0 or not np.isnan(path[at, : spec.description.layout.size]).any())
        if probe and usable and (number := probe(tables.reader(path[at], step), (_RETRIES,), rng)[1].max()):
            cause = f"`{probe.function}` {probe.kinds[number - 1].problem}. {probe.kinds[number - 1].cure}"
            break
    warnings.warn(f"A simulated series holds NaN: {cause}.", RuntimeWarning, stacklevel=2)


class CheckedDynamics(Dynamics):
    """For draws that the user is given, none of which may be invalid. `rows` says whose rows they are."""

    def __init__(self, spec: Spec, rng: np.random.Generator, rows: str) -> None:
        super().__init__(spec.description, rng)
        self._probes, self._substeps, self._rows = _probes(spec.description), spec.substeps, rows

    def start(self, model: Description, tables: SimulationTables, shape: tuple[int, ...]) -> np.ndarray:
        if model.matrices:
            return super().start(model, tables, shape)
        probe = _probes(model).start
        states, numbers = probe(tables.reader(np.empty(0), 0), shape, self.rng)
        if numbers.any():
            fault = probe.kinds[numbers.max() - 1]
            raise ValueError(f"`initial` {fault.problem}, in {self._rows}. {fault.cure}.")
        return states

    def move(self, states: np.ndarray, tables: SimulationTables, steps: Any) -> np.ndarray:
        if self.description.matrices:
            return super().move(states, tables, steps)
        return self._drawn(self._probes.move, states, tables, steps)

    def observe(self, states: np.ndarray, tables: SimulationTables, steps: Any) -> np.ndarray:
        if self._probes.observe is None:
            return super().observe(states, tables, steps)
        return self._drawn(self._probes.observe, states, tables, steps)

    def _drawn(self, probe: _Probe, states: np.ndarray, tables: SimulationTables, steps: Any) -> np.ndarray:
        values, numbers = probe(tables.reader(states, steps), states.shape[1:], self.rng)
        if numbers.any():
            steps = np.atleast_1d(np.arange(tables.data.shape[1])[steps])
            numbers = numbers.reshape(len(steps), -1)
            first = np.argmax(numbers.any(axis=1))
            fault, row = probe.kinds[numbers[first].max() - 1], (steps[first] - 1) // self._substeps
            raise ValueError(
                f"`{probe.function}` {fault.problem}, at row {row} of {self._rows}. {fault.cure}."
            )
        return values

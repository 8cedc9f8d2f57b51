"""`profile`: the likelihood's maximum over all other parameters, as a function of one.

The interval holds the values whose profile lies within chi^2_1 / 2 of the top (Wilks). With a noisy profile
that depth is increased by twice the Monte Carlo error of the difference, so the interval errs wide.
"""

import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy.stats import chi2

from pmc_smc.machine.progress import progress
from pmc_smc.model.graphs import as_tensor, shape_of
from pmc_smc.optimize.climbing import climb, covariance_root
from pmc_smc.optimize.coordinates import Coordinates, labels_of, slopes
from pmc_smc.optimize.edges import BY_CHANCE
from pmc_smc.optimize.finishing import Peak, finish
from pmc_smc.optimize.maximum import DEFAULT_STARTS, measure, require_options
from pmc_smc.optimize.objective import Objective
from pmc_smc.optimize.search import N_STAGES, MaximumSearch, Route, Starts
from pmc_smc.optimize.surface import Section

_MOST_RIVALS, _DISTINCT = 3, 0.1  # Other peaks to climb from, and the gap in height that tells two apart.
_MOST_REFINEMENTS, _MET = 5, 2e-3  # Further values that locate an end, and a gap in height that ends them.
_MOST_AXES, _WEAK = 4, 1e-9  # Coordinates that may set the quantity, and a pull too weak to count.
_NOISIER = 2.0  # Than at the top. The filters are then chosen again.
_AT_THE_END = 1e-3  # Of the span of the values: this near to the end of its range, a value stands for it.


@dataclass(frozen=True)
class _Point:
    value: float
    position: np.ndarray  # All the coordinates.
    root: np.ndarray  # Of their covariance, given the value.
    height: float
    error: float


def profile(
    name: str,
    values: Sequence[float] | np.ndarray,
    *,
    ci_prob: float = 0.95,
    prior: bool = False,
    starts: Starts = DEFAULT_STARTS,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """The highest log-likelihood at each of `values` of one quantity, and its confidence interval.

    The result has `loglik`, its Monte Carlo error `loglik_error`, and the `parameters` that attain it, along
    a dimension called `name`. It also has the overall `estimate`, its `max_loglik`, and the `interval` in
    which the profile lies above `threshold`. The interval is wider by what the Monte Carlo error could hide,
    and its ends are located between the `values`. Where those stop short it runs to the end of the range,
    with a warning.

    Parameters
    ----------
    name
        A free variable or a Deterministic, or one entry of either, such as "beta[0]" or "beta[rain]".
    values
        On its natural scale.
    ci_prob
        The interval's confidence level.
    prior, starts
        As in `maximize`. With `prior=True`, all heights include the log prior.
    """
    require_options(prior, starts)
    if not (isinstance(ci_prob, numbers.Real) and 0 < ci_prob < 1):
        raise ValueError(f"ci_prob={ci_prob!r} is not a probability. Give a number between 0 and 1.")
    grid = _checked(values)
    objective = Objective(model, prior, np.random.default_rng(random_seed))
    own = objective.coordinates
    quantity = _quantity(own, name)
    with (
        progress("Profiling", N_STAGES + len(set(grid)) + 1, progressbar) as advance,
        np.errstate(all="ignore"),
    ):
        search = MaximumSearch(objective)
        routes, peak = search.run(starts, advance)
        profiler = _Profiler(search, quantity, peak, routes)
        profiler.require_reachable(name, grid)
        for value in sorted(set(grid), key=lambda value: abs(value - profiler.top.value)):
            profiler.visit(value)
            advance(1)
        depth = chi2.ppf(ci_prob, 1) / 2
        ends = [profiler.end(side, depth) for side in (-1, 1)]
        interval = [
            profiler.limit(side) if end is None else end for side, end in zip((-1, 1), ends, strict=True)
        ]
        advance(1)
    known = np.array(list(profiler.points))
    for word, end, limit in zip(("lower", "upper"), ends, interval, strict=True):
        if end is None and np.abs(known - limit).min() > _AT_THE_END * np.ptp(known):
            message = (
                f"The profile of {name} has not fallen far enough at its {word} end to bound the interval."
            )
            warnings.warn(f"{message} Give `values` that reach further.", RuntimeWarning, stacklevel=2)
    points, top = [profiler.points[value] for value in grid], profiler.top
    return xr.Dataset(
        {
            "loglik": (name, [point.height for point in points]),
            "loglik_error": (name, [point.error for point in points]),
            "parameters": ((name, "parameter"), [own.entries(point.position) for point in points]),
            "estimate": top.value,
            "max_loglik": top.height,
            "threshold": top.height - depth - BY_CHANCE * np.sqrt(2) * top.error,
            "interval": ("ci_bound", interval),
        },
        {name: grid, "parameter": own.labels, "ci_bound": ["lower", "upper"]},
        {"ci_prob": ci_prob},
    )


def _checked(values: Any) -> np.ndarray:
    grid = np.asarray(values)
    if grid.ndim != 1 or not grid.size or grid.dtype.kind not in "iuf" or not np.isfinite(grid).all():
        raise ValueError(f"values={values!r} is not a list of finite numbers. Give one, as from np.linspace.")
    return grid.astype(float)


def _quantity(own: Coordinates, name: str) -> Callable[[np.ndarray], float]:
    model, variables = own.model, [*own.rvs, *own.model.deterministics]
    for variable in variables:
        if isinstance(name, str) and (name == variable.name or name.startswith(f"{variable.name}[")):
            shape = shape_of(as_tensor(variable))
            labels = labels_of(variable.name, shape, model)
            for known in (labels, labels_of(variable.name, shape), [variable.name] * (len(labels) == 1)):
                if name in known:
                    function, entry = own.function(model.replace_rvs_by_values([variable])), known.index(name)
                    return lambda position: function(position)[entry]
            raise ValueError(
                f"{name!r} is not one entry of {variable.name!r}. Name one, such as {labels[0]!r}."
            )
    raise ValueError(f"{name!r} is not a parameter. Choose from {[variable.name for variable in variables]}.")


class _Profiler:
    """Works outwards from the top, so that each value starts from its neighbour's solution."""

    def __init__(
        self, search: MaximumSearch, quantity: Callable[[np.ndarray], float], peak: Peak, routes: list[Route]
    ) -> None:
        self._search, self._quantity, self._full = search, quantity, search.surface(peak.position)
        normal = slopes(quantity, peak.position)
        pulls = np.abs(normal) * self._full.widths
        self._axes = [axis for axis in np.argsort(-pulls)[:_MOST_AXES] if pulls[axis] >= _WEAK * pulls.max()]
        # Given the quantity, the others have the covariance that is left by regressing on it.
        along = normal @ peak.root
        root = peak.root @ np.linalg.qr(along[:, None], mode="complete")[0][:, 1:]
        self._regression = np.nan_to_num(peak.root @ along / (along @ along))
        value, (height, error) = quantity(peak.position), measure(search.objective, peak.position, peak)
        self.points = {value: _Point(value, peak.position, root, height, error)}
        self._rivals, last = list[np.ndarray](), np.inf
        for route in sorted(routes, key=lambda route: -route.height):
            if route.height < last - _DISTINCT and len(self._rivals) <= _MOST_RIVALS:
                self._rivals, last = [*self._rivals, route.top], route.height

    @property
    def top(self) -> _Point:
        return max(self.points.values(), key=lambda point: point.height - BY_CHANCE * point.error)

    def _section(self, value: float, guess: np.ndarray) -> Section:
        """Several coordinates may set the quantity, and some cannot reach the value or only at great cost."""

        def merit(section: Section) -> tuple[bool, float]:
            start = guess[section.kept]
            return not np.isnan(section.whole(start)).any(), section.heights(start[None])[0]

        sections = [Section(self._full, self._quantity, value, axis, guess) for axis in self._axes]
        return max(sections, key=merit) if sections[1:] else sections[0]

    def require_reachable(self, name: str, values: np.ndarray) -> None:
        for value in values:
            section = self._section(value, self.top.position)
            if np.isnan(section.whole(self.top.position[section.kept])).any():
                raise ValueError(f"{name} cannot be {value:g}. Give `values` within the range of its prior.")

    def visit(self, value: float) -> _Point:
        search, objective = self._search, self._search.objective
        known = (point for point in self.points.values() if point.height > -np.inf)
        near = min(known, key=lambda point: abs(point.value - value))
        section = self._section(value, near.position)
        if search.trusts_approximation:
            climbs = [climb(section, start[section.kept]) for start in (near.position, *self._rivals)]
            position = max(climbs, key=lambda climbed: climbed[1])[0]
            peak = Peak(position, covariance_root(section, position))
        else:
            guesses = (near.position + np.outer([0, value - near.value], self._regression))[:, section.kept]
            peak = Peak(guesses[np.argmax(section.heights(guesses))], near.root[section.kept])
        with objective.trying_filters():
            if (noise := objective.noise(whole := section.whole(peak.position))) > _NOISIER * search.noise:
                objective.choose_roughly(whole)
                noise = search.suit_noise(whole)
            peak = finish(section, peak, noise, rough=True)
            whole = section.whole(peak.position)
            root = np.zeros((len(whole), len(whole) - 1))
            root[section.kept] = peak.root
            normal = slopes(self._quantity, whole)
            root[~section.kept] = np.nan_to_num(-normal @ root / normal[~section.kept])
            self.points[value] = _Point(value, whole, root, *measure(objective, whole, peak))
        return self.points[value]

    def end(self, side: int, depth: float) -> float | None:
        """Where the profile last falls by `depth` on one side of the top. None if no value lies beyond."""
        top = self.top

        def excess(point: _Point) -> float:
            """In the root of the fall, which is nearly linear in the value."""
            fall = top.height - point.height - BY_CHANCE * np.hypot(top.error, point.error)
            return np.sqrt(np.fmax(fall, 0) if point.height > -np.inf else np.inf) - np.sqrt(depth)

        points = sorted(self.points.values(), key=lambda point: side * point.value)
        last = max(number for number, point in enumerate(points) if excess(point) < 0)
        if last + 1 == len(points):
            return None
        inner, outer = points[last : last + 2]
        for remaining in reversed(range(_MOST_REFINEMENTS + 1)):
            share = excess(inner) / (excess(inner) - excess(outer)) or 0.5
            value = inner.value + share * (outer.value - inner.value)
            if not remaining or min(-excess(inner), excess(outer)) < _MET + top.error:
                break
            point = self.visit(value)
            inner, outer = (point, outer) if excess(point) < 0 else (inner, point)
        return value

    def limit(self, side: int) -> float:
        """The end of the quantity's range."""
        far = np.tile(self.top.position, (2 * len(self._axes), 1))
        far[np.arange(len(far)), np.repeat(self._axes, 2)] = np.resize([-np.inf, np.inf], len(far))
        limit = side * np.max([side * self._quantity(position) for position in far])
        return side * np.inf if np.isnan(limit) else limit

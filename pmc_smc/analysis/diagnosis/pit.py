"""The probability integral transform: where each observation falls in its own one-step forecast.

    pit_t = P(Y_t < y_t | past) + v_t P(Y_t = y_t | past),   v_t uniform,

is independent and uniform if the model is right (Rosenblatt 1952), and its normal quantile is a residual
(Dunn and Smyth 1996). Each component of a vector is placed in its own margin.

A Gaussian forecast gives it exactly. Otherwise it is the predicted states' mean of P(Y_t <= y_t | x_t), for
a normal, Poisson or Binomial observation, and for any other the rank of y_t among simulated observations.
The two tails are kept apart, as logarithms, so that a far outlier has its size on either side.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from pmc_smc.filters.beliefs.marginals import Normal, WeightedPoints
from pmc_smc.filters.simulation.dynamics import SimulationTables
from pmc_smc.filters.spec import Spec
from pmc_smc.machine.sampler import Sampler
from pmc_smc.model.description import RandomMap
from pmc_smc.model.structure import gaussian_form
from pmc_smc.symbolic.calculus import depends_on
from pmc_smc.symbolic.expr import NOISE, Expr

_LOST_DIGITS = 1e-6  # An upper tail that is smaller is computed as such, and not as one less the lower.
# Over all draws, so many states leave an error below 0.005. More would cost several times the filter itself.
_STATES_IN_ALL, _FEWEST_STATES = 4_000, 32


def _normal(y: np.ndarray, sign: int, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return special.ndtr(sign * (y - mean) / np.sqrt(variance))


def _poisson(y: np.ndarray, sign: int, rate: np.ndarray) -> np.ndarray:
    tail = special.gammaincc if sign > 0 else special.gammainc
    return np.where(y < 0, sign < 0, tail(y + 1, rate))


def _binomial(y: np.ndarray, sign: int, n: np.ndarray, p: np.ndarray) -> np.ndarray:
    tail = special.betainc(n - y, y + 1, 1 - p) if sign > 0 else special.betainc(y + 1, n - y, p)
    return np.where(y < 0, sign < 0, np.where(y >= n, sign > 0, tail))


_COUNTS: dict[str, Callable[..., np.ndarray]] = {"draw_poisson": _poisson, "draw_binomial": _binomial}


@dataclass(frozen=True)
class _Law:
    """One component given the state. `tail` is P(Y <= y) for a sign of 1, and P(Y > y) for -1."""

    tail: Callable[..., np.ndarray]
    parameters: Sampler

    @classmethod
    def of(cls, sensor: RandomMap, component: int) -> _Law | None:
        draw: Expr = sensor.values[component]
        if gaussian := gaussian_form(RandomMap(sensor.values[[component]])):
            return cls(_normal, Sampler([gaussian.mean[0], gaussian.covariance[0, 0]]))
        tail = _COUNTS.get(draw.op)
        return cls(tail, Sampler(draw.args[1:])) if tail and not depends_on(draw.args[1:], NOISE) else None

    def randomised(self, y: np.ndarray, v: np.ndarray, sign: int, parameters: np.ndarray) -> np.ndarray:
        at = self.tail(y, sign, *parameters)
        if self.tail is _normal:  # It is NaN at a point mass.
            return np.where(np.isnan(at) & (parameters[0] == y), v if sign > 0 else 1 - v, at)
        return v * at + (1 - v) * self.tail(y - 1, sign, *parameters)


class Transform:
    """Adds up the tails of each observation, (series, row, component), over the draws' forecasts."""

    def __init__(self, spec: Spec, observed: np.ndarray, n_draws: int, rng: np.random.Generator) -> None:
        self._most_states = max(_FEWEST_STATES, _STATES_IN_ALL // n_draws)
        self._spec, self._observed, self._rng = spec, observed, rng
        self._jitter = rng.random(observed.shape)  # All draws share it, or its mean would be 1/2.
        self._log_tails, self._count = np.full((2, *observed.shape), -np.inf), np.zeros(observed.shape)
        # The smallest tail that the points can resolve, where simulation gave them.
        self._resolution, self._is_ranked = np.zeros(observed.shape), np.zeros(observed.shape[2], bool)
        self._laws: list[_Law | None] = []

    def add(
        self, tables: SimulationTables, series: int, name: str, first: int, part: WeightedPoints | Normal
    ) -> None:
        """Takes a forward pass's reports, with the `tables` of its series."""
        with np.errstate(all="ignore"):
            if isinstance(part, WeightedPoints):
                if name == "predicted":
                    self._add_states(tables, series, first, part)
                elif name == "forecast":
                    self._add_ranks(series, first, part)
            elif name == "forecast":
                mean, variance = part.moments()
                at = np.s_[series, first : first + mean.shape[1], :]
                gap = self._observed[at] - mean.T
                z = np.where(
                    (gap == 0) & (variance.T == 0), special.ndtri(self._jitter[at]), gap / np.sqrt(variance.T)
                )
                self._add_tails(at, special.log_ndtr([z, -z]))

    def _add_states(self, tables: SimulationTables, series: int, first: int, states: WeightedPoints) -> None:
        spec, sensor = self._spec, self._spec.description.observation
        if not self._laws:
            self._laws = [_Law.of(sensor, i) if sensor else None for i in range(spec.description.n_observed)]
            self._is_ranked[:] = [law is None for law in self._laws]
        if self._is_ranked.all():
            return
        if spec.belief.is_noisy and states.weights.shape[1] > self._most_states:
            fewer = states.sample(self._most_states, self._rng)
            states = WeightedPoints(fewer, np.ones(fewer.shape[1:]))
        rows = first + np.arange(len(states.weights))
        read = tables.reader(states.values, (rows + 1) * spec.substeps)
        for component, law in enumerate(self._laws):
            if law:
                at = (series, rows, component)
                y, v = self._observed[at][:, None], self._jitter[at][:, None]
                parameters = law.parameters(read, states.weights.shape, self._rng)
                lower = _mean(law.randomised(y, v, 1, parameters), states.weights)
                upper, far = 1 - lower, lower > 1 - _LOST_DIGITS
                if far.any():
                    upper[far] = _mean(
                        law.randomised(y[far], v[far], -1, parameters[:, far]), states.weights[far]
                    )
                self._add_tails(at, np.log([lower, upper]))
                self._resolution[at] = spec.belief.is_noisy / states.weights.shape[1]

    def _add_ranks(self, series: int, first: int, simulated: WeightedPoints) -> None:
        rows = first + np.arange(len(simulated.weights))
        for component in np.flatnonzero(self._is_ranked):
            at, values = (series, rows, component), simulated.values[component]
            y, v = self._observed[at][:, None], self._jitter[at][:, None]
            lower = _mean(
                np.where(np.isnan(values), np.nan, (values < y) + v * (values == y)), simulated.weights
            )
            self._add_tails(at, np.log([lower, np.maximum(1 - lower, 0)]))
            self._resolution[at] = 1 / values.shape[1]

    def _add_tails(self, at: tuple, log_tails: np.ndarray) -> None:
        counts = ~np.isnan(log_tails).any(axis=0)
        self._count[at] += counts
        for total, part in zip(self._log_tails, log_tails, strict=True):
            total[at] = np.logaddexp(total[at], np.where(counts, part, -np.inf))

    def residuals(self, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Given the forecasts' moments. NaN where an observation is missing or has no forecast."""
        with np.errstate(all="ignore"):
            lower, upper = self._log_tails - np.log(self._count)
            # Beyond the last point a tail is far too thin. A Gaussian's takes over, or a rank stops there.
            gaussian = special.log_ndtr(-np.abs(self._observed - mean) / sd)
            floor = np.fmin(
                np.log(self._resolution / (2 * self._count)), np.where(self._is_ranked, 0, gaussian)
            )
            size = -special.ndtri_exp(np.maximum(np.minimum(lower, upper), floor))
        return np.where(np.isnan(self._observed), np.nan, np.where(lower < upper, -size, size))


def _mean(chances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over each row's points, but for those whose draw was invalid."""
    if (invalid := np.isnan(chances)).any():
        chances, weights = np.where(invalid, 0, chances), np.where(invalid, 0, weights)
    return np.vecdot(chances, weights) / weights.sum(axis=-1)

"""Families of models that are built to fool a search for the posterior's modes.

Each function simulates data, and gives a model and each checked parameter's exact marginal posterior, as
values and their masses. The references use Kalman and forward recursions in NumPy, on grids.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import signal, special

import pmc_smc as smc

type Reference = dict[str, tuple[np.ndarray, np.ndarray]]
type Family = tuple[pm.Model, Reference]

_NEGLIGIBLE = 16.0  # Nats below the top of a coarse grid.
_PHI, _SHOCK, _ERROR = 0.5, 0.5, 0.5  # Of the noisy autoregression that most families add a signal to.


def _marginals(log_density: Callable[..., np.ndarray], **axes: tuple[float, float, int, int]) -> Reference:
    """Each axis is (low, high, coarse, fine). The coarse cells that matter are split into about `fine`."""

    def on(grids: list[np.ndarray]) -> np.ndarray:
        return log_density(*np.meshgrid(*grids, indexing="ij", sparse=True))

    widths = [(high - low) / coarse for low, high, coarse, _ in axes.values()]
    grids = [low + (high - low) * (np.arange(n) + 0.5) / n for low, high, n, _ in axes.values()]
    heights, others = on(grids), [tuple(set(range(len(axes))) - {axis}) for axis in range(len(axes))]
    for axis, (*_, fine) in enumerate(axes.values()):
        matters = heights.max(axis=others[axis]) > heights.max() - _NEGLIGIBLE
        kept = grids[axis][np.convolve(matters, np.ones(3), "same") > 0]
        parts = -(-fine // len(kept))
        grids[axis] = (kept[:, None] + widths[axis] * ((np.arange(parts) + 0.5) / parts - 0.5)).ravel()
    masses = special.softmax(on(grids))
    return {name: (grids[axis], masses.sum(axis=others[axis])) for axis, name in enumerate(axes)}


def _kalman(y, phi=_PHI, shock=_SHOCK, loading=1.0, offset=lambda row: 0.0):
    """The log-likelihood of y = loading x + offset + error, where x is an autoregression from 0."""
    mean = variance = total = 0.0
    for row, value in enumerate(y):
        mean, variance = phi * mean, phi**2 * variance + shock**2
        spread, surprise = loading**2 * variance + _ERROR**2, value - offset(row) - loading * mean
        total = total - (np.log(spread) + surprise**2 / spread) / 2
        mean, variance = mean + loading * variance / spread * surprise, variance * _ERROR**2 / spread
    return total


def _noise(rng, length, phi=_PHI, shock=_SHOCK):
    return signal.lfilter([shock], [1, -phi], rng.standard_normal(length)) + rng.normal(0, _ERROR, length)


def _observe(y, mean, phi=_PHI, shock=_SHOCK):
    """`mean` is a function of the state and the time."""
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Normal.dist(phi * x, shock),
        observation=lambda x, t: pm.Normal.dist(mean(x, t), _ERROR),
        observed=y,
    )


def sign_of_a_loading(rng, prior_mean=0.3) -> Family:
    y = _noise(rng, 200, 0.8, 1.0)
    with pm.Model() as model:
        loading, phi = pm.Normal("loading", prior_mean, 1), pm.Uniform("phi", 0, 1)
        _observe(y, lambda x, t: loading * x, phi, 1.0)
    return model, _marginals(
        lambda loading, phi: _kalman(y, phi, 1.0, loading) - (loading - prior_mean) ** 2 / 2,
        loading=(-3, 3, 120, 400),
        phi=(0, 1, 40, 150),
    )


def small_mode(rng) -> Family:
    """The negative loading has about 5% of the mass."""
    return sign_of_a_loading(rng, prior_mean=1.5)


def cycle(rng, length, period, amplitude, start=0) -> Family:
    """A sine of unknown period, which is present after time `start`."""
    times = np.arange(1, length + 1)
    y = _noise(rng, length) + amplitude * np.sin(2 * np.pi * times / period) * (times > start)
    with pm.Model() as model:
        period, amplitude = pm.Uniform("period", 2, 400), pm.HalfNormal("amplitude", 1)
        _observe(y, lambda x, t: x + amplitude * pt.sin(2 * np.pi * t / period) * (t > start))

    def log_density(frequency, amplitude):
        def given(size):
            return _kalman(y, offset=lambda i: size * np.sin(2 * np.pi * times[i] * frequency) * (i >= start))

        none, plus, minus = _kalman(y), given(1), given(-1)  # The log-likelihood is quadratic in the size.
        loglik = amplitude * (plus - minus) / 2 + amplitude**2 * ((plus + minus) / 2 - none)
        return loglik - amplitude**2 / 2 - 2 * np.log(frequency)

    exact = _marginals(log_density, frequency=(1 / 400, 1 / 2, 8 * length, 2_000), amplitude=(0, 3, 60, 300))
    frequencies, masses = exact.pop("frequency")
    return model, exact | {"period": (1 / frequencies[::-1], masses[::-1])}


def short_period(rng, length=600) -> Family:
    """A needle that holds a ten-thousandth of the prior."""
    return cycle(rng, length, rng.uniform(4, 13), 0.5)


def late_cycle(rng) -> Family:
    """The first four fifths of the rows say nothing of the period."""
    return cycle(rng, 400, rng.uniform(4, 13), 1.2, start=320)


def aliased_frequency(rng) -> Family:
    """Whole times cannot tell f from 1 - f or 1 + f."""
    times = np.arange(1, 101)
    y = _noise(rng, 100) + np.cos(2 * np.pi * rng.uniform(0.1, 0.4) * times)
    with pm.Model() as model:
        frequency = pm.TruncatedNormal("frequency", 0, 0.8, lower=0, upper=1.5)
        _observe(y, lambda x, t: x + pt.cos(2 * np.pi * frequency * t))
    return model, _marginals(
        lambda f: _kalman(y, offset=lambda row: np.cos(2 * np.pi * f * times[row])) - (f / 0.8) ** 2 / 2,
        frequency=(0, 1.5, 6_000, 3_000),
    )


def switched_labels(rng) -> Family:
    """Two regimes, whose means have priors that hardly say which is which."""
    stay, regimes = 0.9, np.cumsum(rng.random(100) > 0.9) % 2
    y = rng.normal(np.where(regimes, 3.0, 1.0), 0.7)
    with pm.Model() as model:
        first, second = pm.Normal("first", 1.5, 1.5), pm.Normal("second", 2.5, 1.5)
        smc.StateSpace(
            "y",
            initial=pm.Bernoulli.dist(0.5),
            transition=lambda regime: pm.Bernoulli.dist(pt.where(regime, stay, 1 - stay)),
            observation=lambda regime: pm.Normal.dist(pt.where(regime, second, first), 0.7),
            observed=y,
        )

    def log_density(first, second):
        in_second, total = 0.5, -((first - 1.5) ** 2 + (second - 2.5) ** 2) / (2 * 1.5**2)
        for value in y:
            in_second = stay * in_second + (1 - stay) * (1 - in_second)
            densities = [np.exp(-(((value - mean) / 0.7) ** 2) / 2) for mean in (first, second)]
            evidence = (1 - in_second) * densities[0] + in_second * densities[1]
            in_second, total = in_second * densities[1] / evidence, total + np.log(evidence)
        return total

    return model, _marginals(log_density, first=(-5, 9, 140, 350), second=(-5, 9, 140, 350))


def unequal_widths(rng) -> Family:
    """The level is b or -8 b, so the negative mode is eight times narrower."""
    y = 2 + _noise(rng, 150)
    with pm.Model() as model:
        b, phi = pm.Normal("b", 0, 2), pm.Uniform("phi", -1, 1)
        _observe(y, lambda x, t: x + pt.maximum(b, -8 * b), phi)
    return model, _marginals(
        lambda b, phi: _kalman(y, phi, offset=lambda row: np.maximum(b, -8 * b)) - b**2 / 8,
        b=(-1, 5, 600, 1_200),
        phi=(-1, 1, 40, 120),
    )


def flat_priors(rng) -> Family:
    """Improper priors, and modes at 30 and -20 that are a ten-thousandth as wide as their gap."""
    y = 625 + _noise(rng, 150)
    with pm.Model() as model:
        root, shock = pm.Flat("root"), pm.HalfFlat("shock")
        _observe(y, lambda x, t: x + (root - 5) ** 2, shock=shock)
    exact = _marginals(
        lambda gap, shock: _kalman(y, shock=shock, offset=lambda row: gap**2),
        gap=(24.9, 25.1, 200, 300),
        shock=(0, 2, 50, 200),
    )
    gaps, masses = exact.pop("gap")
    return model, exact | {"root": (5 + np.append(-gaps[::-1], gaps), np.append(masses[::-1], masses) / 2)}


def product_of_two(rng) -> Family:
    """Only a b is known, so the modes are the two thin, curved branches of a hyperbola."""
    y = 2 + _noise(rng, 60)
    with pm.Model() as model:
        a, b = pm.Normal("a", 0.3, 1), pm.Normal("b", 0, 1)
        _observe(y, lambda x, t: x + a * b)
    levels = np.linspace(-30, 30, 12_001)
    logliks = _kalman(y, offset=lambda row: levels)
    return model, _marginals(
        lambda a, b: np.interp(a * b, levels, logliks) - ((a - 0.3) ** 2 + b**2) / 2,
        a=(-6, 6, 400, 1_200),
        b=(-6, 6, 400, 1_200),
    )


def signs_in_a_panel(rng) -> Family:
    """Each of four series has a loading of its own, which makes 16 modes."""
    prior_means = {"first": 0.0, "second": 0.3, "third": -0.6, "fourth": 1.0}
    y = np.array([_noise(rng, 80, 0.8, 1.0) for _ in prior_means])
    with pm.Model() as model:
        loadings = pt.stack([pm.Normal(name, mean, 1) for name, mean in prior_means.items()])
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(0.8 * x, 1),
            observation=lambda x, series: pm.Normal.dist(loadings[series] * x, _ERROR),
            observed=y,
        )
    exact: Reference = {}
    for own, (name, mean) in zip(y, prior_means.items(), strict=True):
        exact |= _marginals(
            lambda loading, own=own, mean=mean: _kalman(own, 0.8, 1.0, loading) - (loading - mean) ** 2 / 2,
            **{name: (-3, 3, 120, 1_000)},
        )
    return model, exact


FAMILIES = {
    "Sign of a loading": sign_of_a_loading,
    "A mode with 5% of the mass": small_mode,
    "A short period under a wide prior": short_period,
    "A cycle in the last rows only": late_cycle,
    "An aliased frequency": aliased_frequency,
    "Switched labels": switched_labels,
    "Modes of unequal widths": unequal_widths,
    "Distant modes under flat priors": flat_priors,
    "A product of two parameters": product_of_two,
    "Signs in a panel": signs_in_a_panel,
}

"""Random variables as functions of supplied standard normal and uniform noise.

A degenerate draw, such as one with no spread, gives its limit. An invalid parameter makes the draw a NaN
that remembers why: see `symbolic/faults.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytensor.tensor.random.basic as laws
from pymc.distributions.continuous import SkewNormalRV

from pmc_smc.machine.simd.maths import rarely
from pmc_smc.model.lowering.array_ops import softmax
from pmc_smc.model.lowering.degenerate import beta_limit, gamma_limit
from pmc_smc.symbolic.expr import (
    NOISE,
    ZERO,
    Expr,
    Source,
    Value,
    apply,
    at_least,
    equal,
    every,
    exp,
    leaf,
    log,
    sqrt,
    total,
    walk,
    where,
)
from pmc_smc.symbolic.faults import checked, out_of_range
from pmc_smc.symbolic.matrices import as_array, elementwise, factorise, product, symmetric

SUM_TOLERANCE = 1e-5  # As in PyMC's own check of probabilities.
_ROUNDING = 1e-14  # A probability of zero may come out this negative, as from a matrix exponential.
_LARGEST_CHECKED_APART = 4
_SHARP = 2.0**120  # A gamma of this shape is its mean, to the last digit.


@dataclass
class NoiseSupply:
    """Hands out noise, and remembers the draws whose structure an exact filter can use."""

    counts: dict[Source, int] = field(default_factory=lambda: dict.fromkeys(NOISE, 0))
    correlated: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # Deviations, covariance.
    choices: dict[Expr, np.ndarray] = field(default_factory=dict)  # A draw from 0..K-1, its probabilities.
    law: str = ""  # The name of the distribution that is being drawn.

    def checked(self, condition: Expr, value: Value, otherwise: str) -> Expr:
        return checked(condition, value, out_of_range(self.law, otherwise))

    def scale(self, value: Expr) -> Expr:
        return self.checked(value >= 0, value, "scale is negative or NaN")

    def _next(self, source: Source) -> Expr:
        self.counts[source] += 1
        return leaf(source, self.counts[source] - 1)

    def normal(self) -> Expr:
        return self._next(Source.NORMAL)

    def uniform(self) -> Expr:
        return self._next(Source.UNIFORM)


def noise_of(values: np.ndarray, source: Source) -> list[Expr]:
    """The noise that `values` use, in the order that it was handed out."""
    nodes = walk(values.flat, lambda node: node.args if source in node.sources else ())
    leaves = (node for node in nodes if node.op == "leaf" and node.value[0] == source)
    return sorted(leaves, key=lambda node: node.value[1])


def _normal(noise: NoiseSupply, mean: Expr, scale: Expr) -> Expr:
    return mean + noise.scale(scale) * noise.normal()


def standard_gamma(noise: NoiseSupply, shape: Expr, logarithm: bool = False) -> Expr:
    """Marsaglia and Tsang's first trial in lanes; the few that it rejects start again one by one.

    Below a shape of 1 it uses Gamma(a) = Gamma(a + 1) U^(1/a).
    """
    is_small = shape < 1
    z, d = noise.normal(), shape + where(is_small, 2 / 3, -1 / 3)
    root = 1 + z * (1 / sqrt(9 * d))
    cube = root * root * root
    # It never falls with z, even in trials that are rejected.
    log_cube = log(0.5 * (cube + abs(cube)) + 1e-300)
    accepted = (shape >= 0) & (root > 0) & (log(noise.uniform()) < 0.5 * z * z + d * (1 - cube + log_cube))
    # A lane needs this uniform for the power or for starting again, never for both.
    u, sound = noise.uniform(), (shape >= 0) & (shape < np.inf)
    again = checked(~accepted, noise.checked(sound, shape, "shape is negative or not finite"))
    # Filters that study a simpler move drop rare branches, and so get the power's mean.
    log_power, mean_power = log(u) * (1 / abs(shape)), where(is_small, shape / (shape + 1), 1)
    if logarithm:
        first = log(d) + log_cube + rarely(is_small, log_power, log(mean_power))
        return rarely(~accepted, Expr("draw_log_gamma", (u, again)), first)
    first = d * cube * rarely(is_small, exp(log_power), mean_power)
    return rarely(~accepted, Expr("draw_gamma", (u, again)), first)


def _scaled_gamma(noise: NoiseSupply, shape: Expr, scale: Expr) -> Expr:
    is_fixed, point = gamma_limit(shape, scale)
    return noise.scale(where(is_fixed, point / _SHARP, scale)) * standard_gamma(
        noise, where(is_fixed, _SHARP, shape)
    )


def _student(noise: NoiseSupply, degrees: Expr) -> Expr:
    """A rising function of one normal, so that a lattice spreads it evenly, but for a few rejections.

    w = log(1 + t^2 / degrees) is proposed as z^2 / (degrees - 1/2), and kept with probability
    sqrt((w / 2) / sinh(w / 2)): 99.5% of the time at 4 degrees.
    """
    z, u, rate = noise.normal(), noise.uniform(), 1 / (degrees - 0.5)
    w = z * z * rate + 1e-30  # Never 0 / 0 below.
    half = apply("expm1", 0.5 * w)
    stretch = half * (half + 2) / w
    accepted = (degrees > 0.5) & (u * u * stretch < half + 1)
    sound = noise.checked(degrees > 0, degrees, "degrees of freedom are not positive")
    retry = Expr("draw_student", (u, checked(~accepted, sound)))
    return rarely(~accepted, retry, z * sqrt(degrees * rate * stretch))


def _beta(noise: NoiseSupply, a: Expr, b: Expr) -> Expr:
    is_fixed, point = beta_limit(a, b)
    a, b = where(is_fixed, point * _SHARP, a), where(is_fixed, (1 - point) * _SHARP, b)
    return apply("expit", standard_gamma(noise, a, True) - standard_gamma(noise, b, True))


def _dirichlet(noise: NoiseSupply, concentrations: np.ndarray) -> np.ndarray:
    return softmax(as_array([standard_gamma(noise, shape, True) for shape in concentrations]))


def _skew_normal(noise: NoiseSupply, mean: Expr, scale: Expr, skew: Expr) -> Expr:
    mixed = (skew * abs(noise.normal()) + noise.normal()) / sqrt(1 + skew * skew)
    return mean + noise.scale(scale) * mixed


def _exponential(noise: NoiseSupply) -> Expr:
    return -log(1 - noise.uniform())


def _poisson(noise: NoiseSupply, rate: Expr) -> Expr:
    return apply("draw_poisson", noise.uniform(), rate)


def _binomial(noise: NoiseSupply, n: Expr, p: Expr) -> Expr:
    return apply("draw_binomial", noise.uniform(), n, p)


def _without_logs(exponent: Expr) -> Expr:
    """The exponential of a sum, as a product that takes no logs. Negative factors then give no NaN."""
    if exponent.op in ("add", "subtract"):
        return apply("multiply" if exponent.op == "add" else "divide", *map(_without_logs, exponent.args))
    return exponent.args[0] if exponent.op == "log" else exp(exponent)


def _negative_binomial(noise: NoiseSupply, size: Expr, p: Expr) -> Expr:
    odds = (1 - p) / p
    if p.op == "expit" and p.args[0].op == "subtract":  # PyMC writes a mean so: expit(log size - log mean).
        odds = _without_logs(p.args[0].args[1] - p.args[0].args[0])
    odds = where(equal(size, 0), 0, odds)
    return _poisson(
        noise, standard_gamma(noise, size) * noise.checked(odds >= 0, odds, "mean is negative or NaN")
    )


def _von_mises(noise: NoiseSupply, mean: Expr, concentration: Expr) -> Expr:
    concentration = noise.checked(concentration >= 0, concentration, "concentration is negative or NaN")
    angle = mean + Expr("draw_von_mises", (noise.uniform(), concentration))
    return apply("remainder", angle + np.pi, 2 * np.pi) - np.pi


def _hypergeometric(noise: NoiseSupply, good: Expr, bad: Expr, n: Expr) -> Expr:
    sound = every((x >= 0) & equal(x, apply("floor", x)) for x in (good, bad, n)) & (n <= good + bad)
    n = noise.checked(sound, n, "sizes are not whole numbers with k and n from 0 to N")
    return Expr("draw_hypergeometric", (noise.uniform(), good, bad, n))


def _geometric(noise: NoiseSupply, p: Expr) -> Expr:
    rate = -apply("log1p", -noise.checked((p > 0) & (p <= 1), p, "probability is not in (0, 1]"))
    return 1 + apply("floor", _exponential(noise) / rate)


def _normalised(noise: NoiseSupply, probabilities: np.ndarray) -> np.ndarray:
    whole = total(probabilities)
    sound = every(p >= -_ROUNDING for p in probabilities) & (abs(whole - 1) < SUM_TOLERANCE)
    return elementwise(at_least, probabilities, 0) / noise.checked(
        sound, whole, "probabilities are negative or do not sum to 1"
    )


def _categorical(noise: NoiseSupply, probabilities: np.ndarray) -> Expr:
    u, shares = noise.uniform(), _normalised(noise, probabilities)
    bounds = np.cumsum(shares)
    # Scaling by the last bound keeps rounding from reaching a last category of probability zero.
    choice = checked(bounds[-1] > 0, total(bound < u * bounds[-1] for bound in bounds[:-1]))
    noise.choices[choice] = shares
    return choice


def _bernoulli(noise: NoiseSupply, p: Expr) -> Expr:
    sound = (p >= 0) & (p <= 1)
    choice = noise.checked(sound, 1 - noise.uniform() < p, "probability is not between 0 and 1")
    noise.choices[choice] = as_array([checked(sound, 1 - p), p])
    return choice


def _multinomial(noise: NoiseSupply, n: Expr, probabilities: np.ndarray) -> np.ndarray:
    shares, counts = _normalised(noise, probabilities), []
    for share, remaining in zip(shares[:-1], np.cumsum(shares[::-1])[::-1], strict=False):
        counts.append(_binomial(noise, n, where(equal(remaining, 0), 0, share / remaining)))
        n = n - counts[-1]
    return as_array([*counts, n])


def _multivariate_normal(noise: NoiseSupply, mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    covariance = symmetric(covariance)
    lower, pivots, sound = factorise(covariance, semidefinite=True)
    moving = [i for i, pivot in enumerate(pivots) if pivot is not ZERO or covariance[i, i] is not ZERO]
    z = as_array([noise.normal() if i in moving else ZERO for i in range(len(mean))])
    fault = out_of_range(noise.law, "covariance is not positive semi-definite")
    deviations = product(lower * elementwise(lambda d: sqrt(checked(sound, d, fault)), pivots), z)
    if sound is ZERO:
        raise ValueError("its covariance is not positive semi-definite. Give one that is")
    # The marks let an exact filter use the covariance itself, whose factor may have no gradient.
    deviations[moving] = [Expr("correlated", (deviations[i], z[i])) for i in moving]
    block = covariance[np.ix_(moving, moving)]
    if moving:
        # The Kalman kernel checks the total noise. Checking each large part too would swell its graph.
        if len(moving) <= _LARGEST_CHECKED_APART:
            block[0, 0] = checked(sound, block[0, 0], fault)
        noise.correlated.append((deviations[moving], block))
    return mean + deviations


# Each takes the parameters of PyTensor's random Op. Other scalar laws are drawn through their quantiles.
SAMPLERS: dict[type, Callable[..., Expr | np.ndarray]] = {
    laws.NormalRV: _normal,
    laws.LogNormalRV: lambda noise, mean, scale: exp(_normal(noise, mean, scale)),
    laws.HalfNormalRV: lambda noise, low, scale: low + noise.scale(scale) * abs(noise.normal()),
    laws.StudentTRV: lambda noise, degrees, mean, scale: mean + noise.scale(scale) * _student(noise, degrees),
    laws.GammaRV: _scaled_gamma,
    laws.InvGammaRV: lambda noise, shape, scale: noise.scale(scale) / standard_gamma(noise, shape),
    laws.BetaRV: _beta,
    laws.DirichletRV: _dirichlet,
    laws.ExponentialRV: lambda noise, scale: noise.scale(scale) * _exponential(noise),
    laws.WeibullRV: lambda noise, shape: exp(
        log(_exponential(noise)) / noise.checked(shape > 0, shape, "shape is not positive")
    ),
    SkewNormalRV: _skew_normal,
    laws.UniformRV: lambda noise, low, high: (
        low + noise.checked(high >= low, high - low, "bounds are in the wrong order") * noise.uniform()
    ),
    laws.VonMisesRV: _von_mises,
    laws.HyperGeometricRV: _hypergeometric,
    laws.BernoulliRV: _bernoulli,
    laws.CategoricalRV: _categorical,
    laws.GeometricRV: _geometric,
    laws.PoissonRV: _poisson,
    laws.BinomialRV: _binomial,
    laws.BetaBinomialRV: lambda noise, n, a, b: _binomial(noise, n, _beta(noise, a, b)),
    laws.NegBinomialRV: _negative_binomial,
    laws.MultinomialRV: _multinomial,
    laws.MvNormalRV: _multivariate_normal,
}

"""Choose for each coordinate the reparameterisation in which the posterior is most Gaussian.

An independent proposal mixes only as well as it fits, and PyMC's transforms can bend a posterior that is
near Gaussian on its natural scale. `loop/reparameterisation.py` defines the choices by their `rates`.
"""

from dataclasses import dataclass

import numpy as np
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform, Transform
from pytensor.graph.basic import Constant, Variable
from scipy.special import expit, log_expit, logit

from pmc_smc.mcmc.loop.reparameterisation import EXPIT

_ROOT = 0.5  # A scale's square root has neither the long left tail of its log nor its own right one.
_SATURATED = 15.0  # Past this, expit hardly tells points apart.
_LARGEST_EXPONENT = 150.0
# Tails are rarely seen in warm-up, so shortening them is credited with this much log-likelihood.
_HEAD_START = 0.06


def natural_rate(transform: Transform | None, rv: Variable) -> float:
    """The reparameterisation to start from, for a variable with this transform."""
    if isinstance(transform, IntervalTransform):
        given = [bound for bound in transform.args_fn(*rv.owner.inputs) if bound is not None]
        return (0.0, _ROOT, EXPIT)[
            sum(not (isinstance(b, Constant) and np.isinf(b.data).all()) for b in given)
        ]
    return _ROOT if isinstance(transform, LogTransform) else EXPIT * isinstance(transform, LogOddsTransform)


@dataclass(frozen=True)
class Reparameterisation:
    rates: np.ndarray

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reparameterised points, and the log of each coordinate's slope."""
        values, slopes = points.copy(), np.zeros(points.shape)
        if (positive := self.rates > 0).any():
            exponents = np.minimum(self.rates[positive] * points[:, positive], _LARGEST_EXPONENT)
            values[:, positive], slopes[:, positive] = (
                np.exp(exponents),
                exponents + np.log(self.rates[positive]),
            )
        if (bounded := self.rates == EXPIT).any():
            inside = points[:, bounded]
            values[:, bounded], slopes[:, bounded] = expit(inside), 2 * log_expit(inside) - inside
        return values, slopes

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.where(self.rates == 0, -np.inf, 0), np.where(self.rates == EXPIT, 1, np.inf)

    def enter(self, mean: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A Gaussian's mean and covariance root once reparameterised, to first order."""
        (centre,), (slopes,) = self(mean[None])
        return centre, np.exp(slopes)[:, None] * root

    def leave(self, mean: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `enter`, at a mean that is kept off the edges of the range."""
        (low, high), margin = (
            self.bounds,
            np.minimum(np.linalg.norm(root, axis=1) / 2, np.where(self.rates == EXPIT, 0.5, np.inf)),
        )
        centre, positive, bounded = (
            np.clip(mean, low + margin, high - margin),
            self.rates > 0,
            self.rates == EXPIT,
        )
        centre[positive], centre[bounded] = (
            np.log(centre[positive]) / self.rates[positive],
            logit(centre[bounded]),
        )
        return centre, root / np.exp(self(centre[None])[1].T)

    def between(self, start: np.ndarray, end: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The points at these shares of the way, on a line that is straight in variances and probabilities.

        That is where the ridges of a state-space model's posterior tend to be straight.
        """
        shares = shares.reshape(-1, *[1] * start.ndim)

        def log_mean(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            return np.logaddexp(np.log1p(-shares) + one, np.log(shares) + other)

        odds = log_mean(log_expit(start), log_expit(end)) - log_mean(log_expit(-start), log_expit(-end))
        others = np.where(self.rates == EXPIT, odds, start + shares * (end - start))
        return np.where(self.rates > 0, log_mean(2 * start, 2 * end) / 2, others)

    def usable_at(self, points: np.ndarray) -> Reparameterisation:
        """The same, but the identity in coordinates where it would squeeze the points against an edge."""
        limits = np.where(self.rates == EXPIT, _SATURATED, _LARGEST_EXPONENT / 2)
        return Reparameterisation(np.where(np.abs(points).max(axis=0) < limits, self.rates, 0.0))

    def best_for(self, points: np.ndarray, weights: np.ndarray) -> Reparameterisation:
        """Coordinate ascent on a Gaussian's likelihood, among these rates, twice them, and none."""
        rates, size, weights = self.usable_at(points).rates, len(self.rates), weights / weights.sum()
        options = np.concatenate([rates, np.where(rates > 0, 2 * rates, rates), 0 * rates])
        values, slopes = Reparameterisation(options)(np.tile(points, 3))
        values -= weights @ values
        sds = np.sqrt(weights @ values**2) + 1e-300
        gains, values = weights @ slopes - np.log(sds) + _HEAD_START * np.abs(options), values / sds
        correlation, chosen = (values.T * weights) @ values + 1e-12 * np.eye(3 * size), np.arange(size)
        for coordinate in np.flatnonzero(rates):
            trials = np.tile(chosen, (3, 1))
            trials[:, coordinate] = np.arange(coordinate, 3 * size, size)
            volumes = np.linalg.slogdet(correlation[trials[:, :, None], trials[:, None]])[1]
            chosen = trials[np.argmax(gains[trials[:, coordinate]] - volumes / 2)]
        return Reparameterisation(options[chosen])

"""The approximate posterior, in coordinates that take the funnel out of a hierarchical prior.

A child theta whose prior has location m and unknown scale s is as narrow as s where s is small, so no one
step suits it. Its coordinate here is

    w = (theta - m) / r,     r = s / sqrt(1 + k s^2),

where k is the likelihood's precision for theta. So r is theta's conditional sd if all is normal: the
coordinate is non-centred where the prior dominates, and centred where the data do. Any k is valid.
"""

import math

import numpy as np

from pmc_smc.mcmc.approximate import ApproximateTarget
from pmc_smc.mcmc.leapfrog.skew import UNSKEWED, Skew
from pmc_smc.mcmc.target import Target

TOLERANCE = 0.05  # Nats that the path's solver may leave. The gradient allows for them to first order.


class Surface:
    """A log density of points w, less their `skew`. `precisions` are the k of the target's children.

    Variables that other step methods move are held as in the latest position that was given.
    """

    def __init__(
        self, target: Target, position: np.ndarray, precisions: np.ndarray, skew: Skew = UNSKEWED
    ) -> None:
        self.target, self.precisions, self.skew = target, precisions, skew
        self.approximate = ApproximateTarget(target, position, TOLERANCE)
        self._children, self._context = target.hierarchy.coordinates, position[target.size :].copy()
        self._slopes = self._widths = np.empty(0)

    def _priors(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """m, s and r. They depend on no child, so `position` may hold either kind of coordinate."""
        locations, scales = self.target.hierarchy.priors(position).reshape(2, -1)
        return locations, scales, scales / np.sqrt(1 + self.precisions * scales * scales)

    def enter(self, position: np.ndarray) -> np.ndarray:
        """The point of a position."""
        point, self._context = position[: self.target.size].copy(), position[self.target.size :].copy()
        if len(self._children):
            locations, _, widths = self._priors(position)
            point[self._children] = (point[self._children] - locations) / widths
        return self.skew.straighten(point) if len(self.skew.coordinates) else point

    def position(self, point: np.ndarray) -> np.ndarray:
        """The inverse of `enter`. `log_jacobian` is then its own."""
        position = np.concatenate([point, self._context])
        if len(skewed := self.skew.coordinates):
            position[skewed], self._slopes, self._turns = self.skew.bend(point[skewed])
        if len(children := self._children):
            locations, self._scales, self._widths = self._priors(position)
            self._standard = position[children]
            position[children] = locations + self._widths * self._standard
        return position

    @property
    def log_jacobian(self) -> float:
        return float(np.log(np.concatenate([self._slopes, self._widths])).sum())

    def gradient(self, point: np.ndarray) -> np.ndarray:
        """`log_density` then gives the value."""
        gradient = self.approximate.gradient(position := self.position(point))
        if len(children := self._children):
            by_locations, widths = gradient[children], self._widths
            by_scales = (by_locations * self._standard + 1 / widths) * (widths / self._scales) ** 3
            gradient[children] *= widths
            gradient += self.target.hierarchy.pullback(np.concatenate([position, by_locations, by_scales]))
        if len(skewed := self.skew.coordinates):
            gradient[skewed] = gradient[skewed] * self._slopes + self._turns
        return gradient

    @property
    def log_density(self) -> float:
        """Where the latest gradient was taken."""
        height = self.approximate.log_density + self.log_jacobian
        return height if height < math.inf else -math.inf

    def heights(self, point: np.ndarray, with_filters: bool = True) -> tuple[float, float]:
        """The log density and the log-likelihood, with no gradient."""
        log_prior, loglik = self.approximate.parts(self.position(point), with_filters)
        return log_prior + self.log_jacobian + loglik, loglik


@np.errstate(all="ignore")
def compile_surface(target: Target, position: np.ndarray) -> None:
    """PyTensor compiles a function when it is first called."""
    surface = Surface(target, position, np.zeros(len(target.hierarchy.coordinates)))
    surface.gradient(surface.enter(position))

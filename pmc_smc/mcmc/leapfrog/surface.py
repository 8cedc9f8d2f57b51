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
from pmc_smc.mcmc.target import Target

TOLERANCE = 0.05  # Nats that the path's solver may leave. The gradient allows for them to first order.


class Surface:
    """A log density of points w. `precisions` are the k of `target.hierarchy.coordinates`.

    Variables that other step methods move are held as in the latest position that was given.
    """

    def __init__(self, target: Target, position: np.ndarray, precisions: np.ndarray) -> None:
        self.target, self.precisions = target, precisions
        self.approximate = ApproximateTarget(target, position, TOLERANCE)
        self._children, self._context = target.hierarchy.coordinates, position[target.size :].copy()
        self._log_jacobian = 0.0

    def _priors(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """m, s and r. They depend on no child, so `position` may hold either kind of coordinate."""
        locations, scales = self.target.hierarchy.priors(position).reshape(2, -1)
        return locations, scales, scales / np.sqrt(1 + self.precisions * scales * scales)

    def enter(self, position: np.ndarray) -> tuple[np.ndarray, float]:
        """The point of a position, and the log Jacobian of the way back."""
        point, self._context = position[: self.target.size].copy(), position[self.target.size :].copy()
        if not len(self._children):
            return point, 0.0
        locations, _, widths = self._priors(position)
        point[self._children] = (point[self._children] - locations) / widths
        return point, np.log(widths).sum()

    def leave(self, point: np.ndarray) -> tuple[np.ndarray, float]:
        """The position of a point, and the log Jacobian."""
        position = np.concatenate([point, self._context])
        if not len(self._children):
            return position, 0.0
        locations, _, widths = self._latest = self._priors(position)
        position[self._children] = locations + widths * point[self._children]
        return position, np.log(widths).sum()

    def gradient(self, point: np.ndarray) -> np.ndarray:
        """`log_density` then gives the value."""
        position, self._log_jacobian = self.leave(point)
        gradient = self.approximate.gradient(position)
        if len(children := self._children):
            _, scales, widths = self._latest
            by_locations = gradient[children]
            by_scales = (by_locations * point[children] + 1 / widths) * (widths / scales) ** 3
            gradient[children] *= widths
            gradient += self.target.hierarchy.pullback(np.concatenate([position, by_locations, by_scales]))
        return gradient

    @property
    def log_density(self) -> float:
        """Where the latest gradient was taken."""
        height = self.approximate.log_density + self._log_jacobian
        return height if height < math.inf else -math.inf

    def heights(self, point: np.ndarray, with_filters: bool = True) -> tuple[float, float]:
        """The log density and the log-likelihood, with no gradient."""
        position, log_jacobian = self.leave(point)
        log_prior, loglik = self.approximate.parts(position, with_filters)
        return log_prior + log_jacobian + loglik, loglik


@np.errstate(all="ignore")
def compile_surface(target: Target, position: np.ndarray) -> None:
    """PyTensor compiles a function when it is first called."""
    surface = Surface(target, position, np.zeros(len(target.hierarchy.coordinates)))
    surface.gradient(surface.enter(position)[0])

"""A Gaussian for each group's own parameters a, as a function of the shared ones theta.

A move of theta carries every a along, so that it keeps its place in its Gaussian:

    a' = mean(theta') + root(theta') root(theta)^-1 (a - mean(theta)).

With its Jacobian that is exact whatever the Gaussians are. If they are right, theta moves as if the a were
integrated out, so it does not matter whether a hierarchical prior is centred.

Each Gaussian is the quadratic through the group's log density at a few points. The prior's part is cheap,
and is evaluated afresh for each theta. The likelihood's part is interpolated along each axis of theta.
Slopes regressed on a chain's states would not do: their errors add up over the groups.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation
from pmc_smc.mcmc.settings.panel import Carrying


@dataclass(frozen=True)
class Gaussians:
    means: np.ndarray  # (group, parameter)
    roots: np.ndarray  # (group, parameter, parameter)
    inverses: np.ndarray
    log_volumes: np.ndarray  # (group,): of the roots.

    @classmethod
    def of(cls, means: np.ndarray, roots: np.ndarray) -> Gaussians:
        return cls(means, roots, np.linalg.inv(roots), np.linalg.slogdet(roots)[1])

    def __getitem__(self, index: Any) -> Gaussians:
        return Gaussians(self.means[index], self.roots[index], self.inverses[index], self.log_volumes[index])

    def colour(self, white: np.ndarray) -> np.ndarray:
        return self.means + np.matvec(self.roots, white)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        return np.matvec(self.inverses, points - self.means)

    def design(self) -> list[np.ndarray]:
        """Just enough points to fix a quadratic, the mean first, each as (group, parameter)."""
        return [self.colour(point) for point in _design(self.means.shape[1])[0]]

    def through(self, heights: np.ndarray, narrowest: float = 0.0) -> Gaussians:
        """The Gaussians with these log densities at `design`, as (point, group), where they are finite.

        Their sds are at least `narrowest` times these ones'.
        """
        size, is_finite = self.means.shape[1], np.isfinite(heights).all(axis=0)
        points, solver = _design(size)
        heights = np.where(is_finite, heights, -0.5 * (points**2).sum(axis=1)[:, None])
        slopes, products = np.split((heights - heights[0]).T @ solver.T, [size], axis=1)
        precisions, axes = np.linalg.eigh(products.reshape(-1, size, size))
        # A steep wall shows as large curvatures of both signs, and calls for a narrower Gaussian.
        variances = 1 / np.maximum(np.abs(precisions), Carrying.widest**-2)
        means = self.colour(np.matvec(axes, variances * np.matvec(axes.mT, slopes)))
        sds = np.maximum(np.sqrt(variances), narrowest)[:, None]
        root, inverse = (axes * sds) @ axes.mT, (axes / sds) @ axes.mT  # Symmetric, so smooth in the heights.
        return Gaussians(
            means, self.roots @ root, inverse @ self.inverses, self.log_volumes + np.log(sds).sum(axis=(1, 2))
        )


@cache
def _design(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Points, and the matrix that takes heights there, less the first, to the slope and the precision."""
    axes, (first, second) = np.eye(size), np.triu_indices(size, 1)
    points = Carrying.reach * np.vstack(
        [np.zeros(size), axes, -axes, (axes[first] + axes[second]) / np.sqrt(2)]
    )
    products = (points[:, :, None] * points[:, None]).reshape(len(points), -1)
    return points, np.linalg.pinv(np.hstack([points, -0.5 * products]))


def natural_scale(rates: np.ndarray, points: np.ndarray) -> Reparameterisation:
    """The one that undoes PyMC's transforms, from the `rates` of a target's."""
    return Reparameterisation(np.where(rates > 0, 1.0, rates)).usable_at(points)


@dataclass(frozen=True)
class Conditionals:
    """The log-likelihoods at the design of `reference`, as a parabola along each axis of theta.

    The axes are on the natural scale, where a non-centred effect, mean + scale z, is linear.
    """

    reference: Gaussians
    reparam: Reparameterisation
    centre: np.ndarray  # Of theta, reparameterised.
    coefficients: np.ndarray  # (point, group, term): for 1, each offset from the centre, and its square.

    @classmethod
    def interpolating(
        cls, reference: Gaussians, reparam: Reparameterisation, thetas: np.ndarray, logliks: np.ndarray
    ) -> Conditionals:
        """`thetas` is a centre, then a step up each axis, then down. `logliks` is (theta, point, group)."""
        natural, size = reparam(thetas)[0], thetas.shape[1]
        up, down = (natural[1:] - natural[0]).reshape(2, size, size).diagonal(axis1=1, axis2=2)
        with np.errstate(invalid="ignore", divide="ignore"):
            rises = np.moveaxis(logliks[1:] - logliks[0], 0, -1)
            ahead, behind = rises[..., :size] / up, rises[..., size:] / down
            bends = (ahead - behind) / (up - down)
            terms = np.concatenate([ahead - bends * up, bends], axis=-1)
        terms[~np.isfinite(terms)] = 0
        return cls(reference, reparam, natural[0], np.concatenate([logliks[0, ..., None], terms], axis=-1))

    def holding(self, groups: np.ndarray) -> Conditionals:
        """The same, but these groups keep their reference whatever theta is, and so are not carried."""
        return replace(self, coefficients=np.where(groups[:, None], np.nan, self.coefficients))

    def at(self, theta: np.ndarray, log_priors: np.ndarray) -> Gaussians:
        """`log_priors` are at the reference's design, as (point, group)."""
        offset = self.reparam(theta[None])[0][0] - self.centre
        return self.reference.through(
            log_priors + self.coefficients @ np.concatenate([[1], offset, offset**2])
        )

"""A block's proposals, and how they are fitted to what warm-up has seen.

An independent proposal q mixes well only if posterior / q is bounded and nearly flat. A fitted mixture of
Student t's makes it flat in the bulk, and defensive components (Hesterberg 1995) bound it in the tails.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from pmc_smc.mcmc.kernel.quadratic import Quadratic
from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation
from pmc_smc.mcmc.loop.chain_records import MOST_DEGREES
from pmc_smc.mcmc.settings.proposals import Proposing


@dataclass(frozen=True)
class Mixture:
    """Gaussian components, proposed from as Student t's, with heavy-tailed guards of total weight `guard`.

    One guard is wide in every direction. Each of the others is long in one coordinate only: a scale that
    may be near zero has a long, thin tail on the log scale, which a wide guard would almost never hit.
    """

    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray
    guard: float = 0.1
    guards_axes: bool = True
    reparam: Reparameterisation | None = None  # Where the components live. The guards never do.

    @classmethod
    def single(cls, mean: np.ndarray, root: np.ndarray, reparam: Reparameterisation | None = None) -> Mixture:
        return cls(np.ones(1), mean[None], root[None], reparam=reparam)

    def overall(self, reparam: Reparameterisation | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and a square root of the covariance, in `reparam`."""
        if reparam and self.reparam and np.array_equal(reparam.rates, self.reparam.rates):
            return self._moments
        return reparam.enter(*self._plain_moments) if reparam else self._plain_moments

    @cached_property
    def _plain_moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.reparam.leave(*self._moments) if self.reparam else self._moments

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean = self.weights @ self.means
        pieces = np.concatenate([self.roots, (self.means - mean)[..., None]], axis=2)
        stacked = (np.sqrt(self.weights)[:, None, None] * pieces).transpose(0, 2, 1).reshape(-1, len(mean))
        return mean, np.linalg.qr(stacked, mode="r").T

    @property
    def walk_root(self) -> np.ndarray:
        """A square root of the covariance that scales the random walk."""
        return self.overall()[1]

    def _guards(self) -> tuple[np.ndarray, ...]:
        """The weights, means and roots of the defensive components."""
        (mean, root), size = self.overall(), self.means.shape[1]
        sds = np.linalg.norm(root, axis=1)
        correlation, axes = (
            (root / sds[:, None]) @ (root / sds[:, None]).T,
            np.eye(size)[: size * (self.guards_axes and size <= Proposing.most_guarded_axes)],
        )
        stretched = (
            correlation + Proposing.axis_stretch**2 * axes[:, None] * axes[..., None] + 1e-12 * np.eye(size)
        )
        roots = np.concatenate(
            [sds[:, None] * np.linalg.cholesky(stretched), [Proposing.wide_stretch * root]]
        )
        return np.full(len(roots), 1 / len(roots)), np.tile(mean, (len(roots), 1)), roots

    @cached_property
    def students(self) -> tuple[np.ndarray, ...]:
        """Weights, log normalisers, degrees of freedom, means, roots, inverse roots. The wide one is last."""
        (shares, centres, guards), size = self._guards(), self.means.shape[1]
        weights = np.append(self.weights * (1 - self.guard), self.guard * shares)
        degrees = np.repeat(
            [min(Proposing.degrees + size, MOST_DEGREES), Proposing.guard_degrees],
            [len(self.weights), len(guards)],
        )
        means, roots = np.vstack([self.means, centres]), np.concatenate([self.roots, guards])
        constants = gammaln((degrees + size) / 2) - gammaln(degrees / 2) - size / 2 * np.log(degrees * np.pi)
        normalisers = np.log(weights) + constants - np.linalg.slogdet(roots)[1]
        return weights, normalisers, degrees, means, roots, np.linalg.inv(roots)

    def table(self) -> np.ndarray:
        """The components as the compiled loop reads them."""
        weights, *others, roots, _ = self.students
        # With triangular roots, a standard normal points the same way in every component.
        roots = np.linalg.qr(roots.mT, mode="r").mT
        roots = roots * np.sign(roots.diagonal(axis1=1, axis2=2))[:, None]
        parts = np.cumsum(weights), *others, roots, np.linalg.inv(roots)
        return np.hstack([part.reshape(len(weights), -1) for part in parts])

    @cached_property
    def partners(self) -> np.ndarray:
        """For each component, the cumulative chances of those that an overrelaxed draw moves to.

        Pairs across the centre are favoured. Sinkhorn's scaling brings the pairs' symmetric joint table near
        the components' weights, and independent pairs fill the rest exactly.
        """
        weights, (mean, root) = self.students[0], self._moments
        centres = np.zeros((len(weights), len(mean)))  # The guards have no side.
        centres[: len(self.means)] = np.linalg.solve(root, (self.means - mean).T).T
        gaps = np.linalg.norm(centres[:, None] + centres, axis=-1)
        joint = np.exp(-np.minimum(Proposing.opposition * gaps**2, Proposing.least_pair))
        for _ in range(Proposing.sinkhorn_passes):
            scales = np.sqrt(weights / joint.sum(axis=1))
            joint *= np.outer(scales, scales)
        joint *= Proposing.opposed_share / np.max(joint.sum(axis=1) / weights)
        rest = weights - joint.sum(axis=1)
        return np.cumsum(joint + np.outer(rest, rest / rest.sum()), axis=1) / weights[:, None]

    def logpdf(self, points: np.ndarray) -> np.ndarray:
        _, normalisers, degrees, means, _, inverses = self.students
        count, slopes = len(self.weights), np.zeros((len(means), len(points)))
        transformed = points
        if self.reparam:
            transformed, each = self.reparam(points)
            slopes[:count] = each.sum(axis=1)
        distances = np.vstack(
            [
                _distances(transformed, means[:count], inverses[:count]),
                _distances(points, means[count:], inverses[count:]),
            ]
        )
        powers = (degrees[:, None] + points.shape[1]) / 2
        terms = normalisers[:, None] + slopes - powers * np.log1p(distances / degrees[:, None])
        top = terms.max(axis=0)
        return top + np.log(np.exp(terms - top).sum(axis=0))


@dataclass(frozen=True, kw_only=True)
class Multimodal(Mixture):
    """A mixture for each mode, all reparameterised alike, which is proposed from in its share of the draws.

    An independent proposal from it jumps between modes, and the acceptance ratio corrects the shares.
    """

    modes: Sequence[Mixture]
    shares: np.ndarray

    @classmethod
    def of(cls, modes: Sequence[Mixture], shares: np.ndarray, guard: float = Mixture.guard) -> Multimodal:
        shares = shares / shares.sum()
        weights = np.concatenate([share * mode.weights for share, mode in zip(shares, modes, strict=True)])
        means, roots = np.vstack([m.means for m in modes]), np.concatenate([m.roots for m in modes])
        return cls(weights, means, roots, guard, False, modes[0].reparam, modes=modes, shares=shares)

    @property
    def walk_root(self) -> np.ndarray:
        return self.modes[int(np.argmax(self.shares))].walk_root

    def _guards(self) -> tuple[np.ndarray, ...]:
        """Each mode's own, and one that is wide enough for them all."""
        along_axes = len(self.modes) * self.means.shape[1] <= Proposing.most_guarded_axes
        own = (replace(mode, guards_axes=along_axes)._guards() for mode in self.modes)
        weights, means, roots = zip(*own, super()._guards(), strict=True)
        shares = np.append((1 - Proposing.spanning_share) * self.shares, Proposing.spanning_share)
        weights = tuple(share * each for share, each in zip(shares, weights, strict=True))
        return np.concatenate(weights), np.vstack(means), np.concatenate(roots)

    def owners(self, points: np.ndarray) -> np.ndarray:
        """For each point, the mode that is most likely to propose it."""
        pairs = zip(self.shares, self.modes, strict=True)
        return np.argmax([np.log(share) + mode.logpdf(points) for share, mode in pairs], axis=0)


@dataclass(frozen=True)
class BlockProposal:
    """A random walk, `walk_scale * root @ z`, mixed with draws from `mixture`."""

    root: np.ndarray
    walk_scale: float = 1.0
    mixture: Mixture | None = None
    independent_share: float = 0.0
    is_overrelaxed: bool = False  # Warm-up weighs its trials as independent draws, so never there.


def _distances(points: np.ndarray, means: np.ndarray, inverses: np.ndarray) -> np.ndarray:
    white = inverses @ (points.T - means[..., None])
    return np.einsum("kin,kin->kn", white, white)


def n_coefficients(size: int) -> int:
    """Of a quadratic, or of a weighted Gaussian."""
    return (size + 1) * (size + 2) // 2


def effective_size(weights: np.ndarray) -> float:
    shares = weights / weights.sum()
    return float(1 / (shares @ shares))


def gaussian_from_heights(
    points: np.ndarray, log_densities: np.ndarray, current: Mixture, reparam: Reparameterisation
) -> Mixture:
    """The Gaussian whose log density best matches the target's at `points`, within a trust region.

    Each point tells the height of the density, not only that it was visited, so this needs far fewer
    evaluations than a sample covariance does.
    """
    (mean, root), size, (points, slopes) = current.overall(reparam), points.shape[1], reparam(points)
    log_densities, finite = log_densities - slopes.sum(axis=1), np.isfinite(log_densities)
    if finite.sum() < Proposing.fewest_points * n_coefficients(size):
        return Mixture.single(mean, root / 2, reparam)
    white, heights = np.linalg.solve(root, (points[finite] - mean).T).T, log_densities[finite]
    # Points far below the best, or far out, say little of the bulk, yet would dominate least squares.
    drop = np.minimum(np.quantile(heights, Proposing.top) - heights, 1e100)
    weights = 1 / (1 + (np.maximum(drop, 0) / max(2 + size, np.median(drop))) ** 2)
    weights /= 1 + ((white**2).sum(axis=1) / (Proposing.far + 2 * size)) ** 2
    fit = Quadratic.through(white, -drop, weights**2)
    curvatures, axes = np.linalg.eigh(fit.curvature)
    variances = 1 / np.clip(curvatures, Proposing.largest_change**-2, Proposing.largest_change**4)
    step = np.clip(variances * (axes.T @ fit.slope), -Proposing.largest_change, Proposing.largest_change)
    (low, high), axes = reparam.bounds, root @ axes
    move, axes = axes @ step, axes * np.sqrt(variances)
    # Both shrink along their own direction to suit a bounded range, so that they stay on a ridge.
    move /= max(
        1, np.max(np.abs(move) / (Proposing.to_the_edge * np.where(move > 0, high - mean, mean - low)))
    )
    axes /= np.maximum(1, np.max(np.abs(axes) / (Proposing.widest * (high - low))[:, None], axis=0))
    return Mixture.single(mean + move, axes, reparam)


def fit_mixture(
    points: np.ndarray,
    weights: np.ndarray,
    ess: float,
    current: Mixture,
    heights: np.ndarray | None = None,
    reparam: Reparameterisation | None = None,
) -> Mixture:
    """Weighted EM, with as many components as `ess` independent draws can support.

    Given the target's log density at the points, `heights`, later passes lean towards where the fit falls
    short of it, because an independent sampler sticks there.
    """
    (mean, root), size = current.overall(reparam), points.shape[1]
    if reparam:
        points, slopes = reparam(points)
        heights = heights if heights is None else heights - slopes.sum(axis=1)
    kept = weights > Proposing.negligible * weights.mean()
    points, weights, heights = points[kept], weights[kept], heights if heights is None else heights[kept]
    white, weights = np.linalg.solve(root, (points - mean).T).T, weights / weights.sum()
    count = int(
        np.clip(ess / (Proposing.ess_per_coefficient * n_coefficients(size)), 1, Proposing.most_components)
    )

    def fit(shares: np.ndarray, prior: np.ndarray) -> Mixture:
        """The M step. Each covariance is shrunk towards `prior` with the weight of a few draws."""
        masses = shares.sum(axis=1)
        means = shares @ white / masses[:, None]
        centred = white.T - means[..., None]
        scatter = ess * (centred * shares[:, None]) @ centred.transpose(0, 2, 1)
        covariances = (scatter + (size + 1) * prior) / (ess * masses + size + 1)[:, None, None]
        covariances *= 1 + 1e-12 * np.eye(size)  # Points far out along a line would round the prior away.
        return Mixture(masses / masses.sum(), means, np.linalg.cholesky(covariances))

    fitted = fit(weights[None], np.eye(size))
    if count > 1:
        centre, spread = fitted.means[0], fitted.roots[0]
        standard = np.linalg.solve(spread, (white - centre).T).T
        # Start with a component at the centre, and each next one where most weight lies far from the others.
        gaps = [(standard**2).sum(axis=1)]
        for _ in range(count - 1):
            seed = standard[
                np.argmax(weights * np.minimum(np.min(gaps, axis=0), Proposing.farthest_seed * size))
            ]
            gaps.append(((standard - seed) ** 2).sum(axis=1))
        membership = (np.argmin(gaps, axis=0) == np.arange(count)[:, None]) + Proposing.negligible
        leaning = weights
        for done in range(Proposing.em_passes):
            fitted = fit(
                leaning * membership / membership.sum(axis=0), Proposing.shrink_to * spread @ spread.T
            )
            peaks = np.log(fitted.weights) - np.linalg.slogdet(fitted.roots)[1]
            distances = _distances(white, fitted.means, np.linalg.inv(fitted.roots))
            terms = peaks[:, None] - 0.5 * distances
            membership = np.exp(terms - terms.max(axis=0)) + 1e-9
            if heights is not None and done >= Proposing.plain_passes:
                students = peaks[:, None] - (Proposing.degrees / 2 + size) * np.log1p(
                    distances / (Proposing.degrees + size)
                )
                shortfall = heights - np.logaddexp.reduce(students)
                shortfall -= weights @ shortfall
                leaning = weights * np.exp(Proposing.lean * np.clip(shortfall, -2, 2))
                leaning /= leaning.sum()
    return Mixture(fitted.weights, mean + fitted.means @ root.T, root @ fitted.roots, reparam=reparam)

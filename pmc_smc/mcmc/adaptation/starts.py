"""Points from which a climb might reach another mode: draws from the prior, and mirror images."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement, product

import numpy as np

from pmc_smc.mcmc.settings.search import Scattering

type Heights = Callable[[np.ndarray], np.ndarray]  # A log density, at each row of a table of points.


@dataclass(frozen=True)
class Axes:
    """A distribution along each axis through a mode, as a table of its quantiles.

    Half of it is the conditional prior, flattened. The other half is even in the log of the distance from
    the mode, so a vague or improper prior leaves no scale untried. Only the prior's density is needed.
    """

    centre: np.ndarray
    values: np.ndarray  # (coordinate, knot)
    levels: np.ndarray  # (coordinate, knot): the probability below each value.

    @classmethod
    def through(cls, centre: np.ndarray, sds: np.ndarray, is_log: np.ndarray, log_prior: Heights) -> Axes:
        reach = np.where(is_log, Scattering.log_reach, Scattering.plain_reach * (1 + np.abs(centre) + sds))
        coarse, fine = np.linspace(-1, 1, Scattering.knots), np.linspace(-1, 1, Scattering.fine_knots)
        knots, values = (
            centre[:, None] + sds[:, None] * np.sinh(np.arcsinh(reach / sds)[:, None] * grid)
            for grid in (coarse, fine)
        )
        priors = log_prior(along(centre, np.repeat(np.arange(len(centre)), Scattering.knots), knots.ravel()))
        priors = priors.reshape(knots.shape)
        # An improper prior may rise without end, so none counts for more than it does at the mode.
        priors = np.fmax(
            np.minimum(priors - priors[:, Scattering.knots // 2, None], 0), Scattering.deepest_prior
        )
        middles = (fine[1:] + fine[:-1]) / 2
        densities = np.exp(
            Scattering.prior_power * np.array([np.interp(middles, coarse, row) for row in priors])
        )
        halves = (masses.cumsum(axis=1) for masses in (densities * np.diff(values), densities))
        levels = np.zeros(values.shape)
        levels[:, 1:] = sum(half / half[:, -1:] for half in halves) / 2
        return cls(centre, values, levels)

    def quantiles(self, axis: int, levels: np.ndarray) -> np.ndarray:
        return np.interp(levels, self.levels[axis], self.values[axis])

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A Latin hypercube sample."""
        levels = (rng.permutation(count) + rng.random(count) for _ in self.centre)
        return np.column_stack([self.quantiles(axis, own / count) for axis, own in enumerate(levels)])

    def levels_of(self, axis: int, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.values[axis], self.levels[axis])

    def variations(self, point: np.ndarray, held: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """The point with one coordinate drawn afresh, `count` times for each but `held`."""
        size = len(point)
        axes, values = np.tile(np.arange(size), count), self.draws(count, rng).ravel()
        return along(point, axes[axes != held], values[axes != held])

    def level_of_centre(self, axis: int) -> float:
        return self.levels[axis, Scattering.fine_knots // 2]

    def points(self, axis: int, levels: np.ndarray) -> np.ndarray:
        """The centre, with one coordinate at each of these quantiles."""
        return along(self.centre, axis, self.quantiles(axis, levels))


def along(centre: np.ndarray, axes: np.ndarray | int, values: np.ndarray) -> np.ndarray:
    """For each value, the centre with one coordinate set to it."""
    points = np.tile(centre, (len(values), 1))
    points[np.arange(len(values)), axes] = values
    return points


def mirror_images(point: np.ndarray, signed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The point with some of its `signed` coordinates negated, or with two coordinates exchanged.

    Likelihoods are often blind to a sign or a label. An image need not be exact: a climb mends the rest.
    """
    count, order = len(signed), np.arange(len(signed))
    if count <= Scattering.most_signs:
        flips = np.array(list(product((False, True), repeat=count))[1:], bool)
    else:
        flips = np.array([(a <= order) & (order <= b) for a, b in combinations_with_replacement(order, 2)])
    negated = np.tile(point, (len(flips), 1))
    negated[:, signed] *= np.where(flips, -1, 1).reshape(len(flips), count)
    pairs = np.array(list(combinations(range(len(point)), 2)), int).reshape(-1, 2)
    exchanged = np.tile(point, (len(pairs), 1))
    np.put_along_axis(exchanged, pairs, point[pairs[:, ::-1]], axis=1)
    images = np.vstack([negated, exchanged])
    return (
        images
        if len(images) <= Scattering.most_images
        else rng.choice(images, Scattering.most_images, replace=False)
    )

"""Proposals for many groups at once, each with a Gaussian that fits it.

The usual move is preconditioned Crank-Nicolson, with Student t tails. In whitened coordinates,

    u' = rho u + sqrt((1 - rho^2) (nu + |u|^2) / chi^2_(nu + k)) z

leaves the t distribution of nu degrees of freedom invariant. rho = 0 is an independent proposal, and rho near
1 a random walk. A negative rho makes up for the correlation that rejections bring.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logit

from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation
from pmc_smc.mcmc.loop.reparameterisation import EXPIT
from pmc_smc.mcmc.panel.conditionals import Gaussians, natural_scale
from pmc_smc.mcmc.settings.panel import GroupSteps


def _degrees(size: int) -> int:
    return GroupSteps.least_degrees + GroupSteps.degrees_per_parameter * size


def _log_student(white: np.ndarray) -> np.ndarray:
    size = white.shape[-1]
    return -(_degrees(size) + size) / 2 * np.log1p(np.vecdot(white, white) / _degrees(size))


def step(
    old: np.ndarray, gaussians: Gaussians, correlation: float | np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A proposal for each row of `old`, and its log proposal ratio."""
    (count, size), normals = old.shape, rng.standard_normal(old.shape)
    stretches = np.where(rng.random((count, 1)) < GroupSteps.stretched, GroupSteps.stretch, 1)
    white = gaussians.whiten(old) / stretches
    variances = (_degrees(size) + np.vecdot(white, white)) / rng.chisquare(_degrees(size) + size, count)
    is_walk = rng.random(count) < GroupSteps.walks
    walks = rng.uniform(*GroupSteps.walk_lengths, count) / np.sqrt(size)
    lengths = np.where(is_walk, walks, np.sqrt((1 - correlation**2) * variances))
    new = np.where(is_walk, 1, correlation)[:, None] * white + lengths[:, None] * normals
    return gaussians.colour(stretches * new), np.where(is_walk, 0, _log_student(white) - _log_student(new))


@dataclass(frozen=True)
class FittedSteps:
    """A `step` for each group, or for the shared parameters as one, that learns from a chain's states."""

    fit: Gaussians
    reparam: Reparameterisation  # The scale on which they are Gaussian.
    rungs: np.ndarray  # Each group's place in `GroupSteps.correlations`.

    @classmethod
    def on_two_scales(cls, first: Gaussians, rates: np.ndarray) -> tuple[FittedSteps, ...]:
        """A spread near zero has a long tail in logs, and one with no clear bound on its natural scale."""
        steps = []
        for reparam in [Reparameterisation(0 * rates), natural_scale(rates, first.means)][: 1 + rates.any()]:
            means, slopes = reparam(first.means)
            fit = Gaussians.of(means, np.exp(slopes)[..., None] * first.roots)
            steps.append(cls(fit, reparam, np.zeros(len(means), int)))
        return tuple(steps)

    def propose(self, old: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """As `step`. A group whose proposal falls out of range stays, with a ratio of zero."""
        (before, slopes), rates = self.reparam(old), self.reparam.rates
        after, log_ratios = step(before, self.fit, GroupSteps.correlations[self.rungs], rng)
        new = np.where(rates > 0, np.log(after) / rates, np.where(rates == EXPIT, logit(after), after))
        log_ratios += (slopes - self.reparam(new)[1]).sum(axis=1)
        is_inside = np.isfinite(new).all(axis=1)
        return np.where(is_inside[:, None], new, old), np.where(is_inside, log_ratios, -np.inf)

    def refitted(self, states: np.ndarray, ess: float, acceptances: np.ndarray) -> FittedSteps:
        """From `ess` independent draws' worth of states, as (state, group, parameter).

        A fit whose long steps were often accepted changes little.
        """
        (count, _, size), old = states.shape, self.fit
        points = self.reparam(states.reshape(-1, size))[0].reshape(states.shape)
        worths = (1 + GroupSteps.worth * acceptances**2 * (self.rungs == 0)) * size
        shares, centres = (ess / (ess + worths))[:, None, None], points.mean(axis=0)
        rows = [
            np.sqrt(shares / count) * (points - centres).swapaxes(0, 1),
            np.sqrt(1 - shares) * old.roots.mT,
        ]
        means = old.means + shares[..., 0] * (centres - old.means)
        fit = Gaussians.of(means, np.linalg.qr(np.hstack(rows), mode="r").mT)
        rungs = self.rungs + 2 - np.digitize(acceptances, GroupSteps.acceptance_bounds)
        return FittedSteps(fit, self.reparam, np.clip(rungs, 0, len(GroupSteps.correlations) - 1))


@dataclass(frozen=True)
class Leaps:
    """For each group a mixture of Student t's, from which it sometimes draws an independent proposal."""

    means: np.ndarray  # (group, component, parameter)
    roots: np.ndarray
    weights: np.ndarray  # (group, component)
    has_modes: np.ndarray  # (group,): whether it has more than one.

    @cached_property
    def _components(self) -> Gaussians:
        return Gaussians.of(self.means, self.roots)

    def choose(self, rng: np.random.Generator) -> np.ndarray:
        """The groups that leap in this move."""
        shares = np.where(self.has_modes, GroupSteps.leaps_among_modes, GroupSteps.leaps)
        return np.flatnonzero(rng.random(len(shares)) < shares)

    def propose(
        self, groups: np.ndarray, old: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `step`, for these groups."""
        (count, size), weights, components = old.shape, self.weights[groups], self._components[groups]
        picks = np.argmax(np.log(weights) + rng.gumbel(size=weights.shape), axis=1)
        stretches = np.sqrt(_degrees(size) / rng.chisquare(_degrees(size), (count, 1)))
        new = components[np.arange(count), picks].colour(stretches * rng.standard_normal(old.shape))
        terms = _log_student(components.whiten(np.stack([old, new])[:, :, None])) - components.log_volumes
        return new, np.subtract(*np.logaddexp.reduce(np.log(weights) + terms, axis=-1))

"""Fit the groups' own parameters, all at once: a pass over the filters gives every group a height.

Each climbs by Newton's method in a trust region, on the quadratic through a few heights. With the seeds held
these are nearly free of noise.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.mcmc.panel.chain import PanelChain, PanelState
from pmc_smc.mcmc.panel.conditionals import Conditionals, Gaussians, natural_scale
from pmc_smc.mcmc.panel.proposals import Leaps
from pmc_smc.mcmc.settings.panel import OwnClimb


@dataclass
class OwnFitter:
    chain: PanelChain
    rng: np.random.Generator

    @property
    def _own(self) -> np.ndarray:
        return self.chain.position[self.chain.partition.own]

    def _evaluate(self, own: np.ndarray, theta: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each group's log prior and log-likelihood."""
        chain, partition = self.chain, self.chain.partition
        output = chain.target.function(chain.placed(theta, own))
        logliks = partition.totals(chain.logliks(output, chain.seeds), partition.units)
        return chain.log_priors(output)[: len(own)], logliks[: len(own)]

    def _heights(self, own: np.ndarray, theta: np.ndarray | None = None) -> np.ndarray:
        return np.fmax(np.add(*self._evaluate(own, theta)), -np.inf)

    def _climb(self, fits: Gaussians, most_steps: int) -> tuple[Gaussians, np.ndarray]:
        """The Gaussians at the nearest modes, and the heights there."""
        (count, size), tops = fits.means.shape, self._heights(fits.means)
        radii, is_settled = np.full(count, OwnClimb.first_radius), np.zeros(count, bool)
        for _ in range(most_steps):
            heights = np.array([tops, *map(self._heights, fits.design()[1:])])
            new, is_blocked = fits.through(heights, OwnClimb.narrowest), ~np.isfinite(heights).all(axis=0)
            steps = new.means - fits.means
            lengths = np.linalg.norm(np.matvec(new.inverses, steps), axis=1) + 1e-12
            means = fits.means + steps * np.minimum(1, radii / lengths)[:, None]
            # The centre of the bulk may lie a little below the peak.
            is_up = (reached := self._heights(means)) > tops - OwnClimb.settled_move**2 / 2
            radii = np.where(
                is_up, radii * OwnClimb.radius_growth, np.minimum(radii, lengths) / OwnClimb.radius_growth
            )
            roots = (
                new.roots / np.where(is_blocked & (tops > -np.inf), OwnClimb.radius_growth, 1)[:, None, None]
            )
            is_alike = np.abs(new.log_volumes - fits.log_volumes) < OwnClimb.settled_scale * np.sqrt(size)
            is_up &= ~is_settled
            roots = np.where(is_settled[:, None, None], fits.roots, roots)
            fits = Gaussians.of(np.where(is_up[:, None], means, fits.means), roots)
            tops = np.where(is_up, reached, tops)
            is_settled |= is_alike & (lengths < OwnClimb.settled_move * np.sqrt(size)) & ~is_blocked
            if np.mean(is_settled | (tops == -np.inf)) >= OwnClimb.settled_share:
                break
        return fits, tops

    def _nearest_modes(self, most_steps: int) -> tuple[Gaussians, np.ndarray]:
        """From the last fit, or from where the chain is if that is higher."""
        own, (count, size) = self._own, self.chain.partition.own.shape
        fits = self.chain.state.gaussians or Gaussians.of(
            own, np.tile(OwnClimb.first_sd * np.eye(size), (count, 1, 1))
        )
        is_higher = self._heights(own) > self._heights(fits.means) + size
        return self._climb(replace(fits, means=np.where(is_higher[:, None], own, fits.means)), most_steps)

    def _all_modes(self) -> tuple[Gaussians, Leaps]:
        """Each group's largest mode, and leaps to them all. It climbs from mirror images and from draws."""
        first, tops = self._nearest_modes(OwnClimb.most_steps)
        (count, size), wide = first.means.shape, _pooled(first)
        signs = np.unique(np.vstack([-np.ones(size), 1 - 2 * np.eye(size)]), axis=0)
        starts = [Gaussians.of(first.means * sign, first.roots * sign[:, None]) for sign in signs]
        for normals in self.rng.standard_normal((OwnClimb.drawn_starts, count, size)):
            starts.append(replace(first, means=wide.colour(OwnClimb.start_spread * normals)))
        fits, heights = zip(
            (first, tops), *(self._climb(start, OwnClimb.most_steps) for start in starts), strict=True
        )
        found = Gaussians.of(
            np.stack([fit.means for fit in fits], 1), np.stack([fit.roots for fit in fits], 1)
        )
        # A climb that stopped short has a wide Gaussian, so it is height that says which of two is the mode.
        groups, order = np.arange(count)[:, None], np.argsort(-np.transpose(heights), axis=1, kind="stable")
        found, masses = found[groups, order], np.transpose(heights)[groups, order]
        masses += found.log_volumes
        for k in range(1, len(fits)):
            ways = found[:, :k].whiten(found.means[:, k, None]), found[:, k, None].whiten(found.means[:, :k])
            masses[(np.linalg.norm(ways, axis=-1) < OwnClimb.apart).any(axis=(0, 2)), k] = -np.inf
        below = np.nan_to_num(masses.max(axis=1, keepdims=True) - masses, nan=np.inf)
        shares = np.exp(-OwnClimb.share_power * below) * (below < OwnClimb.negligible)
        has_modes = np.count_nonzero(shares, axis=1) > 1
        weights = np.column_stack(
            [shares * has_modes[:, None], OwnClimb.wide_share * shares.sum(axis=1) + 1e-9]
        )
        means = np.hstack([found.means, np.tile(wide.means, (count, 1, 1))])
        roots = np.hstack([found.roots, np.tile(wide.roots, (count, 1, 1, 1))])
        used, weights = weights.any(axis=0), weights / weights.sum(axis=1, keepdims=True)
        leaps = Leaps(means[:, used], roots[:, used], weights[:, used], has_modes)
        return found[groups[:, 0], np.argmin(below, axis=1)], leaps

    def fit(
        self, sds: np.ndarray | float = 0.0, most_steps: int = OwnClimb.most_steps, explores: bool = False
    ) -> None:
        """Fit the groups' Gaussians, and how they vary over these `sds` of theta. Then move the groups."""
        chain = self.chain
        if not chain.partition.own.size:
            return
        reference, leaps = (
            self._all_modes() if explores else (self._nearest_modes(most_steps)[0], chain.panel.leaps)
        )
        theta, rates = chain.theta, chain.target.reparam.rates[chain.partition.shared]
        steps = np.diag(
            np.minimum(OwnClimb.axis_step * sds, np.where(rates, OwnClimb.largest_log_step, np.inf))
        )
        thetas, design = theta + np.vstack([0 * theta, steps, -steps]), reference.design()
        inputs, logliks = slice(1, chain.target.terms.start), [[self._evaluate(own)[1] for own in design]]
        for other in thetas[1:]:
            is_idle = np.array_equal(chain.target.function(chain.placed(other))[inputs], chain.output[inputs])
            logliks.append(logliks[0] if is_idle else [self._evaluate(own, other)[1] for own in design])
        conditionals = Conditionals.interpolating(
            reference, natural_scale(rates, thetas), thetas, np.array(logliks)
        )
        if leaps:  # What would carry a group along in one mode would throw it out of another.
            conditionals = conditionals.holding(leaps.has_modes)
        chain.load(replace(chain.panel, conditionals=conditionals, leaps=leaps))
        self._gather(reference)
        for _ in range(OwnClimb.moves_to_settle):
            chain.move_groups(self.rng)
        if steps.any():
            chain.load(replace(chain.panel, conditionals=conditionals.holding(self._thrown(steps))))

    def _thrown(self, steps: np.ndarray) -> np.ndarray:
        """The groups whose densities change far more if they are carried along with theta than if they stay.

        One whose Gaussian is a poor fit can make more of a move's variance than all the others together.
        """
        chain, count, changes = self.chain, len(self._own), []

        def heights(state: PanelState) -> np.ndarray:
            assert state.gaussians
            logliks = chain.partition.totals(state.logliks, chain.partition.units)
            return (chain.log_priors(state.output) + logliks)[:count] + state.gaussians.log_volumes

        for signs in self.rng.choice([-1.0, 1.0], (OwnClimb.probes, len(steps))):
            chain.move_groups(self.rng)
            before = np.array([heights(chain.state), self._heights(self._own)])
            for theta in chain.theta + np.outer([1, -1], signs @ steps):
                changes.append([heights(chain.carried(theta)), self._heights(self._own, theta)] - before)
        carried, stayed = np.nan_to_num(np.square(changes).mean(axis=0), nan=np.inf)
        return carried > OwnClimb.thrown * (stayed + np.median(carried))

    def _gather(self, fits: Gaussians) -> None:
        """Redraw the groups that lie far outside their Gaussians, and so might be slow to come back."""
        chain, own = self.chain, self._own
        drawn = fits.colour(self.rng.standard_normal(own.shape))
        is_far = np.linalg.norm(fits.whiten(own), axis=1) > OwnClimb.apart + np.sqrt(own.shape[1])
        is_better = is_far & (self._heights(drawn) > self._heights(own) + OwnClimb.negligible / 2)
        output = chain.target.function(position := chain.placed(own=np.where(is_better[:, None], drawn, own)))
        logliks = chain.logliks(output, chain.seeds)
        if np.isfinite(
            (moved := replace(chain.state, position=position, output=output, logliks=logliks)).height
        ):
            chain.take(moved)


def _pooled(fits: Gaussians) -> Gaussians:
    """One Gaussian as wide as all of these together."""
    centre = fits.means.mean(axis=0)
    rows = np.vstack([fits.roots.mT.reshape(-1, len(centre)), fits.means - centre]) / np.sqrt(len(fits.means))
    return Gaussians.of(centre[None], np.linalg.qr(rows, mode="r").T[None])

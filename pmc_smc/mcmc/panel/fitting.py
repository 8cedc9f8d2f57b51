"""Bring a large panel's chain to the posterior, and fit its Gaussians from heights rather than from states.

Both kinds of parameter climb by Newton's method, on quadratics through a few evaluations. With the seeds
held these are nearly free of noise, and one pass over the filters serves every group.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.mcmc.kernel.proposals import Mixture, fit_quadratic, n_coefficients
from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation
from pmc_smc.mcmc.panel.chain import PanelChain
from pmc_smc.mcmc.panel.conditionals import Conditionals, Gaussians
from pmc_smc.mcmc.panel.filter_choice import PanelFilterChooser

_FIRST_SD = 0.3  # Of an own parameter. Newton's steps soon correct it.
_MOST_OWN_STEPS, _FEW_OWN_STEPS = 30, 3
_FIRST_RADIUS, _RADIUS_GROWTH = 3.0, 3.0  # Of a group's trust region, in its sds.
_SETTLED_MOVE, _SETTLED_VOLUME = 1.0, 0.7  # In sds, and in logs, for each parameter.
_SETTLED_SHARE = 0.995  # Of the groups. Noise keeps a few from ever settling.
_AXIS_STEP, _LARGEST_LOG_STEP = 1.5, 1.5  # For interpolating along theta: in sds, and on a transformed scale.
_POINTS_PER_COEFFICIENT = 2.5
_MOST_SHARED_STEPS = 40
_USUAL_STEP, _HEATING = 2.0, (1 / 16, 9.0)  # In tempered sds; and the most that a temperature changes by.
_OWN_MOVES = 2  # After each step, to bring the own parameters into equilibrium.


@dataclass
class PanelFitter:
    chain: PanelChain
    filters: PanelFilterChooser
    rng: np.random.Generator

    @property
    def theta(self) -> np.ndarray:
        return self.chain.position[self.chain.partition.shared]

    def _evaluate(self, own: np.ndarray, theta: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each group's log prior and log-likelihood."""
        chain, partition = self.chain, self.chain.partition
        output = chain.target.function(chain.placed(theta, own))
        logliks = partition.totals(chain.logliks(output, chain.seeds), partition.units)
        return chain.log_priors(output)[: len(own)], logliks[: len(own)]

    def _heights(self, own: np.ndarray) -> np.ndarray:
        return np.fmax(np.add(*self._evaluate(own)), -np.inf)

    def _climb_own(self, most_steps: int) -> Gaussians:
        chain, own = self.chain, self.chain.position[self.chain.partition.own]
        count, size = own.shape
        fits = chain.state.gaussians or Gaussians.of(own, np.tile(_FIRST_SD * np.eye(size), (count, 1, 1)))
        tops, radii = self._heights(fits.means), np.full(count, _FIRST_RADIUS)
        is_higher = (held := self._heights(own)) > tops + size  # The chain has found a better mode.
        fits, tops = (
            replace(fits, means=np.where(is_higher[:, None], own, fits.means)),
            np.where(is_higher, held, tops),
        )
        for _ in range(most_steps):
            heights = np.array([tops, *map(self._heights, fits.design()[1:])])
            new = fits.through(heights)
            steps = new.means - fits.means
            lengths = np.linalg.norm(np.matvec(new.inverses, steps), axis=1) + 1e-12
            means = fits.means + steps * np.minimum(1, radii / lengths)[:, None]
            # The bulk's centre may lie a little below the peak.
            is_up = (reached := self._heights(means)) > tops - _SETTLED_MOVE**2 / 2
            radii = np.where(is_up, radii * _RADIUS_GROWTH, np.minimum(radii, lengths) / _RADIUS_GROWTH)
            is_blocked = ~np.isfinite(heights).all(axis=0)
            roots = new.roots / np.where(is_blocked, _RADIUS_GROWTH, 1)[:, None, None]
            is_settled = (lengths < _SETTLED_MOVE * np.sqrt(size)) & ~is_blocked
            is_settled &= np.abs(new.log_volumes - fits.log_volumes) < _SETTLED_VOLUME * size
            fits = Gaussians.of(np.where(is_up[:, None], means, fits.means), roots)
            tops = np.where(is_up, reached, tops)
            if is_settled.mean() >= _SETTLED_SHARE:
                break
        return fits

    def fit_own(self, sds: np.ndarray | None = None, most_steps: int = _MOST_OWN_STEPS) -> None:
        """Fit the groups' Gaussians, and if theta's `sds` are given how they vary. Then move the groups."""
        chain, theta = self.chain, self.theta
        if not chain.partition.own.size:
            return
        reference = self._climb_own(most_steps)
        rates = chain.target.reparam.rates[chain.partition.shared]
        reparam = Reparameterisation(np.where(rates > 0, 1.0, rates)).usable_at(theta[None])
        steps = np.diag(
            np.minimum(
                _AXIS_STEP * (theta * 0 if sds is None else sds), np.where(rates, _LARGEST_LOG_STEP, np.inf)
            )
        )
        thetas, design = theta + np.vstack([0 * theta, steps, -steps]), reference.design()
        inputs = slice(1, chain.target.terms.start)
        logliks = [centre := [self._evaluate(own)[1] for own in design]]
        for other in thetas[1:]:
            is_idle = np.array_equal(chain.target.function(chain.placed(other))[inputs], chain.output[inputs])
            logliks.append(centre if is_idle else [self._evaluate(own, other)[1] for own in design])
        conditionals = Conditionals.interpolating(reference, reparam, thetas, np.array(logliks))
        chain.load(replace(chain.panel, conditionals=conditionals))
        self._gather(reference)
        for _ in range(_OWN_MOVES):
            chain.move_groups(self.rng)

    def _gather(self, fits: Gaussians) -> None:
        """Redraw the groups that lie far outside their Gaussians, and so might be slow to come back."""
        chain, own = self.chain, self.chain.position[self.chain.partition.own]
        drawn = fits.colour(self.rng.standard_normal(own.shape))
        is_far = np.linalg.norm(fits.whiten(own), axis=1) > _FIRST_RADIUS + np.sqrt(own.shape[1])
        is_better = is_far & (self._heights(drawn) > self._heights(own))
        output = chain.target.function(position := chain.placed(own=np.where(is_better[:, None], drawn, own)))
        moved = replace(
            chain.state, position=position, output=output, logliks=chain.logliks(output, chain.seeds)
        )
        if np.isfinite(moved.height):
            chain.take(moved)

    def climb_shared(self, root: np.ndarray) -> np.ndarray:
        """Climb to theta's mode, and give a square root of its covariance there, starting from `root`.

        The heights are tempered, so that each quadratic spans about as far as the last step went, and rises
        above the noise.
        """
        chain, size, temperature = self.chain, len(root), 1.0
        plain = Reparameterisation(np.zeros(size))
        for _ in range(_MOST_SHARED_STEPS):
            wide = root * np.sqrt(temperature)
            self.fit_own(np.linalg.norm(wide, axis=1), _FEW_OWN_STEPS)
            theta, count = self.theta, int(_POINTS_PER_COEFFICIENT * n_coefficients(size))
            points = theta + self.rng.standard_normal((count, size)) @ wide.T
            noise = max(1.0, np.sqrt(self.filters.noises(points[0]).sum()))
            heights = np.array([chain.carried(point).height for point in points])
            mean, fitted = fit_quadratic(
                points, heights / temperature, Mixture.single(theta, wide), plain
            ).overall()
            newton = chain.carried(mean)
            best = (
                newton if newton.height > heights.max() - noise else chain.carried(points[np.argmax(heights)])
            )
            if best.height > chain.state.height - noise:
                chain.take(best)
            length = np.linalg.norm(np.linalg.solve(fitted, self.theta - theta))
            stretch = np.abs(np.log(np.linalg.svd(np.linalg.solve(wide, fitted), compute_uv=False))).max()
            root, is_cold = fitted / np.sqrt(temperature), temperature < 2 * noise
            if is_cold and length < _SETTLED_MOVE * (1 + np.sqrt(size)) and stretch < _SETTLED_VOLUME:
                break
            temperature = max(noise, temperature * np.clip((length / _USUAL_STEP) ** 4, *_HEATING))
        return root

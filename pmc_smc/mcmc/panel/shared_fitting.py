"""Climb to the mode of a large panel's shared parameters, with the groups' own carried along.

Each step regresses a quadratic on heights around the current point. The heights are tempered, so that it
spans about as far as the last step went, and rises above the noise.
"""

import numpy as np

from pmc_smc.mcmc.kernel.proposals import Mixture, gaussian_from_heights, n_coefficients
from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation
from pmc_smc.mcmc.panel.chain import PanelChain
from pmc_smc.mcmc.panel.filter_choice import seed_noises
from pmc_smc.mcmc.panel.own_fitting import OwnFitter
from pmc_smc.mcmc.settings.panel import OwnClimb, SharedClimb


def climb_shared(chain: PanelChain, root: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Gives a square root of the covariance at the mode, from the guess `root`."""
    size, temperature, plain = len(root), 1.0, Reparameterisation(np.zeros(len(root)))
    usual = OwnClimb.settled_move * (
        1 + np.sqrt(size) / 2
    )  # In sds. Moving the groups shifts the mode so far.
    count = int(SharedClimb.points_per_coefficient * n_coefficients(size)) + SharedClimb.spare_points
    earlier = chain.theta
    for _ in range(SharedClimb.most_steps * bool(size)):
        wide = root * np.sqrt(temperature)
        OwnFitter(chain, rng).fit(np.linalg.norm(wide, axis=1), SharedClimb.own_steps)
        points = (theta := chain.theta) + rng.standard_normal((count, size)) @ wide.T
        noise = max(1.0, np.sqrt(seed_noises(chain, points[0], rng).sum()))
        heights = np.array([chain.carried(point).height for point in points])
        quadratic = gaussian_from_heights(points, heights / temperature, Mixture.single(theta, wide), plain)
        mean, fitted = quadratic.overall()
        if has_failed := (best := chain.carried(mean)).height <= heights.max() - noise:
            best = chain.carried(points[np.argmax(heights)])
        if best.height > chain.state.height - noise:
            chain.take(best)
        axes, stretches, _ = np.linalg.svd(np.linalg.solve(wide, fitted))
        if has_failed:  # The quadratic spans too much to be believed, least of all where it is flat.
            fitted = wide @ axes * np.minimum(stretches, SharedClimb.after_failure)
        moves = np.column_stack([chain.theta - theta, theta - earlier])
        (latest, before), earlier = np.linalg.solve(fitted, moves).T, theta
        length = np.linalg.norm(latest)
        # Where the groups hold theta back, it creeps on by steps that are short but alike.
        has_arrived = length < usual and (latest @ before < 0 or length < SharedClimb.no_move)
        stretch = np.sqrt(np.mean(np.log(stretches) ** 2))
        root, is_cold = fitted / np.sqrt(temperature), temperature < 2 * noise
        if is_cold and has_arrived and not has_failed and stretch < OwnClimb.settled_scale / 2:
            break
        heating = np.clip((length / usual) ** 4, *SharedClimb.heating)
        temperature = max(noise, temperature * (min(heating, 1) if has_failed else heating))
    return root

"""The maximum where filter runs are costly: climb the moment filter, and spend runs on correcting it.

Each round runs the filters at draws from the corrected likelihood, refits the correction, and climbs again.
A Gaussian anchor at the last top keeps the draws and the climb from sliding far along a flat direction,
where the correction is not known. It has no slope once the top stays put.
"""

from functools import partial

import numpy as np

from pmc_smc.mcmc.kernel.shrunk_quadratic import fit_shrunk_quadratic
from pmc_smc.mcmc.screening.climbing import Top, climb
from pmc_smc.mcmc.screening.correction import corrected
from pmc_smc.mcmc.screening.pool import Pool, is_poor_fit
from pmc_smc.mcmc.settings.screening import Correcting, Pooling
from pmc_smc.optimize.finishing import Peak
from pmc_smc.optimize.objective import Objective

_MOST_ROUNDS, _ROUNDS_TO_PROVE = 12, 5
_ENOUGH = 0.5  # The gain of a round. Noise in the correction gives about half of it.
_RADIUS, _POINTS_PER_ENTRY = 0.3, 2  # For the curvature: in sds, and for each entry of a matrix.
_FLATTEST = 1e-2  # A curvature beside the anchored one, which so narrow a design can tell from zero.


def _anchor(centre: np.ndarray, spread: np.ndarray, points: np.ndarray) -> np.ndarray:
    return -0.5 * np.sum(((points - centre) / spread) ** 2, axis=-1)


def corrected_peak(objective: Objective, top: Top, spread: np.ndarray) -> Peak | None:
    """None if the moment filter proves a poor guide."""
    surface, size = objective.moments, len(spread)
    assert surface is not None
    pool, ess = Pool(surface, [top], objective.rng), Pooling.rough_ess_per_coordinate * size
    runs = Correcting.runs + Correcting.runs_per_coordinate * size

    def anchored(point: np.ndarray) -> np.ndarray:
        terms = surface.terms(point)
        terms[0] += pool.anchor(point) + (pool.correction(point, terms) if pool.correction else 0)
        return terms

    noise = objective.noise(top.point) ** 2
    for done in range(_MOST_ROUNDS):
        pool.anchor = partial(_anchor, top.point, spread)
        pool.refine(ess)
        points = pool.points(runs)
        variance = pool.correct(points, np.array([objective.height(point) for point in points]))
        if variance == np.inf:
            return None
        before, top = anchored(top.point).sum(), climb(anchored, top.point, spread)
        # A correction is judged on the next round's runs, and the first few have seen little of the peak.
        is_poor, is_settled = is_poor_fit(variance - noise, size), done > 0 and top.height < before + _ENOUGH
        if is_settled and (not is_poor or done >= _ROUNDS_TO_PROVE):
            break
    if is_poor:
        return None
    white = _RADIUS * objective.rng.standard_normal((_POINTS_PER_ENTRY * (size + 2) ** 2 // 2, size))
    points = top.point + white @ top.root.T
    fit = fit_shrunk_quadratic(white, corrected(points, surface.table(points), pool.correction))
    sizes, directions = np.linalg.eigh(fit.curvature)
    root = top.root @ directions / np.sqrt(np.maximum(sizes, _FLATTEST))
    return Peak(top.point, root, size * variance / (2 * runs), is_settled)

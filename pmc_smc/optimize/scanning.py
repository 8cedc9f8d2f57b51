"""Further starts, at the peaks of a rugged axis such as a period's, which scattered starts would miss."""

import numpy as np

from pmc_smc.mcmc.adaptation.scanning import Scanner
from pmc_smc.mcmc.adaptation.starts import Axes, Heights
from pmc_smc.mcmc.settings.search import Exploring
from pmc_smc.optimize.objective import Objective

_STARTS_ON_AN_AXIS = 4


def scanned_starts(
    objective: Objective, top: np.ndarray, sds: np.ndarray, heights: Heights, cost: float
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each with steps that keep to its peak. `sds` are rough ones, and `cost` a height's nanoseconds."""

    def log_prior(points: np.ndarray) -> np.ndarray:
        return np.array([objective.log_prior(point, jacobian=True) for point in points])

    axes, rng = Axes.through(top, sds, objective.coordinates.is_transformed, log_prior), objective.rng
    scanner = Scanner.within_budget(heights, rng, objective.n_rows, cost)
    starts: list[tuple[np.ndarray, np.ndarray]] = []
    for line in scanner.lines(axes, Exploring.scanned[0], {}):
        if len(line.extremes):
            varied = (axes.variations(point, line.axis, Exploring.variations, rng) for point in line.extremes)
            points = np.vstack([line.peaks, *varied])
            points = points[np.argsort(-heights(points))[:_STARTS_ON_AN_AXIS]]
            starts += zip(points, line.steps(points, sds), strict=True)
    return starts

"""Climb a sum of many rows' log densities, from differences alone.

The rows' scores s give the slope, and their outer products sum(s s') stand for the curvature (Berndt, Hall,
Hall and Hausman 1974). So each step costs one gradient, and is as well scaled as Newton's from the start.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.screening.surface import total
from pmc_smc.mcmc.settings.screening import Scoring

type Terms = Callable[[np.ndarray], np.ndarray]  # At a point: the log prior, then each row's log density.


@dataclass(frozen=True, eq=False)
class Top:
    point: np.ndarray
    height: float
    root: np.ndarray  # Of the inverse of the curvature.

    def holds(self, point: np.ndarray) -> bool:
        distance = np.linalg.norm(np.linalg.solve(self.root, point - self.point))
        return bool(distance < np.sqrt(len(point)) + Scoring.same_top)


def _total(terms: np.ndarray) -> float:
    return float(total(terms))


def _differences(terms: Terms, point: np.ndarray, nudges: np.ndarray) -> np.ndarray:
    """Each term's slope, as (coordinate, term). At the edge of the support it is taken from one side."""
    middle, slopes = terms(point), []
    for nudge, step in zip(nudges, np.diag(nudges), strict=True):
        sides = [sign * (terms(point + sign * step) - middle) / nudge for sign in (1, -1)]
        slopes.append(np.mean([side for side in sides if np.isfinite(side).all()] or [0 * middle], axis=0))
    return np.array(slopes)


def _line_search(
    terms: Terms, point: np.ndarray, height: float, step: np.ndarray
) -> tuple[np.ndarray, float]:
    """A full step is lengthened while that gains, and one that loses is cut until it gains."""
    reached = _total(terms(point + step))
    factor = Scoring.longer if reached > height else Scoring.shorter
    for _ in range(Scoring.most_changes):
        further = _total(terms(point + factor * step))
        if reached > height and not further > reached:
            break
        step, reached = factor * step, further
    return (point + step, reached) if reached > height else (point, height)


@np.errstate(all="ignore")
def climb(terms: Terms, point: np.ndarray, spread: np.ndarray, known: Iterable[Top] = ()) -> Top:
    """The top above `point`, or a `known` one that the climb enters. No sd is taken to exceed `spread`."""
    height, nudges, root = _total(terms(point)), Scoring.first_nudge * spread, np.diag(spread)
    for _ in range(Scoring.most_steps if height > -np.inf else 0):
        slopes = spread[:, None] * _differences(terms, point, nudges)
        scores = slopes[:, 1:] - slopes[:, 1:].mean(axis=1, keepdims=True)
        upper = np.linalg.qr(np.vstack([scores.T, np.eye(len(point))]), mode="r")
        nudges = spread * np.minimum(Scoring.nudge / np.linalg.norm(upper, axis=0), Scoring.widest_nudge)
        root = np.linalg.inv(upper)
        step = root @ (root.T @ slopes.sum(axis=1))
        step, root = spread * step / max(1, np.abs(step).max()), spread[:, None] * root
        before, (point, height) = height, _line_search(terms, point, height, step)
        if entered := [top for top in known if top.holds(point) and top.height > height - Scoring.enough]:
            return entered[0]
        if height < before + Scoring.enough:
            break
    return Top(point, height, root)

"""From scattered starts to the highest peak.

1. Climb the approximation from each start, and judge the tops by the filters.
2. If there is no approximation, or the filters disagree with it, race evolution strategies on the filters.
3. Do the same from the peaks of any rugged axis through the best top.
4. Finish on the filters, with as many particles as precision needs and their cost allows.

Where the filters are costly and the moment filter suits them, it is what the starts climb and the scans
read, and `screening.py` finishes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from pmc_smc.filters.choice import require_count
from pmc_smc.machine.progress import Advance
from pmc_smc.mcmc.adaptation.starts import Heights
from pmc_smc.mcmc.screening.climbing import Top
from pmc_smc.mcmc.screening.climbing import climb as climb_by_scores
from pmc_smc.mcmc.screening.surface import MomentSurface, total
from pmc_smc.optimize.climbing import axis_scales, climb, covariance_root
from pmc_smc.optimize.evolution import Evolution
from pmc_smc.optimize.finishing import Peak, finish
from pmc_smc.optimize.objective import Objective
from pmc_smc.optimize.scanning import scanned_starts
from pmc_smc.optimize.screening import corrected_peak
from pmc_smc.optimize.surface import ObjectiveSurface

type Starts = int | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_WIDEST_LOG_SPREAD = 1.5  # Of starts on a transformed scale, however vague the prior.
_VAGUE = 100.0  # A prior wider than this many times 1 + |initial value| says nothing of the scale.
_NEAREST, _NEAREST_TO_A_TOP = 0.2, 0.01  # Starts lie between this share of the prior's spread and all of it.
_STRANDED = 6.0  # A transformed coordinate that has moved so far is probably at its boundary.
_ATTEMPTS = 40  # To draw a start of positive likelihood.
_PLAIN_WIDTH = 5.0  # Times the prior's spread and the coordinate's own size.
_JUDGING_RUNS, _AUDITING_RUNS = 3, 12
_TRUSTED_GAP, _TRUSTED_GAP_A_COORDINATE = 3.0, 0.25  # Between the approximation and the filters, at its top.
_FIRST_STEP = 0.3  # Of an evolution strategy, in the starts' spread.
_SCANNED_SD = 0.1  # In the starts' spread: a guess, which only spaces a scan's first points.
_HEAT = 3e9  # Nanoseconds by the cost model. After each, the slower half drops out of the race.
_CHEAP_HEIGHT = 2e6  # Nanoseconds. A race begins on the plainest filter if a better one costs more.
_CALLS_IN_A_CLIMB = 50  # Of the approximation, and four more for each coordinate.
_MOST_EVOLVED = 30  # Coordinates. Evolution needs runs in proportion to their square.
_MOST_UPGRADES = 4
_HIDES_A_SLOPE = 3.0  # The leader of a race runs again, on more particles, while its noise has this sd.
_QUIET, _COSTLY_HEIGHT = 0.03, 1.5e7  # An sd that is low enough, and the nanoseconds that it may cost.
_BEARABLE = 2.0  # An sd to be reached at any cost. On London measles a quadratic's misfit is about as large.
_LARGEST_GROWTH = 4  # Of the particles at once, since a large noise is poorly measured.
_SURELY = 3.0  # Standard errors.
N_STAGES = 3
_height = attrgetter("height")


@dataclass(frozen=True)
class Route:
    start: np.ndarray
    top: np.ndarray
    root: np.ndarray | None  # Of a rough covariance. None at a top of the approximation, which gives its own.
    height: float  # By the filters.
    error: float


def require_starts(starts: Starts) -> None:
    if not isinstance(starts, Mapping | Sequence) or isinstance(starts, str):
        require_count(starts, "starts")
    elif not starts or not all(isinstance(one, Mapping) for one in _listed(starts)):
        raise ValueError(f"starts={starts!r} holds no points. Give a count, or a list of dicts of values.")


def _listed(starts: Any) -> Sequence[Mapping[str, Any]]:
    return [starts] if isinstance(starts, Mapping) else starts


class MaximumSearch:
    """`run` it once. `noise` is then the sd of a height at the peak."""

    def __init__(self, objective: Objective) -> None:
        self.objective, own = objective, objective.coordinates
        widest = np.where(own.is_transformed, _WIDEST_LOG_SPREAD, _VAGUE * (1 + np.abs(own.initial)))
        spread = axis_scales(lambda point: objective.log_prior(point, jacobian=True), own.initial, widest)
        self._spread = np.where((spread < widest) | own.is_transformed, spread, 1 + np.abs(own.initial))
        self.trusts_approximation, self.is_screened, self.noise = False, False, 0.0
        self._may_scan = False

    def surface(self, position: np.ndarray) -> ObjectiveSurface:
        plain = _PLAIN_WIDTH * (self._spread + np.abs(position))
        return ObjectiveSurface(
            self.objective, np.where(self.objective.coordinates.is_transformed, 1.0, plain)
        )

    def run(self, starts: Starts, advance: Advance) -> tuple[list[Route], Peak]:
        """Where each start leads, and the highest peak. It advances by `N_STAGES`."""
        objective, own, n_later = self.objective, self.objective.coordinates, 0
        self._may_scan = not isinstance(starts, Mapping | Sequence)
        if isinstance(starts, Mapping | Sequence):
            points = own.positions(_listed(starts))
        else:
            n_later = starts // 2 if objective.cost() < _CHEAP_HEIGHT and not objective.moments else 0
            reaches = np.append(0, np.geomspace(1, _NEAREST, starts - n_later - 1))
            points = np.array([self._draw(own.initial, reach) for reach in reaches])
        if objective.moments and (found := self._screen(objective.moments, points)):
            advance(N_STAGES)
            return found
        routes = self._explore(points)
        advance(1)
        if n_later:
            # A vague prior is far from the data's scale, which the tops have found. The first start's top
            # often has all components of a mixture alike, so that any of them can be parted from the others.
            tops = np.array([routes[0].top, max(routes, key=_height).top])
            tops = np.where(own.is_transformed & (np.abs(tops - own.initial) > _STRANDED), own.initial, tops)
            later = enumerate(np.geomspace(1, _NEAREST_TO_A_TOP, n_later))
            routes += self._explore(np.array([self._draw(tops[i % 2], reach) for i, reach in later]))
        advance(1)
        if (best := max(routes, key=_height)).height == -np.inf:
            raise ValueError(
                f"No start has a positive likelihood. At the first, {objective.explain_failure(points[0])}. "
                "Check the data against the model, or give `starts` nearer to them."
            )
        if found_by_scans := self._scan(best.top, self.surface(best.top).heights, objective.cost()):
            routes += self._explore(*map(np.array, zip(*found_by_scans, strict=True)))
            best = max(routes, key=_height)
        self.trusts_approximation = best.root is None
        peak = self._finish(Peak(best.top, self._root(best)))
        advance(1)
        return routes, peak

    def _scan(self, top: np.ndarray, heights: Heights, cost: float) -> list[tuple[np.ndarray, np.ndarray]]:
        """Nothing if the user has chosen the starts."""
        sds = _SCANNED_SD * self._spread
        return scanned_starts(self.objective, top, sds, heights, cost) if self._may_scan else []

    def _screen(self, surface: MomentSurface, starts: np.ndarray) -> tuple[list[Route], Peak] | None:
        """None if the moment filter proves a poor guide."""
        objective, tops = self.objective, list[Top]()
        for start in starts:
            tops.append(climb_by_scores(surface.terms, start, self._spread, tops))
        if (highest := max(tops, key=_height)).height == -np.inf:
            return None
        for start, _ in self._scan(
            highest.point, lambda points: total(surface.table(points)), surface.cost()
        ):
            tops.append(climb_by_scores(surface.terms, start, self._spread, tops))
            starts, highest = np.vstack([starts, start]), max(tops, key=_height)
        for _ in range(_MOST_UPGRADES):
            before = objective.choices
            objective.choose_roughly(highest.point)
            if objective.choices == before:
                break
        judged = {top: objective.measure(top.point, _JUDGING_RUNS) for top in dict.fromkeys(tops)}
        if not (peak := corrected_peak(objective, max(judged, key=judged.__getitem__), self._spread)):
            return None
        objective.require_valid_draws(peak.position)
        self.is_screened, self.noise = True, objective.noise(peak.position)
        return [
            Route(one, top.point, top.root, *judged[top]) for one, top in zip(starts, tops, strict=True)
        ], peak

    def _draw(self, centre: np.ndarray, reach: float) -> np.ndarray:
        """A point of positive likelihood if one is found, about `reach` times the prior's spread away."""
        for _ in range(_ATTEMPTS):
            point = self.objective.rng.normal(centre, reach * self._spread)
            if self.objective.height(point) > -np.inf:
                break
            reach = _NEAREST ** self.objective.rng.random()
        return point

    def _root(self, route: Route) -> np.ndarray:
        return covariance_root(self.surface(route.top), route.top) if route.root is None else route.root

    def _explore(self, starts: np.ndarray, steps: np.ndarray | None = None) -> list[Route]:
        """`steps` has a root for each start, with which an evolution strategy would begin."""
        objective, roots = self.objective, [np.diag(_FIRST_STEP * self._spread)] * len(starts)
        pairs = zip(starts, roots if steps is None else steps, strict=True)
        routes, frugal = [self._judged(start, start, root) for start, root in pairs], objective.choices
        objective.choose_roughly(likeliest := max(routes, key=_height).top)
        if objective.has_approximation and self._is_worth_climbing(likeliest):
            tops, claims = zip(*(climb(self.surface(start), start) for start in starts), strict=True)
            if max(claims) > -np.inf:
                objective.choose_roughly(likeliest := tops[np.argmax(claims)])
                climbed = [self._judged(start, top, None) for start, top in zip(starts, tops, strict=True)]
                best = max(climbed, key=_height)
                if self._agrees(likeliest) and self._agrees(best.top):
                    return climbed
                # The best top races with the other starts, which the approximation may have misled.
                routes = [one if one is best else start for one, start in zip(climbed, routes, strict=True)]
        objective.choices = frugal if objective.cost() > _CHEAP_HEIGHT else objective.choices
        return self._race(routes)

    def _judged(self, start: np.ndarray, top: np.ndarray, root: np.ndarray | None) -> Route:
        return Route(start, top, root, *self.objective.measure(top, _JUDGING_RUNS))

    def _agrees(self, position: np.ndarray) -> bool:
        """Whether the approximation has about the height that the filters find."""
        gap = self.objective.approximate(position)[0] - self.objective.measure(position, _JUDGING_RUNS)[0]
        return abs(gap) < _TRUSTED_GAP + _TRUSTED_GAP_A_COORDINATE * len(position)

    def _is_worth_climbing(self, position: np.ndarray) -> bool:
        """Even a poor approximation gives good starts, if it takes far less time than a race would."""
        size, agrees = len(position), self._agrees(position)
        cost = (_CALLS_IN_A_CLIMB + 4 * size) * self.objective.approximation_cost()
        return agrees or cost < _HEAT / 4 or size > _MOST_EVOLVED

    def _race(self, routes: list[Route]) -> list[Route]:
        objective = self.objective
        racers = [Evolution(self.surface(route.top), route.top, self._root(route)) for route in routes]
        running = racers
        while moving := [racer for racer in running if not racer.has_stalled]:
            spent, cost = 0.0, objective.cost()
            while moving and spent < _HEAT:
                for racer in moving:
                    racer.advance()
                    spent += racer.brood * cost
                moving = [racer for racer in moving if not racer.has_stalled]
            running = sorted(running, key=lambda racer: -racer.height)[: (len(running) + 1) // 2]
        leader = running[0]
        for _ in range(_MOST_UPGRADES if leader.height > -np.inf else 0):
            objective.choose_roughly(leader.position)
            if objective.noise(leader.position) < _HIDES_A_SLOPE:
                break
            leader.levels.clear()
            while not leader.has_stalled:
                leader.advance()
        pairs = zip(routes, racers, strict=True)
        return [self._judged(route.start, racer.position, racer.root) for route, racer in pairs]

    def _finish(self, peak: Peak) -> Peak:
        """The filters are audited at the top. If others do better there, they finish afresh."""
        objective = self.objective
        for is_audited in (False, True):
            self.noise = self.suit_noise(peak.position)
            peak = finish(self.surface(peak.position), peak, self.noise)
            if is_audited:
                break
            (height, error), choices = objective.measure(peak.position, _AUDITING_RUNS), objective.choices
            # A costly filter is only compared with the others: an audit looks for less than its noise hides.
            is_costly = objective.cost() > 2 * _COSTLY_HEIGHT and self.noise < _HIDES_A_SLOPE
            objective.require_valid_draws(peak.position)
            (objective.choose_roughly if is_costly else objective.choose)(peak.position)
            higher, other_error = objective.measure(peak.position, _AUDITING_RUNS)
            is_same = all(a[0].method == b[0].method for a, b in zip(choices, objective.choices, strict=True))
            if is_same and higher < height + _SURELY * np.hypot(error, other_error) + _QUIET:
                objective.choices = choices
                break
        return peak

    def suit_noise(self, position: np.ndarray) -> float:
        """Set the particles: enough for little noise where they are cheap, and a bearable one anyway."""
        objective = self.objective
        noise = objective.noise(position)
        for _ in range(_MOST_UPGRADES):
            affordable = min((noise / _QUIET) ** 2, _COSTLY_HEIGHT / objective.cost())
            if (factor := max(affordable, min((noise / _BEARABLE) ** 2, _LARGEST_GROWTH))) < 2:
                break
            objective.quieten(factor)
            noise = objective.noise(position)
        return noise

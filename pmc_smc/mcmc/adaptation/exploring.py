"""Find all the modes of one block of coordinates, given one, by climbing from well-chosen starts.

A climb is costly, so a start must first show that it belongs to no known mode: it lies higher than the
nearest one, or the density dips on the straight way there. This is the hill-valley test of niching
optimisers. With one mode hardly a start passes it. Each new mode brings new starts, and more patience.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS, Climb, climb
from pmc_smc.mcmc.adaptation.mode import Mode
from pmc_smc.mcmc.adaptation.scanning import Line, Scanner
from pmc_smc.mcmc.adaptation.stages import Runner, run_through
from pmc_smc.mcmc.adaptation.starts import Axes, mirror_images
from pmc_smc.mcmc.kernel.blocks import ALL_SEEDS, Block, Kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation
from pmc_smc.mcmc.loop.chain_records import Task
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.settings.search import Exploring

_NO_STARTS = np.empty(0)


@dataclass(frozen=True)
class Limits:
    rows: int  # That the filters read.
    windows: int  # Of one climb.
    modes: int  # Once so many are known, only a start that is higher than them all is climbed.
    finer: int = 3  # Times a rugged axis' last points. On five times the rows, a few still fall on each peak.


@dataclass
class Start:
    point: np.ndarray
    height: float
    steps: np.ndarray | None = None  # If not given, the nearest mode's.


@dataclass
class Explorer:
    """Explores one block, with the others held. It lasts through the search, as the rows grow."""

    runner: Runner
    index: int  # Of the block.
    modes: list[Mode] = field(default_factory=list)  # The largest first.
    rugged: list[Line] = field(default_factory=list)  # The latest scans that had many peaks.

    def explore(
        self, climbed: Climb, kernel: Kernel, limits: Limits, starts: np.ndarray = _NO_STARTS
    ) -> None:
        """Find the modes, given a climb to one and any `starts` for others. The chain ends in the largest."""
        block, chain = kernel.blocks[self.index], self.runner.chain
        self._kernel = kernel.alone(replace(block, seeds_refreshed=ALL_SEEDS * bool(block.units)))
        rates = chain.target.reparam.rates[block.coordinates]
        self._reparams = Reparameterisation(rates), Reparameterisation(0 * rates)
        cost = (1 + chain.run_costs[block.units.start : block.units.stop].sum()) * len(kernel.blocks)
        self._affordable = Exploring.effort / cost
        self._scanner = Scanner.within_budget(self._logliks, self.runner.rng, limits.rows, cost)

        earlier, first = self.modes[1:], self._mode(climbed, block)
        self.modes, self._starts, self._patience = [first], list[Start](), float(Exploring.patience)
        self._add_starts(np.array([mode.peak for mode in earlier]), [mode.steps for mode in earlier])
        self._add_starts(starts)
        home, scanned, self._has_left = chain.position[block.coordinates], first, False
        self._scan(
            first, self._look_around(first, int(np.clip(self._affordable, *Exploring.draws))), limits.finer
        )
        self._climb_from_starts(limits)
        while (top := self._highest()).height > scanned.height + self._valley(top):
            # A periodogram has been made already. Another is needless once one of its peaks stands out.
            if self.rugged and top.height > first.height + Exploring.decisive:
                self._scanner.spare = min(self._scanner.spare, Exploring.refined_again)
            self._scan(scanned := top, self._axes(top), finer=0)
            self._climb_from_starts(limits)
        if self._has_left:
            self.jump(home if self.modes[0] is first else self.modes[0].peak)

    def _highest(self) -> Mode:
        return max(self.modes, key=lambda mode: mode.height)

    def _climb_from_starts(self, limits: Limits) -> None:
        while self._patience > 0 and (start := self._next_start()):
            if len(self.modes) >= limits.modes and start.height < self._highest().height:
                break
            is_high = start.height > self._highest().height - Exploring.negligible
            self._has_left = True
            self._patience -= Exploring.high_start if is_high else 1
            self._climb_from(start, limits.windows)

    def jump(self, point: np.ndarray) -> bool:
        return bool(np.isfinite(self._survey(point[None], Task.JUMP).log_densities[0]))

    def _survey(self, points: np.ndarray, task: Task = Task.SURVEY) -> Samples:
        return self.runner.chain.visit(self._kernel, points, task, self.runner.rng)

    def _heights(self, points: np.ndarray) -> np.ndarray:
        """Fresh estimates of the log density at an array of points, of any shape."""
        heights = self._survey(points.reshape(-1, points.shape[-1])).log_densities
        return np.fmax(heights, -np.inf).reshape(points.shape[:-1])

    def _mode(self, climbed: Climb, block: Block) -> Mode:
        peak = climbed.states.points[np.argmax(climbed.states.log_densities), block.coordinates]
        heights = self._heights(np.tile(peak, (Exploring.repeats, 1)))
        finite = heights[np.isfinite(heights)] if np.isfinite(heights).any() else np.array([-1e300])
        noise = max(finite.std(), climbed.noise[self.index if len(climbed.noise) > 1 else 0])
        return self._confined(
            Mode(climbed, block.coordinates, block.proposal.root, peak, finite.mean(), noise)
        )

    def _confined(self, mode: Mode) -> Mode:
        """A climb that hops a valley takes two modes for one wide one. The density an sd away shows it."""
        falls = mode.height - self._heights(mode.peak + np.stack([mode.root.T, -mode.root.T])).max(axis=0)
        is_too_wide = np.isfinite(falls) & (falls > Exploring.steep + self._valley(mode))
        return replace(mode, shrinkage=np.where(is_too_wide, 2 * falls, 1) ** -0.5)

    def _add_starts(
        self, points: np.ndarray, steps: Sequence[np.ndarray] = (), most: int | None = None
    ) -> None:
        """Keep the `most` highest points of those that lie within no known mode."""
        if not len(points):
            return
        heights = self._heights(points)
        is_new = np.isfinite(heights) & ~self._is_known(points, heights)
        for i in np.flatnonzero(is_new)[np.argsort(-heights[is_new])][:most]:
            self._starts.append(Start(points[i], heights[i], steps[i] if len(steps) else None))
        self._untested = True

    def _is_known(self, points: np.ndarray, heights: np.ndarray) -> np.ndarray:
        within = [(m.distances(points) < 1) & (heights < m.height + self._valley(m)) for m in self.modes]
        return np.any(within, axis=0)

    def _valley(self, mode: Mode) -> float:
        return Exploring.valley + Exploring.noise_margin * mode.noise

    def _axes(self, mode: Mode) -> Axes:
        def log_prior(points: np.ndarray) -> np.ndarray:
            return self._survey(points, Task.SURVEY_PRIOR).log_densities

        return Axes.through(mode.peak, mode.sds, self._reparams[0].rates != 0, log_prior)

    def _signed(self, mode: Mode) -> np.ndarray:
        """The coordinates that are not scales, and lie clearly on one side of zero."""
        return np.flatnonzero(
            (self._reparams[0].rates <= 0) & (np.abs(mode.peak) > Exploring.clear_sign * mode.sds)
        )

    def _look_around(self, mode: Mode, draws: int) -> Axes:
        """Add a mode's mirror images to the starts, and draws from the axes through it."""
        axes, rng = self._axes(mode), self.runner.rng
        for points in (mirror_images(mode.peak, self._signed(mode), rng), axes.draws(draws, rng)):
            self._add_starts(points, most=int(Exploring.tested_share * draws))
        return axes

    def _scan(self, mode: Mode, axes: Axes, finer: int) -> None:
        """Add the peaks along each axis. One that was rugged starts with `finer` times its last points."""
        most, count = (
            self._scanner.spare // 2,
            int(np.clip(self._affordable / len(mode.peak), *Exploring.scanned)),
        )
        known = {line.axis: line.respaced(min(finer * len(line.values), most)) for line in self.rugged}
        for axis in self._signed(mode):
            known.setdefault(axis, Exploring.through_zero * mode.peak[axis])
        lines = self._scanner.lines(axes, count, known)
        self.rugged = [line for line in lines if len(line.extremes)] or self.rugged
        for line in lines:
            self._patience += int(np.sqrt(len(line.peaks)))
            self._add_starts(line.peaks, line.steps(line.peaks, mode.sds), Exploring.most_peaks)
            for point in line.extremes:
                varied = axes.variations(point, line.axis, Exploring.variations, self.runner.rng)
                self._add_starts(varied, line.steps(varied, mode.sds), most=1)

    def _logliks(self, points: np.ndarray) -> np.ndarray:
        surveyed = self._survey(points)
        return np.where(np.isfinite(surveyed.log_densities), surveyed.logliks, -np.inf)

    def _nearest(self, points: np.ndarray) -> list[Mode]:
        return [self.modes[i] for i in np.argmin([mode.distances(points) for mode in self.modes], axis=0)]

    def _next_start(self) -> Start | None:
        """The highest start that passes the hill-valley test."""
        if self._untested and self._starts:
            self._starts = self._apart(self._starts, self._reparams[0])
            self._starts.sort(key=lambda start: start.height)
        self._untested = False
        while self._starts:
            start = self._starts.pop()
            # A second test, on another way, catches most that passed by noise or by a ridge's bend.
            start.height = float(self._heights(start.point))
            if self._apart([start], self._reparams[1]):
                return start
        return None

    def _apart(self, starts: list[Start], reparam: Reparameterisation) -> list[Start]:
        """The starts that are higher than the nearest mode, or have a valley on the way there."""
        points, heights = np.array([s.point for s in starts]), np.array([s.height for s in starts])
        nearest = self._nearest(points)
        peaks, tops = np.array([mode.peak for mode in nearest]), np.array([mode.height for mode in nearest])
        margins = np.array([self._valley(mode) for mode in nearest])
        way = self._heights(waypoints := reparam.between(peaks, points, Exploring.on_the_way))
        # A start that has overshot another mode moves back towards it.
        for i in np.flatnonzero(way[1] > np.maximum(way[0] + margins, heights)):
            starts[i].point, starts[i].height = points[i], heights[i] = waypoints[1, i], way[1, i]
        lowest = way.min(axis=0)
        is_apart = (heights > tops + margins) | (lowest < np.minimum(heights, tops) - margins / 2)
        is_apart &= ~self._is_known(points, heights)
        return [start for start, apart in zip(starts, is_apart, strict=True) if apart]

    def _depth(self) -> float:
        """How far below the largest mode's log mass another is negligible."""
        return Exploring.negligible + len(self.modes[0].peak) + Exploring.noise_margin * self.modes[0].noise

    def _is_futile(self, so_far: Climb) -> bool:
        """Whether a climb has reached a known mode, or has stalled far below them all."""
        best = np.argmax(so_far.last.log_densities)
        point, height = so_far.last.points[best, self.modes[0].coordinates], so_far.last.log_densities[best]
        hoped = height + Exploring.hope * max(so_far.rise, 0) + self._depth()
        return hoped < min(mode.height for mode in self.modes) or bool(self._is_known(point, height))

    def _climb(self, start: np.ndarray, kernel: Kernel, most_windows: int) -> Climb:
        """From `start`, to which the chain has jumped."""
        return run_through(climb(self.runner, kernel, most_windows, self._is_futile))

    def _climb_from(self, start: Start, most_windows: int) -> None:
        if not self.jump(start.point):
            return
        # The nearest mode's own axes would mix a coordinate that is far narrower here into all the others.
        (nearest,) = self._nearest(start.point[None])
        steps = np.diag(STEP_IN_SDS * nearest.sds + Exploring.first_step * np.abs(start.point - nearest.peak))
        kernel = self._kernel.with_proposals([BlockProposal(steps if start.steps is None else start.steps)])
        climbed = self._climb(start.point, kernel, most_windows)
        if self._is_futile(climbed):
            return
        mode = self._mode(climbed, climbed.kernel.blocks[0])
        joined = self._joined(mode)
        if any(mode.height < other.height + self._valley(other) for other in joined):
            return
        # A lower mode that is joined to this one had stopped short, unless it is a broad base with more mass.
        kept = [other for other in self.modes if other not in joined or other.log_mass > mode.log_mass]
        self.modes = sorted([*kept, mode], key=lambda each: -each.log_mass)
        self.modes = [each for each in self.modes if each.log_mass > self.modes[0].log_mass - self._depth()]
        if mode in self.modes:
            self._patience += 1 + Exploring.patience
            self._look_around(mode, Exploring.draws[0])

    def _joined(self, mode: Mode) -> list[Mode]:
        """The known modes that no valley parts from this one."""
        near = sorted(self.modes, key=mode.separation)[: Exploring.neighbours]
        peaks, own = np.array([other.peak for other in near]), np.tile(mode.peak, (len(near), 1))
        ways = np.array([reparam.between(peaks, own, Exploring.between_modes) for reparam in self._reparams])
        passes = self._heights(ways).min(axis=1).max(axis=0)
        return [
            other
            for other, height in zip(near, passes, strict=True)
            if height > min(mode.height, other.height) - max(self._valley(mode), self._valley(other))
        ]

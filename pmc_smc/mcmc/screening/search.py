"""Find the modes of the moment filter's posterior: climbs from scattered starts, then the general search."""

from dataclasses import dataclass, field

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS, Climb
from pmc_smc.mcmc.adaptation.exploring import Explorer, Limits
from pmc_smc.mcmc.adaptation.stages import Runner
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.loop.chain_records import Move, Task
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.screening.climbing import Top, climb
from pmc_smc.mcmc.screening.surface import MomentSurface, total
from pmc_smc.mcmc.settings.fitting import Weighing
from pmc_smc.mcmc.settings.screening import Scoring
from pmc_smc.mcmc.settings.search import Searching


def _as_climb(top: Top, kernel: Kernel) -> Climb:
    """It has one state, so its steps make up for the half of a `Mode`'s variance that states would give."""
    state = Samples(np.array([[*top.point, top.height, np.nan, Move.GIVEN]]))
    kernel = kernel.with_proposals([BlockProposal(STEP_IN_SDS * np.sqrt(2) * top.root)])
    return Climb(kernel, state, state, state, np.zeros(1), 0.0)


@dataclass
class _MomentExplorer(Explorer):
    surface: MomentSurface = field(kw_only=True)
    spread: np.ndarray = field(kw_only=True)
    tops: list[Top] = field(kw_only=True)  # Of all climbs so far.

    def _survey(self, points: np.ndarray, task: Task = Task.SURVEY) -> Samples:
        if task == Task.SURVEY_PRIOR:
            return super()._survey(points, task)
        terms = self.surface.table(points)
        return Samples(
            np.column_stack([points, total(terms), total(terms[:, 1:]), [Move.GIVEN] * len(terms)])
        )

    def _climb(self, start: np.ndarray, kernel: Kernel, most_windows: int) -> Climb:
        self.tops.append(climb(self.surface.terms, start, self.spread, self.tops))
        return _as_climb(self.tops[-1], kernel)

    def _depth(self) -> float:
        return max(super()._depth(), Scoring.negligible)


def _prior_spread(runner: Runner, point: np.ndarray) -> np.ndarray:
    """Each coordinate's sd by the prior's curvature, unless that is too vague to give the scale."""
    prior, sizes = runner.chain.target.function, 1 + np.abs(point)
    steps = np.diag(Scoring.first_nudge * sizes)
    bends = np.array([2 * prior(point)[0] - prior(point + s)[0] - prior(point - s)[0] for s in steps])
    spread = steps.diagonal() / np.sqrt(bends)
    return np.where(spread > 0, np.minimum(spread, Scoring.vague * sizes), sizes)


@np.errstate(all="ignore")
def find_tops(runner: Runner, kernel: Kernel, surface: MomentSurface) -> list[Top]:
    """The largest first, or none if the moment filter loses the data from every start."""
    start, tops = runner.chain.position.copy(), list[Top]()
    spread = _prior_spread(runner, start)
    affordable = Scoring.budget / (Scoring.usual_steps * 2 * (len(start) + 1) * surface.cost())
    for reach in np.linspace(0, 1, int(np.clip(affordable, *Scoring.starts))) ** 0.5:
        drawn = runner.rng.normal(start, reach * spread, (Scoring.drawn_for_a_start, len(start)))
        top = climb(surface.terms, drawn[total(surface.table(drawn)).argmax()], spread, tops)
        tops += [top] * (top not in tops and top.height > -np.inf)
    if not tops:
        return []
    highest, *others = sorted(tops, key=lambda top: -top.height)
    explorer = _MomentExplorer(runner, 0, surface=surface, spread=spread, tops=tops)
    climbed = _as_climb(highest, kernel)
    limits = Limits(runner.chain.n_rows, Scoring.most_steps, Searching.most_modes)
    explorer.explore(climbed, climbed.kernel, limits, np.array([top.point for top in others]))
    least = explorer.modes[0].log_mass - Weighing.negligible
    return [
        Top(mode.peak, mode.height, mode.root)
        for rank, mode in enumerate(explorer.modes)
        if rank < Scoring.usual_tops or mode.log_mass > least
    ]

"""Warm-up: find the posterior, choose the filter, fit the proposals, and freeze them.

1. Search along axes, which turn to follow the path, until the log density stops rising.
2. Choose the filter and the particle count, and search on if the noise was hiding a slope.
3. In rounds of growing length, run the chain and refit the proposals.
4. Choose the filter again across the posterior, and once more whenever the chain moves on or struggles.
5. Choose the number of sweeps in a draw.
"""

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.distributions.choice import FITTED_FILTERS, Choice
from pmc_smc.sampling.blocks import ALL_SEEDS, Kernel
from pmc_smc.sampling.chain import Chain, Samples
from pmc_smc.sampling.filter_tuning import Pilot, Trial, first_choice
from pmc_smc.sampling.fitting import HOPELESS_NOISE, Fitter
from pmc_smc.sampling.mixing import autocorrelation_time, has_moved
from pmc_smc.sampling.particle_rule import ParticleRule, fit_rule
from pmc_smc.sampling.proposals import Proposal
from pmc_smc.sampling.starting import find_start
from pmc_smc.sampling.trial_fitting import MOST_REGRESSED, TrialFitter

# A stage yields how many sweeps it would like to run, and is told how many it may before the next draw.
type Stage[Result] = Generator[int, int, Result]

_VISITS_PER_AXIS, _MOST_WINDOWS = 10, 80
_DRAW_OVERHEAD = 1.4e5  # Nanoseconds that PyMC spends on a draw, its set-up included.
# In autocorrelation times. They give about 1,200 and 800 effective draws from PyMC's default 2,000.
_LEAST_THINNING, _LEAST_THINNING_IF_COSTLY, _COSTLY_SWEEP = 0.7, 0.45, 5e6
_MOST_SWEEPS, _MOST_SWEEPS_IN_VAIN = 1_000, 30
_MOST_SEARCHES, _HIDES_A_SLOPE = 6, 2.5
_STICKY_POINTS = 8
_COSTLIEST_RULED, _MOST_RULED, _QUIET = 2e7, 6, 0.05  # Nanoseconds, coordinates, and a variance.
_SHORTEST_PART, _PART_GROWTH = 400, 5
_CORRELATION_MUST_SAVE = 0.7


def first_choices(chain: Chain, rng: np.random.Generator) -> list[Choice]:
    """The twisted filter if it may be safe, which the final pilot decides, and else the robust one."""
    choices = []
    for likelihood in chain.likelihoods:
        estimator = likelihood.estimator
        method, fastest = estimator.spec.methods()[0], estimator.spec.methods()[-1]
        pilot = Pilot(estimator, [likelihood.inputs(chain.output)], rng)
        if fastest.filter == "twisted" and pilot.twisting_may_be_safe():
            method = fastest
        choices += [first_choice(estimator, method)] * estimator.n_series
    return choices


@dataclass
class Warmup:
    chain: Chain
    rng: np.random.Generator
    fits_proposals: bool
    noise: float = 0.0  # The variance that the chosen filters should have in an acceptance ratio.
    sweeps_done: int = 0
    may_twist: bool = True

    def expected_sweeps(self, kernel: Kernel) -> int:
        return 400 * (1 + max(len(block.coordinates) for block in kernel.blocks))

    def plan(self, kernel: Kernel) -> Stage[Kernel]:
        chain = self.chain
        if not self.fits_proposals or not chain.target.size:
            return (yield from self._with_fixed_proposals(kernel))
        kernel = self._search_first_rows(kernel)
        for _ in range(_MOST_SEARCHES):
            kernel, states, trials = yield from self._search(kernel)
            before, hidden = chain.choices, chain.blocks["noise"].max()
            kernel = self._choose_filters(kernel, _spread(states.points[len(states.points) // 2 :], 6), False)
            if hidden < _HIDES_A_SLOPE or chain.choices == before:
                break
        fixed_target = len(kernel.blocks) == 1 and not chain.target.context
        regressed = fixed_target and chain.target.size <= MOST_REGRESSED
        fitter = (
            TrialFitter(chain, kernel, states, trials, self.rng)
            if regressed
            else Fitter(chain, kernel, states)
        )
        piloted = None
        while not fitter.finished:
            states, trials = yield from self._run(fitter.kernel, fitter.round_length())
            fitter.learn(states, trials, self.noise)
            if not fitter.located or not (
                piloted is None or has_moved(piloted, states.points) or fitter.struggles()
            ):
                continue
            piloted, twisted, choices = states.points, self._twisted(), chain.choices
            points = np.concatenate([_spread(states.points, 16), fitter.sticky_points[:_STICKY_POINTS]])
            fitter.kernel = self._choose_filters(fitter.kernel, points, final=True)
            if self._twisted() < twisted:  # What was learnt may be of a posterior with a mode missing.
                self.may_twist = False
                return (
                    yield from self.plan(
                        fitter.kernel.with_block(surrogate=None) if fixed_target else fitter.kernel
                    )
                )
            if any(
                new.n_particles > 2 * old.n_particles for new, old in zip(chain.choices, choices, strict=True)
            ):
                fitter.go_on()
        kernel = fitter.kernel
        if regressed and kernel.blocks[0].seeds_refreshed == ALL_SEEDS:
            points = np.concatenate([_spread(fitter.recent_points(), 12), fitter.sticky_points[:4]])
            kernel = replace(kernel, particle_rule=self._particle_rule(kernel, points))
        chain.load(kernel)
        return self._thinned(kernel, fitter.slowest)

    def _particle_rule(self, kernel: Kernel, points: np.ndarray) -> ParticleRule | None:
        chain, (likelihood, *_), mixture = (
            self.chain,
            self.chain.likelihoods,
            kernel.blocks[0].proposal.mixture,
        )
        is_open = len(chain.units) == 1 and not likelihood.estimator.spec.options.n_particles
        is_quick = chain.run_costs.sum() < _COSTLIEST_RULED and chain.target.size <= _MOST_RULED
        if not (is_open and is_quick and mixture and mixture.chart) or self.noise < _QUIET:
            return None
        inputs = [likelihood.inputs(chain.target.function(point)) for point in points]
        rule = fit_rule(
            Pilot(likelihood.estimator, inputs, self.rng), chain.choices[0], mixture.chart(points)[0]
        )
        chain.reclaim_filters()
        return rule

    def _twisted(self) -> int:
        return sum(choice.method.filter in FITTED_FILTERS for choice in self.chain.choices)

    def _with_fixed_proposals(self, kernel: Kernel) -> Stage[Kernel]:
        for final in (False, False, True):
            states, _ = yield from self._run(kernel, self.expected_sweeps(kernel) // 3)
            kernel = self._choose_filters(
                kernel, _spread(states.points[len(states.points) // 2 :], 12), final
            )
        return self._thinned(kernel, autocorrelation_time(states.points))

    def _run(self, kernel: Kernel, sweeps: int, searching: bool = False) -> Stage[tuple[Samples, Samples]]:
        noise = self.chain.blocks["noise"].copy()
        self.chain.load(kernel, searching)
        self.chain.blocks["noise"] = noise
        parts = []
        while sweeps:
            allowed = min(sweeps, (yield sweeps))
            parts.append(self.chain.observe(allowed, self.rng))
            sweeps, self.sweeps_done = sweeps - allowed, self.sweeps_done + allowed
        states, trials = map(Samples.join, zip(*parts, strict=True))
        return states, trials

    def _search_first_rows(self, kernel: Kernel) -> Kernel:
        """On a long series, search on growing parts of it, where runs are cheap and quiet."""
        chain, parts = self.chain, list[int]()
        n_rows = max(likelihood.estimator.n_rows for likelihood in chain.likelihoods)
        while (n_rows := n_rows // _PART_GROWTH) >= _SHORTEST_PART:
            parts.insert(0, n_rows)
        for n_rows in parts:
            # This ends within one draw, because other step methods must see the whole series.
            with ExitStack() as stack:
                for likelihood in chain.likelihoods:
                    stack.enter_context(likelihood.estimator.first_rows(n_rows))
                chain.reseed(chain.choices, self.rng)
                if np.isfinite(chain.log_density):
                    kernel, states, _ = _run_through(self._search(kernel))
                    chain.position[: chain.target.size] = states.points.mean(axis=0)
            roots = (block.proposal.root / np.sqrt(_PART_GROWTH) for block in kernel.blocks)
            kernel, self.sweeps_done = kernel.with_proposals(list(map(Proposal, roots))), 0
        if parts:
            find_start(chain, chain.choices, self.rng)
        return kernel

    def _search(self, kernel: Kernel) -> Stage[tuple[Kernel, Samples, Samples]]:
        """Gives roots whose columns are steps that the posterior allows, and the last states and trials."""
        length = _VISITS_PER_AXIS * (1 + max(len(block.coordinates) for block in kernel.blocks))
        windows: list[Samples] = []
        trials: list[Samples] = []
        self.chain.blocks["noise"] = 0
        for _ in range(_MOST_WINDOWS):
            states, tried = yield from self._run(kernel, length, searching=True)
            windows, trials = [*windows[-2:], states], [*trials[-1:], tried]
            changes = np.abs(np.log(np.concatenate(self.chain.axis_scales)))
            pairs = zip(kernel.blocks, self.chain.axis_scales, strict=True)
            kernel = kernel.with_proposals(
                [
                    _turned(b.proposal.root * scales, windows[-1].points[:, b.coordinates])
                    for b, scales in pairs
                ]
            )
            levels = [np.median(window.log_densities) for window in windows]
            tolerance = 1 + 0.5 * np.sqrt(self.chain.target.size) + self.chain.blocks["noise"].max()
            if len(levels) == 3 and levels[-1] - levels[0] < tolerance and np.quantile(changes, 0.9) < 3:
                break
        return kernel, Samples.join(windows[-2:]), Samples.join(trials)

    def _choose_filters(self, kernel: Kernel, points: np.ndarray, final: bool) -> Kernel:
        chain, joint = self.chain, len(kernel.blocks) == 1
        context = chain.position[chain.target.size :]
        outputs = [chain.target.function(np.append(point, context)).copy() for point in points]
        outputs = [output for output in outputs if np.isfinite(output[0])] or [chain.output]
        load = len(chain.units) if joint or len(kernel.shared) else 1
        refreshed = None if joint or not len(kernel.shared) else 0
        pilots = [
            Pilot(
                likelihood.estimator, list(map(likelihood.inputs, outputs)), self.rng, load, refreshed, final
            )
            for likelihood in chain.likelihoods
        ]
        current = chain.by_term(chain.choices)
        # With several seeds to a series, a move can keep most of them: correlated PMH.
        if correlated := joint and len(pilots) == 1 and pilots[0].estimator.n_blocks > 1:
            pilots[0] = replace(pilots[0], seeds_refreshed=1)
        trials: list[Trial] = [
            pilot.choose(own, self.may_twist) for pilot, own in zip(pilots, current, strict=True)
        ]
        if correlated:
            limit = trials[0].expense / _CORRELATION_MUST_SAVE
            plain = replace(pilots[0], seeds_refreshed=None).tune(trials[0].choices, give_up_above=limit)
            trials, seeds_refreshed = ([plain], ALL_SEEDS) if plain.expense < limit else (trials, 1)
            kernel = kernel.with_block(seeds_refreshed=seeds_refreshed)
        self.noise = load * float(np.concatenate([trial.variances for trial in trials]).mean())
        find_start(chain, [choice for trial in trials for choice in trial.choices], self.rng)
        return kernel

    def _thinned(self, kernel: Kernel, autocorrelation: float) -> Kernel:
        """Sweeps in a draw: the most effective draws a second, but enough for R-hat to be trusted."""
        most = _MOST_SWEEPS if self.noise <= HOPELESS_NOISE else _MOST_SWEEPS_IN_VAIN
        thinning = _LEAST_THINNING if self.chain.sweep_cost() < _COSTLY_SWEEP else _LEAST_THINNING_IF_COSTLY
        sweeps = np.arange(int(min(np.ceil(thinning * autocorrelation), most)), most + 1)
        costs = (sweeps + self.sweeps_done / 1_000) * self.chain.sweep_cost() + _DRAW_OVERHEAD
        return replace(
            kernel,
            sweeps_per_draw=int(
                sweeps[np.argmax(np.tanh(sweeps * np.arctanh(1 / max(autocorrelation, 1.01))) / costs)]
            ),
        )


def _run_through[Result](stage: Stage[Result]) -> Result:
    try:
        sweeps = next(stage)
        while True:
            sweeps = stage.send(sweeps)
    except StopIteration as finished:
        return finished.value


def _turned(root: np.ndarray, points: np.ndarray) -> Proposal:
    """Axes turned to the principal directions of the last window's path, and stretched where it went far."""
    if len(root) < 2:
        return Proposal(root)
    spreads, directions = np.linalg.eigh(np.cov(np.linalg.solve(root, points.T)))
    return Proposal(root @ directions * np.clip(2 * np.sqrt(np.abs(spreads)), 0.7, 10))


def _spread(points: np.ndarray, count: int) -> np.ndarray:
    """Some typical points, and some from the tails: a chain sticks where the noise is largest."""
    columns = np.unique(np.linspace(0, points.shape[1] - 1, min(count // 5, points.shape[1])).astype(int))
    tails = np.argsort(points[:, columns], axis=0)[[len(points) // 50, -1 - len(points) // 50]].ravel()
    return points[np.append(np.linspace(0, len(points) - 1, count - len(tails)).astype(int), tails)]

"""Warm-up: find the posterior, choose the filter, fit the proposals, and freeze them.

1. Search for the posterior.
2. Choose the filter and the particle count, and search on if the noise was hiding a slope.
3. In rounds of growing length, run the chain and refit the proposals.
4. Choose the filter again across the posterior, and once more whenever the chain moves on or struggles.
5. Let the particle count follow the noise, and choose the number of sweeps in a draw.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.filters.choice import FAST_FILTERS, Choice
from pmc_smc.filters.tuning import Pilot, Trial, first_choice
from pmc_smc.mcmc.adaptation.fitting import HOPELESS_NOISE, Fitter
from pmc_smc.mcmc.adaptation.search import search, search_first_rows
from pmc_smc.mcmc.adaptation.stages import Runner, Stage
from pmc_smc.mcmc.adaptation.trial_fitting import MOST_REGRESSED, TrialFitter
from pmc_smc.mcmc.blocks import ALL_SEEDS, Kernel
from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.mixing import autocorrelation_time, has_moved
from pmc_smc.mcmc.particle_rule import ParticleRule, fit_rule
from pmc_smc.mcmc.starting import find_start

_DRAW_OVERHEAD = 1.4e5  # Nanoseconds that PyMC spends on a draw, its set-up included.
# In autocorrelation times. They give about 1,200 and 800 effective draws from PyMC's default 2,000.
_LEAST_THINNING, _LEAST_THINNING_IF_COSTLY, _COSTLY_SWEEP = 0.7, 0.45, 5e6
_MOST_SWEEPS, _MOST_SWEEPS_IN_VAIN = 1_000, 30
_MOST_SEARCHES, _HIDES_A_SLOPE = 6, 2.5
_STICKY_POINTS = 8
_MOST_PROBED, _PAST_THE_EDGE = 12, 1.0  # Coordinates, and sds.
_COSTLIEST_RULED, _MOST_RULED, _QUIET = 2e7, 6, 0.05  # Nanoseconds, coordinates, and a variance.
_CORRELATION_MUST_SAVE = 0.7


def first_choices(chain: Chain, rng: np.random.Generator) -> list[Choice]:
    """The fitted filter if it may be safe, which the final pilot decides, and else the robust one."""
    choices = []
    for likelihood in chain.likelihoods:
        estimator = likelihood.estimator
        method, fastest = estimator.spec.methods()[0], estimator.spec.methods()[-1]
        pilot = Pilot(estimator, [likelihood.inputs(chain.output)], rng)
        if fastest.filter in ("twisted", "linearised") and pilot.twisting_may_be_safe():
            method = fastest
        choices += [first_choice(estimator, method)] * estimator.n_series
    return choices


@dataclass
class Warmup(Runner):
    fits_proposals: bool = True
    noise: float = 0.0  # The variance that the chosen filters should have in an acceptance ratio.
    may_twist: bool = True
    may_retry: bool = True

    def expected_sweeps(self, kernel: Kernel) -> int:
        return 400 * (1 + max(len(block.coordinates) for block in kernel.blocks))

    def plan(self, kernel: Kernel) -> Stage[Kernel]:
        if not self.fits_proposals or not self.chain.target.size:
            return (yield from self._with_fixed_proposals(kernel))
        fitter = yield from self._find_posterior(search_first_rows(self, kernel))
        if not (yield from self._fit(fitter)):
            self.may_twist = False
            return (yield from self.plan(kernel))
        if fitter.struggles() and self.noise <= HOPELESS_NOISE and self.may_retry:
            self.may_retry = False  # A fit that began far away can go astray. The chain is now nearer.
            return (yield from self.plan(kernel))
        kernel = replace(fitter.kernel, particle_rule=self._particle_rule(fitter))
        self.chain.load(kernel)
        return self._thinned(kernel, fitter.slowest)

    def _find_posterior(self, kernel: Kernel) -> Stage[Fitter]:
        chain = self.chain
        for _ in range(_MOST_SEARCHES):
            kernel, states, trials = yield from search(self, kernel)
            before, hidden = chain.choices, chain.blocks["noise"].max()
            kernel = self._choose_filters(kernel, _spread(states.points[len(states) // 2 :], 6), final=False)
            if hidden < _HIDES_A_SLOPE or chain.choices == before:
                break
        if len(kernel.blocks) == 1 and not chain.target.context and chain.target.size <= MOST_REGRESSED:
            return TrialFitter(chain, kernel, states, trials, self.rng)
        return Fitter(chain, kernel, states)

    def _fit(self, fitter: Fitter) -> Stage[bool]:
        """False if a twisted filter was dropped, so that the fit may lack a mode."""
        piloted = None
        while not fitter.finished:
            states, trials = yield from self.run(fitter.kernel, fitter.round_length())
            fitter.learn(states, trials, self.noise)
            if fitter.located and (
                piloted is None or has_moved(piloted, states.points) or fitter.struggles()
            ):
                piloted, twisted, before = states.points, self._twisted(), self.chain.choices
                points = np.concatenate([_spread(piloted, 16), fitter.sticky_points[:_STICKY_POINTS]])
                fitter.kernel = self._choose_filters(fitter.kernel, points, True, _past_the_edges(piloted))
                if self._twisted() < twisted:
                    return False
                pairs = zip(self.chain.choices, before, strict=True)
                if any(new.n_particles > 2 * old.n_particles for new, old in pairs):
                    fitter.go_on()
        return True

    def _particle_rule(self, fitter: Fitter) -> ParticleRule | None:
        chain, block, likelihood = self.chain, fitter.kernel.blocks[0], self.chain.likelihoods[0]
        chart = block.proposal.mixture and block.proposal.mixture.chart
        is_open = len(chain.units) == 1 and not likelihood.estimator.spec.options.n_particles
        is_quick = chain.run_costs.sum() < _COSTLIEST_RULED and chain.target.size <= _MOST_RULED
        if not (
            chart and is_open and is_quick and block.seeds_refreshed == ALL_SEEDS and self.noise > _QUIET
        ):
            return None
        points = np.concatenate([_spread(fitter.recent_points(), 12), fitter.sticky_points[:4]])
        inputs = [likelihood.inputs(chain.target.function(point)) for point in points]
        rule = fit_rule(Pilot(likelihood.estimator, inputs, self.rng), chain.choices[0], chart(points)[0])
        chain.reclaim_filters()
        return rule

    def _twisted(self) -> int:
        return sum(choice.method.filter in FAST_FILTERS for choice in self.chain.choices)

    def _with_fixed_proposals(self, kernel: Kernel) -> Stage[Kernel]:
        for final in (False, False, True):
            states, _ = yield from self.run(kernel, self.expected_sweeps(kernel) // 3)
            points = states.points[len(states.points) // 2 :]
            kernel = self._choose_filters(kernel, _spread(points, 12), final, _past_the_edges(points))
        return self._thinned(kernel, autocorrelation_time(states.points))

    def _choose_filters(
        self, kernel: Kernel, points: np.ndarray, final: bool, beyond: Iterable[np.ndarray] = ()
    ) -> Kernel:
        chain, joint = self.chain, len(kernel.blocks) == 1
        context = chain.position[chain.target.size :]

        def outputs_at(points: Iterable[np.ndarray]) -> list[np.ndarray]:
            outputs = (chain.target.function(np.append(point, context)).copy() for point in points)
            return [output for output in outputs if np.isfinite(output[0])]

        outputs, outside = outputs_at(points) or [chain.output], outputs_at(beyond)
        prior = np.median([output[0] for output in outputs])
        load = len(chain.units) if joint or len(kernel.shared) else 1
        refreshed = None if joint or not len(kernel.shared) else 0
        pilots = [
            Pilot(
                likelihood.estimator,
                list(map(likelihood.inputs, outputs)),
                self.rng,
                load,
                refreshed,
                final,
                [(likelihood.inputs(output), output[0] - prior) for output in outside],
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


def _some_columns(points: np.ndarray, most: int) -> np.ndarray:
    size = points.shape[1]
    return np.unique(np.linspace(0, size - 1, min(most, size)).astype(int))


def _spread(points: np.ndarray, count: int) -> np.ndarray:
    """Some typical points, and some from the tails: a chain sticks where the noise is largest."""
    columns = _some_columns(points, count // 5)
    tails = np.argsort(points[:, columns], axis=0)[[len(points) // 50, -1 - len(points) // 50]].ravel()
    return points[np.append(np.linspace(0, len(points) - 1, count - len(tails)).astype(int), tails)]


def _past_the_edges(points: np.ndarray) -> np.ndarray:
    """A point past each end of each coordinate's range, with the others moved along their regression."""
    mean = points.mean(axis=0)
    centred, size = points - mean, points.shape[1]
    columns = _some_columns(points, _MOST_PROBED)
    own = centred[:, columns]
    slopes = own.T @ centred / ((own**2).sum(axis=0)[:, None] + 1e-300)
    margin = _PAST_THE_EDGE * own.std(axis=0)
    ends = np.quantile(own, [0.02, 0.98], axis=0) + np.stack([-margin, margin])
    return (mean + ends[..., None] * slopes).reshape(2 * len(columns), size)

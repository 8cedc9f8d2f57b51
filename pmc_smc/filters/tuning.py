"""Choose the filter and the particle count, from measured noise and a model of cost. Never from a clock.

With noise of variance v in the log-likelihood, a good chain needs about exp(2 v^0.65) times as many
iterations as a noiseless one. The count minimises that factor times the cost of an iteration, which puts
the noise's sd near 1 where particles are the cost, and lower where they come cheap.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.filters.audit import REFEREE_COUNTS, Audit
from pmc_smc.filters.choice import FAST_FILTERS, FITTED_FILTERS, Choice, Method
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.safety import looks_log_concave, needs_comparison
from pmc_smc.filters.spec import Inputs
from pmc_smc.machine.particles.job import Noise
from pmc_smc.machine.simd.emit import WIDTH

_LADDER = WIDTH * np.unique(
    np.outer(np.arange(1, 9), 2 ** np.arange(15))
)  # Counts that a seed holds exactly.
_ITERATION_OVERHEAD = 4e4  # Nanoseconds: an iteration's share of what PyMC spends on a draw.
_WORTH_THE_DOUBT = 1.5  # How much faster a filter must be if only a comparison vouches for it.
# Likewise the bootstrap filter, which fails in any tail of small observation noise.
_WORTH_THE_COLLAPSE = 2.5
_CHEAP_RUN = 1e6
_COSTLIEST_RUN = 2e8  # Nanoseconds. Past this the chain is left noisy, and warns.
_LARGEST_GAP = 5.0  # Rare, hopeless runs are simply rejected, so they count no more than this.
_MEASURABLE, _PAST_MEASURING, _LARGEST_GROWTH = 3.0, 6.0, 4
_FEWEST = {"hedged": REFEREE_COUNTS[0]}  # With fewer it would look quiet before it had found every mode.
_FIRST_COUNTS = {"twisted": 16, "adapted": 16, "tilted": 32, "defensive": 32, "linearised": 32} | _FEWEST
CORRELATED_ALLOWANCE = 12.0  # How much noisier than its changes a correlated estimate may be.


def first_choice(estimator: Estimator, method: Method) -> Choice:
    return Choice(method, estimator.spec.options.n_particles or _FIRST_COUNTS.get(method.filter, 64))


def _decay(method: Method) -> float:
    """Variance falls as this power of the particle count."""
    return 1.4 if method.noise is Noise.LATTICE else 1.0


def particles_for(variance: float, n_particles: int, method: Method, target: float = 1.0) -> int:
    """A particle count that would bring a measured variance down to `target`."""
    needed = n_particles * (variance / target) ** (1 / _decay(method))
    return int(_LADDER[min(np.searchsorted(_LADDER, needed), len(_LADDER) - 1)])


@dataclass(frozen=True)
class Trial:
    """A choice for each series, the variance that it should have, and the time to an effective draw."""

    choices: list[Choice]
    variances: np.ndarray
    expense: float
    is_measured: bool = True  # If not, the noise was past measuring, and the expense means little.


@dataclass(frozen=True)
class Pilot:
    """Measures one state-space variable's filters at some points of the posterior.

    `load` is how many series' noises add up in one acceptance ratio, this variable's own included.
    With `seeds_refreshed`, noise is that of the change between two points when only so many seeds are new.
    """

    estimator: Estimator
    points: Sequence[Inputs]
    rng: np.random.Generator
    load: float = 1.0
    seeds_refreshed: int | None = None
    final: bool = True  # If not, the points may still be poor ones, and the count grows only by steps.
    # Points past the chain's reach, each with its log prior less that of a typical point.
    beyond: Sequence[tuple[Inputs, float]] = ()

    def variances(self, choices: list[Choice]) -> np.ndarray:
        """Each series' noise, averaged over the points."""
        shape, gaps, changes = (2, self.estimator.n_series, self.estimator.n_blocks), [], []
        with np.errstate(invalid="ignore"):
            for inputs, other in zip(self.points, [*self.points[1:], self.points[0]], strict=True):
                seeds = self.rng.random(shape)
                here = self.estimator.estimates(inputs, choices, seeds)
                gaps.append(here[0] - here[1])
                if self.seeds_refreshed is not None:
                    renewed = self.rng.permutation(shape[2] - 1)[: self.seeds_refreshed]
                    seeds[..., renewed] = self.rng.random((*shape[:2], len(renewed)))
                    change = self.estimator.estimates(other, choices, seeds) - here
                    changes.append((change[0] - change[1]) / np.sqrt(2))
        # Where particles come cheap, insure against the worst corner of the posterior.
        cost = self.estimator.filter(choices[0].method, self.points[0]).cost(choices[0].n_particles)
        power = 1 + 3 / (1 + cost / _CHEAP_RUN)
        if self.seeds_refreshed is None:
            return _variance(gaps, power)
        # In a panel each series also moves alone, and must bear its whole noise then.
        allowance = CORRELATED_ALLOWANCE if self.seeds_refreshed else self.load
        return np.maximum(_variance(changes, power), _variance(np.divide(gaps, np.sqrt(allowance)), power))

    def tune(self, choices: list[Choice], give_up_above: float = np.inf) -> Trial:
        """The best counts for the method of `choices`, measured again while the answer lies far off."""
        for _ in range(8 if self.final else 1):
            measured = self.variances(choices)
            trial = self.best(choices, measured)
            growth = np.array(
                [new.n_particles / old.n_particles for new, old in zip(trial.choices, choices, strict=True)]
            )
            if trial.expense > give_up_above or np.all(
                (growth <= 1) | ((growth < 2.5) & (measured < _MEASURABLE))
            ):
                break
            choices = trial.choices
        return trial

    def best(self, choices: list[Choice], measured: np.ndarray) -> Trial:
        method, fixed = choices[0].method, self.estimator.spec.options.n_particles
        loaded = self.estimator.filter(method, self.points[0])
        best, variances, expense = [], [], 0.0
        for series, (choice, variance) in enumerate(zip(choices, measured, strict=True)):
            fewest = max(choice.n_particles / 3, _FEWEST.get(method.filter, 0))
            counts = np.array([fixed]) if fixed else _LADDER[fewest <= _LADDER]
            if not (self.final or fixed):
                counts = counts[
                    (counts >= choice.n_particles) & (counts <= _LARGEST_GROWTH * choice.n_particles)
                ]
            costs = loaded.cost(counts, series) + _ITERATION_OVERHEAD / self.estimator.n_series
            expected = variance * (choice.n_particles / counts) ** _decay(method)
            expenses = np.log(costs) + 2 * (self.load * expected) ** 0.65
            pick = np.argmin(expenses[: max(1, np.searchsorted(costs, _COSTLIEST_RUN))])
            best.append(Choice(method, int(counts[pick])))
            variances.append(expected[pick])
            expense += np.exp(min(expenses[pick], 500))
        return Trial(best, np.array(variances), expense, measured.mean() < _PAST_MEASURING)

    def twisting_may_be_safe(self) -> bool:
        points = self.points[:: max(1, len(self.points) - 1)][: 1 + self.final]
        return all(looks_log_concave(self.estimator, inputs, self.rng) for inputs in points)

    def agrees_with_robust(self, choices: list[Choice]) -> bool:
        if not needs_comparison(self.estimator, choices[0].method):
            return True
        return Audit(self.estimator, choices, self.rng).passes(self.points, self.beyond)

    def choose(self, current: list[Choice], may_twist: bool = True) -> Trial:
        """The cheapest safe filter. The costly comparison with a robust filter waits for a `final` pilot."""
        methods = self.estimator.spec.methods()
        plain = [method for method in methods if method.filter not in FITTED_FILTERS]
        # Until the final pilot, a fitted filter that is in use has passed its test.
        trusted = current[0].method not in plain and not self.final
        if not plain or plain == methods or not (trusted or self.twisting_may_be_safe()):
            return self._cheapest(plain or methods, current)
        if may_twist:
            best = self._cheapest(methods, current)
            if not self.final or self.agrees_with_robust(best.choices):
                return best
        return self._cheapest(methods[:-1], current)

    def _cheapest(self, methods: list[Method], current: list[Choice]) -> Trial:
        best = Trial([], np.empty(0), np.inf)
        # The likely winners go first, so that the others can be given up early.
        for method in sorted(methods, key=lambda m: m != current[0].method and m.filter not in FAST_FILTERS):
            # No filter does much better than its own smallest useful run.
            fewest = _FEWEST.get(method.filter, 3 * WIDTH)
            smallest = self.estimator.filter(method, self.points[0]).cost(fewest) * len(current)
            if best.expense > 1.7 * (smallest + _ITERATION_OVERHEAD):
                fresh = [first_choice(self.estimator, method)] * len(current)
                trial = self.tune(current if current[0].method == method else fresh, best.expense)
                if needs_comparison(self.estimator, method):
                    trial = replace(trial, expense=_WORTH_THE_DOUBT * trial.expense)
                if method.filter == "bootstrap" and self.estimator.spec.methods()[0].filter == "defensive":
                    trial = replace(trial, expense=_WORTH_THE_COLLAPSE * trial.expense)
                best = self._better(best, trial)
        return best

    def _better(self, first: Trial, second: Trial) -> Trial:
        """Of two very noisy filters, the quieter is the one whose estimates are usually higher."""

        def level(trial: Trial) -> float:
            runs = [self.estimator.replicate(p, trial.choices, 1, self.rng).sum() for p in self.points[:6]]
            return float(np.median(runs))

        if self.final or first.is_measured or second.is_measured:
            return second if second.expense < first.expense else first
        return second if level(second) > level(first) else first


def _variance(gaps: Sequence[np.ndarray] | np.ndarray, power: float) -> np.ndarray:
    """From a moment of the gaps between two runs. The higher it is, the more the noisiest points count."""
    if_standard = 2**power * math.gamma((power + 1) / 2) / math.sqrt(math.pi)
    return (np.mean(np.fmin(np.abs(gaps), _LARGEST_GAP) ** power, axis=0) / if_standard) ** (2 / power)


def choose_at_point(estimator: Estimator, inputs: Inputs, rng: np.random.Generator) -> list[Choice]:
    """What tuning would choose for each series if the posterior were this one point."""
    spec = estimator.spec
    choices = [first_choice(estimator, spec.methods()[0])] * estimator.n_series
    if spec.options.n_particles and len(spec.methods()) == 1:
        return choices
    pilot = Pilot(estimator, [inputs] * 12, rng, load=estimator.n_series)
    impossible = np.isinf(estimator.replicate(inputs, [spec.choice()] * estimator.n_series, 1, rng)).any()
    return [spec.choice()] * estimator.n_series if impossible else pilot.choose(choices).choices

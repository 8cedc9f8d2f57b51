"""Choose the filter and the particle count, from measured noise and a model of cost. Never from a clock.

With noise of variance v in the log-likelihood, a good chain needs about exp(2 v^0.65) times as many
iterations as a noiseless one. The count minimises that factor times the cost of an iteration, which puts
the noise's sd near 1 where particles are the cost, and lower where they come cheap. The cheapest filter must
then pass an audit. If it fails, it gets more particles or makes way for the next.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from pmc_smc.filters.audit import HARMFUL_AT_A_POINT, Audit
from pmc_smc.filters.catalogue import Shape
from pmc_smc.filters.choice import Choice, Method
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.measure import Gauge, Measurement
from pmc_smc.filters.reach import OutOfReach, outdone, require_near, too_noisy
from pmc_smc.filters.shapes import has_shape
from pmc_smc.filters.spec import UNTUNED_PARTICLES, Inputs
from pmc_smc.machine.particles.job import Noise
from pmc_smc.machine.simd.emit import WIDTH

# Counts that a seed holds exactly.
_LADDER = WIDTH * np.unique(np.outer(np.arange(1, 9), 2 ** np.arange(15)))
_LATTICE_DECAY = 1.4  # Its variance falls as this power of the count.
_ITERATION_OVERHEAD = 4e4  # Nanoseconds: an iteration's share of what PyMC spends on a draw.
_COSTLIEST_RUN = 2e8  # Nanoseconds. A chain of such runs takes some 15 minutes.
_STEERING_MUST_SAVE = 1.2  # For the risk that the audit has missed something.
_NEVER_BEATEN = 1.7  # The expense of a filter's best case, over the cost of its smallest useful run.

# Variances of the log-likelihood estimate.
_MEASURABLE = 3.0  # Below this, a count can be worked out without measuring again.
_LARGEST_TRUSTED = 12.0  # Above this, noise says only that many more particles are needed.
_HOPELESS = 8.0  # No chain of a sensible length mixes.
_BEYOND_REPAIR = 1.0  # A shortfall in log-likelihood, of a filter that can have no more particles.
_GROSS = 20.0  # A shortfall that the few doublings left after the last resort will not close.

_MOST_ROUNDS, _SETTLED_GROWTH = 8, 2.5  # Of measuring, which ends once the count grows by less than this.
_LARGEST_CUT, _ROUGH_GROWTH = 3, 4  # Of a count, in one round.
_GROWTHS_AFTER_AUDIT = (2, 4)  # For a small shortfall, and for a large one.
_GLANCE, _BENEFIT_OF_DOUBT = (
    5,
    0.5,
)  # A rival is dropped after so many points if its log expense is this far off.
_TRIAL_COUNT, _CLEARLY_HIGHER = 64, 2.0  # To pick a referee: particles, and a gap in log-likelihood.
_POINTS_AT_A_POINT = 16
_LAST_RESORT = 16_384  # Particles, before a likelihood is taken to be zero or out of reach.


def first_choice(estimator: Estimator, method: Method) -> Choice:
    return Choice(method, estimator.spec.n_particles or method.kind.first_count)


def _decay(method: Method) -> float:
    return _LATTICE_DECAY if method.noise is Noise.LATTICE else 1.0


def particles_for(variance: float, n_particles: int, method: Method, target: float = 1.0) -> int:
    """A particle count that would bring a measured variance down to `target`."""
    needed = n_particles * (variance / target) ** (1 / _decay(method))
    return int(_LADDER[min(np.searchsorted(_LADDER, needed), len(_LADDER) - 1)])


@dataclass(frozen=True)
class Trial:
    """A choice for each series, the variance that it should have, and the log time to an effective draw."""

    choices: list[Choice]
    variances: np.ndarray
    log_expense: float
    measured: Measurement
    is_settled: bool  # If not, the counts lie so far from those measured that they need measuring too.
    is_capped: bool  # Some series has all the particles that it may.
    missed_before: float = 0.0  # The most log-likelihood that the filters which failed the audit had missed.


@dataclass(frozen=True)
class Pilot:
    """Chooses one state-space variable's filter at the points of a `gauge`."""

    gauge: Gauge
    final: bool = True  # If not, the points may be poor ones: counts grow by steps, and nothing is audited.
    beyond: Sequence[tuple[Inputs, float]] = ()  # See `Audit.shortfall`.
    # What audits have found, for later pilots: the fewest particles for a filter, or infinity for none.
    fewest: dict[str, float] = field(default_factory=dict)
    most: float = np.inf  # Particles, besides the limit on a run's cost.
    proposal_cost: float = 0.0  # Nanoseconds. The dearer a proposal, the less noise it should meet.

    @property
    def estimator(self) -> Estimator:
        return self.gauge.estimator

    @property
    def overhead(self) -> float:
        return _ITERATION_OVERHEAD + self.proposal_cost

    def suitable(self, methods: Sequence[Method]) -> list[Method]:
        """Those of `methods` that no audit has ruled out, and whose fit suits the observation density."""
        left = [method for method in methods if self.fewest.get(method.filter) != np.inf]
        if all(method.kind.fits for method in left):  # The user has named it.
            return left
        points = self.gauge.points[:: max(1, len(self.gauge.points) - 1)][: 1 + self.final]
        askers = {method.kind.fits: method.filter for method in left if method.kind.fits}
        for shape in (shape for shape in Shape if shape in askers):  # Each implies those after it.
            if all(
                has_shape(self.estimator, shape, askers[shape], inputs, self.gauge.rng) for inputs in points
            ):
                break
            left = [method for method in left if method.kind.fits is not shape]
        return left

    def choose(self, current: list[Choice], methods: Sequence[Method] | None = None) -> Trial:
        """The cheapest sound filter among `methods`, by default all. Raises `OutOfReach` if none is."""
        methods = self.suitable(methods or self.estimator.spec.methods())
        is_open, worst = not self.estimator.spec.n_particles, 0.0
        while True:
            best = self._cheapest(methods, current)
            method = best.choices[0].method
            others = [other for other in methods if other.filter != method.filter]
            if not self.final or not (is_open or (others and method != methods[0])):
                return replace(best, missed_before=worst)
            if is_open and best.is_capped and self.gauge.load * best.variances.mean() > _HOPELESS:
                raise self._out_of_reach(best)
            missed = self.shortfall(best.choices)
            is_lost = missed > _GROSS and best.choices[0].n_particles >= _LAST_RESORT
            may_grow = is_open and not best.is_capped and not is_lost
            # More particles seldom cure a steered filter, so it gets them once, and for a slight fault only.
            is_astray = method.kind.is_steered and (
                missed >= HARMFUL_AT_A_POINT or method.filter in self.fewest
            )
            worst = max(worst, missed)
            if missed and others and method != methods[0] and (is_astray or not may_grow):
                self.fewest[method.filter], methods = np.inf, others
            elif missed and may_grow:
                growth = _GROWTHS_AFTER_AUDIT[missed > _BEYOND_REPAIR / 2 or method.kind.is_steered]
                self.fewest[method.filter] = growth * min(c.n_particles for c in best.choices)
                current = self._rated(best.measured).choices
            elif missed > _BEYOND_REPAIR:
                referee = self._referee(method)
                is_ruled_out = referee.filter not in {each.filter for each in self.estimator.spec.methods()}
                raise outdone(best.choices, referee, missed) if is_ruled_out else self._out_of_reach(best)
            else:
                if is_open and not method.kind.is_steered:
                    require_near(self.estimator, self.gauge.points[0], best.choices, self.gauge.rng)
                return replace(best, missed_before=worst)

    def shortfall(self, choices: list[Choice]) -> float:
        """How much more log-likelihood a robust filter of many particles finds, if it finds any."""
        return Audit(self.gauge, choices, self._referee(choices[0].method)).shortfall(self.beyond)

    def _referee(self, method: Method) -> Method:
        """The quietest that may serve, unless a more robust one is clearly higher."""
        best, *others = self.estimator.spec.referees(bool(method.kind.fits))

        @cache
        def heights(referee: Method) -> np.ndarray:
            return self.gauge.measure([Choice(referee, _TRIAL_COUNT)] * self.estimator.n_series, 2).heights

        for other in others:
            best = other if np.all(heights(other) > heights(best) + _CLEARLY_HIGHER, axis=0).any() else best
        return best

    def _out_of_reach(self, failed: Trial) -> OutOfReach:
        series = int(np.argmax(failed.variances))
        referee = self._referee(failed.choices[series].method)
        choice = Choice(
            referee, min(int(self._counts(referee, series)[-1]), failed.choices[series].n_particles)
        )
        return too_noisy(self.estimator, self.gauge.points[0], choice, series, failed.choices, self.gauge.rng)

    def _cheapest(self, methods: list[Method], current: list[Choice]) -> Trial:
        trials: dict[Method, Trial] = {}

        def log_expense(trial: Trial) -> float:
            kind = trial.choices[0].method.kind
            is_plain_rival = not kind.fits and kind is not methods[0].kind
            margin = methods[0].kind.preference if is_plain_rival else _STEERING_MUST_SAVE**kind.is_steered
            return trial.log_expense + np.log(margin)

        # The likely winners go first, so that the others can be given up early.
        for method in sorted(
            methods, key=lambda m: (m != current[0].method, m != methods[-1] or not m.kind.fits)
        ):
            leader = min(trials.values(), key=log_expense, default=None)
            smallest = self.gauge.cost(Choice(method, max(method.kind.fewest, 3 * WIDTH))) * len(current)
            # Only a steered filter is surely audited by another, so any other must face the most robust here.
            if (
                leader is None
                or log_expense(leader) > np.log(_NEVER_BEATEN * (smallest + self.overhead))
                or (method == methods[0] and not leader.choices[0].method.kind.is_steered)
            ):
                fresh = [first_choice(self.estimator, method)] * len(current)
                limit = np.inf if leader is None else log_expense(leader)
                trials[method] = self.tune(current if current[0].method == method else fresh, limit)
                if leader and (matched := self._on_equal_terms(trials[method], leader)):
                    trials[method] = self.tune(matched, limit)
        for _ in range(_MOST_ROUNDS):  # A later filter may have raised the floor under an earlier one.
            trials = {method: self._rated(trial.measured) for method, trial in trials.items()}
            best = min(trials.values(), key=log_expense)
            if best.is_settled or not self.final:
                break
            trials[best.choices[0].method] = self._rated(self.gauge.measure(best.choices))
        return best

    def _on_equal_terms(self, rival: Trial, leader: Trial) -> list[Choice]:
        """Counts for a rival that had too few particles to be judged, beside a leader that had many."""
        tried, budget = rival.measured.choices, self.gauge.cost(leader.measured.choices[0])
        method, ladder = tried[0].method, self._counts(tried[0].method, 0)
        costs = self.estimator.filter(method, self.gauge.points[0]).cost(ladder, 0)
        count = int(ladder[costs <= budget].max(initial=0))
        is_unfair = (
            rival.measured.spread.mean() > _MEASURABLE and count >= _ROUGH_GROWTH * tried[0].n_particles
        )
        return [Choice(method, count)] * len(tried) * bool(is_unfair and method.kind.fits)

    def tune(self, choices: list[Choice], give_up_above: float = np.inf) -> Trial:
        """The best counts for the method of `choices`, measured again while the answer lies far off."""
        if give_up_above < np.inf and len(self.gauge.points) > 2 * _GLANCE:
            glance = self._rated(self.gauge.measure(choices, _GLANCE))
            if glance.log_expense > give_up_above + _BENEFIT_OF_DOUBT:
                return glance
        for _ in range(_MOST_ROUNDS if self.final else 1):
            trial = self._rated(self.gauge.measure(choices))
            if trial.is_settled or trial.log_expense > give_up_above:
                break
            choices = trial.choices
        return trial

    def _counts(self, method: Method, series: int) -> np.ndarray:
        if fixed := self.estimator.spec.n_particles:
            return np.array([fixed])
        costs = self.estimator.filter(method, self.gauge.points[0]).cost(_LADDER, series)
        return _LADDER[: max(1, np.count_nonzero((costs < _COSTLIEST_RUN) & (self.most >= _LADDER)))]

    def _rated(self, measured: Measurement) -> Trial:
        method, noises = (
            measured.choices[0].method,
            np.maximum(measured.spread, self.gauge.shortfall(measured)),
        )
        loaded = self.estimator.filter(method, self.gauge.points[0])
        fewest = max(method.kind.fewest, self.fewest.get(method.filter, 0))
        choices, variances, expenses, is_settled, is_capped = [], [], [], True, False
        for series, (old, noise) in enumerate(zip(measured.choices, noises, strict=True)):
            ladder, before = self._counts(method, series), old.n_particles
            least = max(before / _LARGEST_CUT if self.final else before, fewest)
            counts = ladder[min(least, ladder[-1]) <= ladder]
            counts = counts if self.final else counts[counts <= max(counts[0], _ROUGH_GROWTH * before)]
            costs = loaded.cost(counts, series) + self.overhead / self.estimator.n_series
            shares = (before / counts) ** _decay(method)
            options = np.log(costs) + 2 * (self.gauge.load * min(noise, _LARGEST_TRUSTED) * shares) ** 0.65
            pick = int(np.argmin(options))
            choices.append(Choice(method, count := int(counts[pick])))
            variances.append(noise * shares[pick])
            # A filter far below the floor needs exponentially many more particles to reach it.
            expenses.append(options[pick] + max(0, noise - _LARGEST_TRUSTED) / 2)
            is_settled &= count <= before or (count < _SETTLED_GROWTH * before and noise < _MEASURABLE)
            is_capped |= count == ladder[-1]
        log_expense = float(np.logaddexp.reduce(expenses))
        return Trial(choices, np.array(variances), log_expense, measured, is_settled, is_capped)


def pilot_at_point(estimator: Estimator, inputs: Inputs, rng: np.random.Generator, load: float) -> Pilot:
    return Pilot(Gauge(estimator, [inputs] * _POINTS_AT_A_POINT, rng, load))


def choose_once(pilot: Pilot, methods: Sequence[Method]) -> list[Choice]:
    """For each series, the pilot's choice among `methods`, where no chain has run before.

    Raises `OutOfReach` if a few rows defeat every filter. Noise that builds up over many is plain to see.
    """
    estimator, inputs, fixed = (
        pilot.estimator,
        pilot.gauge.points[0],
        pilot.estimator.spec.n_particles,
    )
    if fixed and len(methods) == 1:
        return [Choice(methods[0], fixed)] * estimator.n_series
    for count, method in itertools.product((None, _LAST_RESORT), reversed(methods)):
        first = [Choice(method, fixed or count or method.kind.first_count)] * estimator.n_series
        if np.isfinite(estimator.replicate(inputs, first, 1, pilot.gauge.rng)).all():
            break
    else:  # The data may be impossible, and then -inf is the right estimate.
        return [Choice(methods[0], fixed or UNTUNED_PARTICLES)] * estimator.n_series
    try:
        return pilot.choose(first, methods).choices
    except OutOfReach as error:
        if error.is_local:
            raise
        return error.best


def choose_at_point(estimator: Estimator, inputs: Inputs, rng: np.random.Generator) -> list[Choice]:
    """What tuning would choose for each series if the posterior were this one point."""
    return choose_once(pilot_at_point(estimator, inputs, rng, estimator.n_series), estimator.spec.methods())

"""What is maximised: the log-likelihood of all the model's data, with the log prior if that is asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import explicit_graph_inputs

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.measure import Gauge
from pmc_smc.filters.simulation.strays import require_no_strays
from pmc_smc.filters.spec import Inputs
from pmc_smc.filters.tuning import Pilot, choose_once, first_choice, particles_for
from pmc_smc.mcmc.approximate import ApproximateTarget
from pmc_smc.mcmc.screening.surface import MomentSurface, is_worth_screening
from pmc_smc.mcmc.target import Target
from pmc_smc.model.graphs import as_tensor, evaluate_once
from pmc_smc.optimize.coordinates import Coordinates
from pmc_smc.variables.terms import find_terms

_CALL_COST = 1e5  # Nanoseconds that Python adds to a height.
_CALLS_INTERPRETED = 5_000  # Of a PyTensor graph. They take about as long as compiling it.
_REPEATS = 12  # Runs that measure the noise.
_FAILING = 25.0  # The variance ascribed to a filter that sometimes loses every particle.
_ROUGH_POINTS, _FINAL_POINTS = 4, 8  # At which a pilot measures the filters.


class _Bounded(MomentSurface):
    """Within the prior's support, which the target may not know."""

    def __init__(self, target: Target, log_prior: Callable[[np.ndarray], float]) -> None:
        super().__init__(target)
        self._log_prior = log_prior

    def table(self, points: np.ndarray) -> np.ndarray:
        return super().table(points) + [[0 if self._log_prior(p) > -np.inf else -np.inf] for p in points]


class Objective:
    """Heights at positions in `coordinates`, by the filters last chosen. With none they are exact."""

    def __init__(self, model: pm.Model | None, prior: bool, rng: np.random.Generator) -> None:
        series = find_terms(model)
        model, self.n_rows = series[0].model, max(term.observed.shape[1] for term in series)
        self.coordinates, self.rng, self.with_prior = (own := Coordinates(model)), rng, prior
        # A Jacobian would make the maximum depend on the transforms.
        wanted = [*model.observed_RVs, *model.potentials, *(own.rvs if prior else [])]
        terms = [as_tensor(term).sum() for term in model.logp(wanted, jacobian=False, sum=False)]
        fixed = [term for term in terms if not list(explicit_graph_inputs(term))]
        self._constant = sum(float(evaluate_once(term)) for term in fixed)
        self._target = Target(model, own.values, own.initial_point, terms)
        self._priors = own.function([pt.as_tensor(model.logp(own.rvs, jacobian=j)) for j in (False, True)])
        self._likelihoods = self._target.likelihoods
        self._target.function.calls_interpreted = _CALLS_INTERPRETED
        self._load = sum(likelihood.estimator.n_series for likelihood in self._likelihoods)
        self.choices = [
            [first_choice(own.estimator, own.estimator.spec.methods()[0])] * own.estimator.n_series
            for own in self._likelihoods
        ]
        self._runs = 1  # That are averaged in a height.

    def log_prior(self, position: np.ndarray, jacobian: bool = False) -> float:
        return float(np.fmax(self._priors(position)[int(jacobian)], -np.inf))

    @cached_property
    def has_approximation(self) -> bool:
        return self._target.has_gradient

    @cached_property
    def moments(self) -> MomentSurface | None:
        """Heights by the moment filter, where the particle filters are costly."""
        return _Bounded(self._target, self.log_prior) if is_worth_screening(self._target) else None

    @cached_property
    def _approximate(self) -> ApproximateTarget:
        for function in filter(None, (self._target.pullback, self._target.exact)):
            function.calls_interpreted = _CALLS_INTERPRETED
        return ApproximateTarget(self._target, self.coordinates.initial)

    def approximate(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """A height and its gradient, with each particle filter replaced by Laplace's approximation."""
        if self.log_prior(position) > -np.inf:
            height, gradient = self._approximate(position)
            if np.isfinite(height) and np.isfinite(gradient).all():
                return height + self._constant, gradient
        return -np.inf, np.zeros(len(position))

    def approximation_cost(self) -> float:
        """Rough nanoseconds for the latest call."""
        return self._approximate.cost

    def _inputs(self, position: np.ndarray) -> list[Inputs]:
        output = self._target.function(position)
        return [likelihood.inputs(output) for likelihood in self._likelihoods]

    def _parts(self, position: np.ndarray, runs: int) -> tuple[float, np.ndarray]:
        """The terms that need no particles, and the filters' estimates as (run, series)."""
        estimates = [np.empty((runs, 0))]
        if not (
            self.log_prior(position) > -np.inf and np.isfinite((output := self._target.function(position))[0])
        ):
            return -np.inf, estimates[0]
        for own, choices in zip(self._likelihoods, self.choices, strict=True) if runs else ():
            estimates.append(own.estimator.replicate(own.inputs(output), choices, runs, self.rng))
        return output[0] + self._constant, np.fmax(np.hstack(estimates), -np.inf)

    def height(self, position: np.ndarray) -> float:
        known, estimates = self._parts(position, self._runs)
        return known + float(np.sum(np.logaddexp.reduce(estimates) - np.log(self._runs)))

    def noise(self, position: np.ndarray) -> float:
        """The sd of a height."""
        _, estimates = self._parts(position, _REPEATS)
        variances = (estimates - estimates[0]).var(axis=0, ddof=1)  # Equal runs give exactly zero.
        return float(np.sqrt(np.nan_to_num(variances, nan=_FAILING).sum() / self._runs))

    def measure(self, position: np.ndarray, repeats: int) -> tuple[float, float]:
        """A height from many runs, averaged as likelihoods, which are unbiased, and its standard error."""
        known, estimates = self._parts(position, runs := repeats * self._runs)
        if not np.isfinite(height := known + (highest := estimates.max(axis=0)).sum()):
            return -np.inf, 0.0
        ratios = np.exp(estimates - highest)
        variances = ratios.var(axis=0, ddof=1) / ratios.mean(axis=0) ** 2 / runs
        return float(height + np.log(ratios.mean(axis=0)).sum()), float(np.sqrt(variances.sum()))

    def cost(self) -> float:
        """Rough nanoseconds for a height."""
        return _CALL_COST + self._runs * sum(
            own.estimator.filter(choice.method, own.fixed).cost(choice.n_particles, series)
            for own, choices in zip(self._likelihoods, self.choices, strict=True)
            for series, choice in enumerate(choices)
        )

    def _gauges(self, position: np.ndarray, count: int) -> list[Gauge]:
        pairs = zip(self._likelihoods, self._inputs(position), strict=True)
        return [Gauge(own.estimator, [inputs] * count, self.rng, self._load) for own, inputs in pairs]

    def choose_roughly(self, position: np.ndarray) -> None:
        """Better filters, or a few times the particles, at a point that may still be a poor one."""
        if self._parts(position, 0)[0] > -np.inf:
            pairs = zip(self._gauges(position, _ROUGH_POINTS), self.choices, strict=True)
            self.choices = [Pilot(gauge, final=False).choose(choices).choices for gauge, choices in pairs]

    def choose(self, position: np.ndarray) -> None:
        """Filters that pass their audit here."""
        gauges = self._gauges(position, _FINAL_POINTS)
        self.choices = [choose_once(Pilot(gauge), gauge.estimator.spec.methods()) for gauge in gauges]

    def require_valid_draws(self, position: np.ndarray) -> None:
        for own, inputs in zip(self._likelihoods, self._inputs(position), strict=True):
            require_no_strays(own.estimator.spec, own.estimator.data, [inputs])

    def quieten(self, factor: float) -> None:
        """Divide the noise's variance by about `factor`, with more particles or, if fixed, more runs."""
        if any(own.estimator.spec.n_particles for own in self._likelihoods):
            self._runs = int(np.ceil(self._runs * factor))
            return
        self.choices = [
            [Choice(one.method, particles_for(factor, one.n_particles, one.method)) for one in choices]
            for choices in self.choices
        ]

    @contextmanager
    def trying_filters(self) -> Iterator[None]:
        """Choices that are made within this are undone."""
        before = self.choices, self._runs
        yield
        self.choices, self._runs = before

    def explain_failure(self, position: np.ndarray) -> str:
        if self._parts(position, 0)[0] == -np.inf:
            return "the data have no density there, or a parameter is invalid"
        for own, inputs, choices in zip(self._likelihoods, self._inputs(position), self.choices, strict=True):
            seeds = self.rng.random((own.estimator.n_series, own.estimator.n_blocks))
            for series, loaded in enumerate(own.estimator.loaded(inputs, seeds, choices)):
                if not loaded.run(series) > -np.inf:
                    return own.estimator.explain_failure(loaded, series)
        return "the filters fail in most runs"

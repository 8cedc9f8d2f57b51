"""A target with Laplace's approximation in place of each particle filter: deterministic, with a gradient."""

import numpy as np

from pmc_smc.filters.estimator import CONVERGED, has_exact_gradient
from pmc_smc.machine.particles.laplace_solver import LaplaceSolver
from pmc_smc.mcmc.target import Likelihood, Target
from pmc_smc.symbolic.expr import Source

_PYTHON_COST = 2.5e4  # Nanoseconds for the prior, the pullback and the calls between them.
_EXACT_RUNS = 4  # An exact gradient costs about as much as this many runs of its filter.


def _run_cost(likelihood: Likelihood) -> float:
    estimator = likelihood.estimator
    return estimator.n_series * estimator.filter(estimator.spec.methods()[0], likelihood.fixed).cost(1)


class _Term:
    """One likelihood's solver, and the place in the target's output of each input that varies."""

    def __init__(self, likelihood: Likelihood, output: np.ndarray, tolerance: float) -> None:
        self._varying = likelihood.covariates.stop > likelihood.covariates.start
        by = (Source.PARAMETER, Source.COVARIATE)[: 1 + self._varying]
        self.solver, self._for_values = (
            likelihood.estimator.approximation(likelihood.inputs(output), each, tolerance)
            for each in (by, ())
        )
        places = likelihood.inputs(np.arange(len(output), dtype=float))
        self._parameters = places.parameters.astype(np.intp)
        self._covariates = (places.covariates if self._varying else np.empty(0)).astype(np.intp, order="C")
        self._places = np.append(self._parameters, self._covariates)

    def run(self, output: np.ndarray, solver: LaplaceSolver) -> None:
        solver.parameters[:] = output[self._parameters]
        if self._varying:
            solver.covariates[:] = output[self._covariates]
        solver.run()

    def slopes(self, output: np.ndarray) -> np.ndarray:
        """Of the approximate log-likelihood, by each output."""
        self.run(output, self.solver)
        return np.bincount(self._places, self.solver.slopes, len(output))

    def value(self, output: np.ndarray) -> float:
        self.run(output, self._for_values)
        return float(self._for_values.logliks.sum())


class ApproximateTarget:
    """The approximate log posterior as a function of a position, laid out as by `Target.flatten`.

    Only if `target.has_gradient`. It reads the rows that the estimators read when it was made, to the
    `tolerance` of the latest one made. With `prior_weight=0` it is the filters' log-likelihood alone.
    A likelihood that has an exact gradient is used as it is, on all its rows.
    """

    def __init__(
        self, target: Target, position: np.ndarray, tolerance: float = CONVERGED, prior_weight: float = 1.0
    ) -> None:
        self._function, self._pullback = target.function, target.pullback
        self._prior_weight, output = prior_weight, target.function(position)
        kinds = [(own, has_exact_gradient(own.estimator.spec)) for own in target.likelihoods]
        self._terms = [_Term(own, output, tolerance) for own, is_exact in kinds if not is_exact]
        self._exact, self._position, self._output = target.exact, position.copy(), output
        self._exact_cost = _EXACT_RUNS * sum(_run_cost(own) for own, is_exact in kinds if is_exact)

    def anchor(self) -> None:
        """Start each later search for the path from the one where the latest gradient was taken."""
        for term in self._terms:
            term.solver.anchor()

    def gradient(self, position: np.ndarray) -> np.ndarray:
        """By the moved coordinates. `log_density` then gives the value."""
        self._output = output = self._function(position)
        weights = np.zeros(len(output))
        for term in self._terms:
            weights += term.slopes(output)
        weights[0] = self._prior_weight
        gradient = self._pullback(np.concatenate([position, weights]))
        if self._exact:
            self._position = position.copy()
            gradient += self._exact[1](np.append(position, 1.0))
        return gradient

    def _exact_loglik(self, position: np.ndarray) -> float:
        return float(self._exact[0](position)[0]) if self._exact else 0.0

    @property
    def loglik(self) -> float:
        """Where the latest gradient was taken."""
        return sum((float(t.solver.logliks.sum()) for t in self._terms), self._exact_loglik(self._position))

    @property
    def log_density(self) -> float:
        """Where the latest gradient was taken. It is -inf outside the prior's support."""
        prior = self._output[0]
        return self._prior_weight * prior + self.loglik if abs(prior) < np.inf else -np.inf

    def parts(self, position: np.ndarray, with_filters: bool = True) -> tuple[float, float]:
        """The log prior and the log-likelihood, with no gradient. The second is 0 if not `with_filters`."""
        output = self._function(position)
        if not abs(output[0]) < np.inf:
            return -np.inf, 0.0
        if not with_filters:
            return output[0], 0.0
        return output[0], sum((term.value(output) for term in self._terms), self._exact_loglik(position))

    @property
    def cost(self) -> float:
        """Rough nanoseconds for the latest gradient."""
        return _PYTHON_COST + self._exact_cost + sum(term.solver.cost for term in self._terms)

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        gradient = self.gradient(position)
        return self.log_density, gradient

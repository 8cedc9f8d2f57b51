"""A target with Laplace's approximation in place of each particle filter: deterministic, with a gradient."""

import numpy as np

from pmc_smc.filters.estimator import CONVERGED
from pmc_smc.mcmc.target import Likelihood, Target
from pmc_smc.symbolic.expr import Source


class _Term:
    """One likelihood's solver, and the place in the target's output of each input that varies."""

    def __init__(self, likelihood: Likelihood, output: np.ndarray, tolerance: float) -> None:
        self._varying = likelihood.covariates.stop > likelihood.covariates.start
        by = (Source.PARAMETER, Source.COVARIATE)[: 1 + self._varying]
        self.solver = likelihood.estimator.approximation(likelihood.inputs(output), by, tolerance)
        places = likelihood.inputs(np.arange(len(output), dtype=float))
        self._parameters = places.parameters.astype(np.intp)
        self._covariates = (places.covariates if self._varying else np.empty(0)).astype(np.intp, order="C")
        self._places = np.append(self._parameters, self._covariates)

    def run(self, output: np.ndarray) -> np.ndarray:
        """Gives the slope of the approximate log-likelihood by each output."""
        solver = self.solver
        solver.parameters[:] = output[self._parameters]
        if self._varying:
            solver.covariates[:] = output[self._covariates]
        solver.run()
        return np.bincount(self._places, solver.slopes, len(output))


class ApproximateTarget:
    """The approximate log posterior as a function of a position, laid out as by `Target.flatten`.

    Only if `target.has_gradient`. It reads the rows that the estimators read when it was made, to the
    `tolerance` of the latest one made. With `prior_weight=0` it is the filters' log-likelihood alone.
    """

    def __init__(
        self, target: Target, position: np.ndarray, tolerance: float = CONVERGED, prior_weight: float = 1.0
    ) -> None:
        self._function, self._pullback = target.function, target.pullback
        self._prior_weight, output = prior_weight, target.function(position)
        self._terms = [_Term(likelihood, output, tolerance) for likelihood in target.likelihoods]
        self._output = output
        self.calls = 0

    def gradient(self, position: np.ndarray) -> np.ndarray:
        """By the moved coordinates. `log_density` then gives the value."""
        self._output = output = self._function(position)
        self.calls += 1
        first, *others = self._terms
        weights = first.run(output)
        for term in others:
            weights += term.run(output)
        weights[0] = self._prior_weight
        return self._pullback(np.concatenate([position, weights]))

    @property
    def loglik(self) -> float:
        """Where the latest gradient was taken."""
        return sum(float(term.solver.logliks.sum()) for term in self._terms)

    @property
    def log_density(self) -> float:
        """Where the latest gradient was taken. It is -inf outside the prior's support."""
        prior = self._output[0]
        return self._prior_weight * prior + self.loglik if abs(prior) < np.inf else -np.inf

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        gradient = self.gradient(position)
        return self.log_density, gradient

"""A target with Laplace's approximation in place of each particle filter: deterministic, with a gradient."""

from collections.abc import Sequence

import numpy as np

from pmc_smc.filters.estimator import CONVERGED, has_exact_gradient
from pmc_smc.machine.jit import native
from pmc_smc.machine.memory import Records, fenced
from pmc_smc.machine.particles.laplace_solver import LaplaceSolver
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE
from pmc_smc.mcmc.loop.approximating import EVALUATION, TERM, evaluate
from pmc_smc.mcmc.target import Likelihood, Target
from pmc_smc.symbolic.expr import Source

_PYTHON_COST, _PYTENSOR_COST = (
    1.2e4,
    8e3,
)  # Nanoseconds: for a gradient's calls, and for an uncompiled function.
_EXACT_RUNS = 4  # An exact gradient costs about as much as this many runs of its filter.


def _run_cost(likelihood: Likelihood) -> float:
    estimator = likelihood.estimator
    return estimator.n_series * estimator.filter(estimator.spec.methods()[0], likelihood.fixed).cost(1)


def _addresses(array: np.ndarray) -> np.ndarray:
    """Of each entry."""
    return (array.ctypes.data + np.tensordot(array.strides, np.indices(array.shape), 1)).ravel()


def _solvers(
    likelihoods: Sequence[Likelihood], output: np.ndarray, tolerance: float, with_slopes: bool
) -> tuple[list[LaplaceSolver], Records]:
    """Each likelihood's solver, and the records that tie its inputs which vary to the target's output."""
    solvers, terms = [], Records(TERM, len(likelihoods))
    for index, likelihood in enumerate(likelihoods):
        count = 1 + (likelihood.covariates.stop > likelihood.covariates.start)
        by = (Source.PARAMETER, Source.COVARIATE)[: count * with_slopes]
        solvers.append(solver := likelihood.estimator.approximation(likelihood.inputs(output), by, tolerance))
        numbered = likelihood.inputs(np.arange(len(output), dtype=float))
        places = np.concatenate((numbered.parameters, numbered.covariates)[:count], axis=None).astype(
            np.int64
        )
        slots = np.concatenate([_addresses(each) for each in (solver.parameters, solver.covariates)[:count]])
        terms.store(
            index, places=places, slots=slots, n_inputs=len(slots), slopes=solver.slopes, **solver.call
        )
    return solvers, terms


class ApproximateTarget:
    """The approximate log posterior as a function of a position, laid out as by `Target.flatten`.

    Only if `target.has_gradient`. It reads the rows that the estimators read when it was made, to the
    `tolerance` of the latest one made. With `prior_weight=0` it is the filters' log-likelihood alone.
    A likelihood that has an exact gradient is used as it is, on all its rows.
    """

    def __init__(
        self, target: Target, position: np.ndarray, tolerance: float = CONVERGED, prior_weight: float = 1.0
    ) -> None:
        function, pullback = self._function, self._pullback = target.function, target.pullback
        self._exact, self._prior_weight = target.exact, prior_weight
        self._output, self._gradient = fenced(function(position).copy()), fenced(np.zeros(target.size))
        self._argument = fenced(np.concatenate([position, np.full(len(self._output), prior_weight)]))
        self._position, weights = np.split(self._argument, [len(position)])
        kinds = [(own, has_exact_gradient(own.estimator.spec)) for own in target.likelihoods]
        smooth = [own for own, is_exact in kinds if not is_exact]

        def evaluation(with_slopes: bool) -> tuple[list[LaplaceSolver], Records]:
            solvers, terms = _solvers(smooth, self._output, tolerance, with_slopes)
            record = Records(EVALUATION)
            record.store(
                function=function.address, function_frame=function.frame(self._argument, self._output)
            )
            record.store(output=self._output, n_outputs=len(self._output), terms=terms, n_terms=len(solvers))
            return solvers, record

        (self._solvers, record), (self._for_values, plain) = evaluation(True), evaluation(False)
        record.store(pullback=pullback.address, pullback_frame=pullback.frame(self._argument, self._gradient))
        record.store(weights=weights)
        self._records, self._evaluate = (record, plain), native(evaluate, CALL_SIGNATURE).ctypes
        self._with_slopes, self._plain = (each.table.ctypes.data for each in self._records)
        self._fixed_cost = _PYTHON_COST + sum(min(f.cost, _PYTENSOR_COST) for f in (function, pullback))
        self._fixed_cost += _EXACT_RUNS * sum(_run_cost(own) for own, is_exact in kinds if is_exact)

    def anchor(self) -> None:
        """Start each later search for the path from the one where the latest gradient was taken."""
        for solver in self._solvers:
            solver.anchor()

    def _run(self, record: int, position: np.ndarray, with_filters: bool = True) -> None:
        self._position[:] = position
        if not self._function.address:
            self._output[:] = self._function(position)
        self._evaluate(record, with_filters, 0)

    def _loglik(self, solvers: list[LaplaceSolver]) -> float:
        exact = float(self._exact[0](self._position)[0]) if self._exact else 0.0
        return sum((sum(solver.logliks.tolist()) for solver in solvers), exact)

    def gradient(self, position: np.ndarray) -> np.ndarray:
        """By the moved coordinates. `loglik` and `log_density` then give the values there."""
        self._run(self._with_slopes, position)
        gradient = self._gradient.copy() if self._pullback.address else self._pullback(self._argument)
        return gradient + self._exact[1](np.append(position, 1.0)) if self._exact else gradient

    @property
    def loglik(self) -> float:
        return self._loglik(self._solvers)

    @property
    def log_density(self) -> float:
        """It is -inf outside the prior's support."""
        prior = float(self._output[0])
        return self._prior_weight * prior + self.loglik if abs(prior) < np.inf else -np.inf

    def parts(self, position: np.ndarray, with_filters: bool = True) -> tuple[float, float]:
        """The log prior and the log-likelihood, with no gradient. The second is 0 if not `with_filters`."""
        self._run(self._plain, position, with_filters)
        if not abs(prior := float(self._output[0])) < np.inf:
            return -np.inf, 0.0
        return prior, self._loglik(self._for_values) if with_filters else 0.0

    @property
    def cost(self) -> float:
        """Rough nanoseconds for the latest gradient."""
        return self._fixed_cost + sum(solver.cost for solver in self._solvers)

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        gradient = self.gradient(position)
        return self.log_density, gradient

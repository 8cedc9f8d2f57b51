"""A target with Laplace's approximation in place of each particle filter: deterministic, with a gradient."""

from collections.abc import Sequence

import numpy as np

from pmc_smc.filters.estimator import CONVERGED, has_exact_gradient
from pmc_smc.machine.callbacks import NO_CALL, call_table, holding_gil
from pmc_smc.machine.memory import Records, fenced
from pmc_smc.machine.particles.laplace_solver import LaplaceSolver
from pmc_smc.mcmc.loop.approximating import EVALUATION, TERM, Depth, evaluate
from pmc_smc.mcmc.target import Likelihood, Target
from pmc_smc.symbolic.expr import Source

_PYTENSOR_COST = 8e3  # Nanoseconds for a function that could not be compiled.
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
        terms.store(index, places=places, slots=slots, n_inputs=len(slots), **solver.call)
        terms.store(index, slopes=solver.slopes, logliks=_addresses(solver.logliks))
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
        function, pullback, recursion = target.function, target.pullback, target.exact
        output, self._gradient = fenced(function(position).copy()), fenced(np.zeros(target.size))
        argument = fenced(np.concatenate([position, np.full(len(output), prior_weight)]))
        self.position, weights = np.split(argument, [len(position)])  # Where `evaluate` is to work.
        exact = fenced(np.zeros(1 + target.size))
        self._calls = [function.bound(self.position, output), pullback.bound(argument, self._gradient)]
        self._calls += [recursion.bound(self.position, exact) if recursion else NO_CALL]
        kinds = [(own, has_exact_gradient(own.estimator.spec)) for own in target.likelihoods]
        smooth = [own for own, is_exact in kinds if not is_exact]
        self._solvers, with_slopes = _solvers(smooth, output, tolerance, with_slopes=True)
        self._for_values, terms = _solvers(smooth, output, tolerance, with_slopes=False)

        self.records = records = Records(EVALUATION)
        records.store(size=target.size, n_outputs=len(output), n_terms=len(smooth), prior_weight=prior_weight)
        records.store(output=output, weights=weights, gradient=self._gradient, exact=exact)
        records.store(calls=call_table(self._calls), terms=terms, terms_with_slopes=with_slopes)
        self._record, self._address = records.table[0], records.table.ctypes.data
        self._evaluate = holding_gil(evaluate)
        self._fixed_cost = sum(f.cost if f.address else _PYTENSOR_COST for f in (function, pullback))
        self._fixed_cost += _EXACT_RUNS * sum(_run_cost(own) for own, is_exact in kinds if is_exact)

    def anchor(self) -> None:
        """Start each later search for the path from the one where the latest gradient was taken."""
        for solver in self._solvers:
            solver.anchor()

    def _run(self, position: np.ndarray, depth: Depth) -> None:
        self.position[:] = position
        self._evaluate(self._address, depth, 0)

    def gradient(self, position: np.ndarray) -> np.ndarray:
        """By the moved coordinates. `loglik` and `log_density` then give the values there."""
        self._run(position, Depth.GRADIENT)
        return self._gradient.copy()

    @property
    def loglik(self) -> float:
        return float(self._record["loglik"])

    @property
    def log_density(self) -> float:
        """It is -inf outside the prior's support."""
        return float(self._record["log_density"])

    def parts(self, position: np.ndarray, with_filters: bool = True) -> tuple[float, float]:
        """The log prior and the log-likelihood, with no gradient. The second is 0 if not `with_filters`."""
        self._run(position, Depth.LIKELIHOOD if with_filters else Depth.PRIOR)
        return float(self._record["log_prior"]), self.loglik

    @property
    def cost(self) -> float:
        """Rough nanoseconds for the latest gradient."""
        return self._fixed_cost + sum(solver.cost for solver in self._solvers)

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        gradient = self.gradient(position)
        return self.log_density, gradient

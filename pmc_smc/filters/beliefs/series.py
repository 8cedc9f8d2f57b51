"""Likelihoods and paths of whole series: by an exact belief's kernels, or else by particles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pmc_smc.filters.beliefs.exact import Arrays, ExactBelief
from pmc_smc.filters.beliefs.systems import Systems
from pmc_smc.filters.choice import Choice
from pmc_smc.filters.conditional import ConditionalPaths, choose_for_paths, last_states
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.simulation.strays import require_no_strays
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.filters.tuning import choose_at_point

type Smoothing = Callable[[Batch], Callable[[int, np.random.Generator], Iterator[np.ndarray]]]
"""Given a batch, and then one of its draws and a generator: each series' path, with the steps first."""


@dataclass(frozen=True)
class Batch:
    """The inputs of several draws."""

    parameters: np.ndarray  # (draw, series, column)
    covariates: np.ndarray  # (draw, series, column, step)
    times: np.ndarray

    def inputs(self, draw: int) -> Inputs:
        return Inputs(self.parameters[draw], self.covariates[draw], self.times)


def particle_spec(spec: Spec) -> Spec:
    """The same with particles, if its filter is exact."""
    if what := spec.description.exact_only:
        raise ValueError(f"No particle filter can take {what}.")
    options = spec.options if spec.has_seed else replace(spec.options, filter="auto")
    return replace(spec, options=options).with_particles()


def replicate_loglik(
    estimator: Estimator, inputs: Inputs, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Independent estimates of the log-likelihood of all the series."""
    require_no_strays(estimator.spec, estimator.data, [inputs])
    if isinstance(belief := estimator.spec.belief, ExactBelief):
        systems = Systems(belief, estimator.data, inputs.parameters[None], inputs.covariates[None])
        return np.full(count, systems.logliks(draw=0).sum())
    return estimator.replicate(inputs, choose_at_point(estimator, inputs, rng), count, rng).sum(axis=1)


def choose_smoothing(
    spec: Spec, observed: np.ndarray, points: Iterator[Inputs], rng: np.random.Generator
) -> Callable[[np.ndarray], Smoothing]:
    """Exact paths if the model has them, else conditional SMC that is tuned at `points`.

    The result can be sent to another process, and there takes the times.
    """
    if spec.derived.exact:
        return partial(_exact_smoothing, spec, observed)
    return partial(
        _conditional_smoothing, spec, observed, choose_for_paths(spec, observed, list(points), rng)
    )


def shared_last_states(
    spec: Spec, observed: np.ndarray, inputs: Inputs, count: int, rng: np.random.Generator
) -> np.ndarray | None:
    """As `last_states`. None too where the paths are exact, since those are cheap one by one."""
    return None if spec.derived.exact else last_states(spec, observed, inputs, count, rng)


def _exact_smoothing(spec: Spec, observed: np.ndarray, times: np.ndarray) -> Smoothing:
    belief, data = spec.derived.analysis("exact"), spec.data_table(observed, times)

    def draw(arrays: Arrays, series: int, rng: np.random.Generator) -> np.ndarray:
        try:
            return belief.backward(arrays, rng)
        except ValueError as error:
            for step in np.flatnonzero(belief.forward(arrays, np.s_[:0])[0] == -np.inf)[:1]:
                row = spec.describe_row(series, step // spec.substeps)
                raise ValueError(
                    f"A draw has no path: no state can explain the observation at {row}. "
                    "Give the model and the data that the trace was sampled from."
                ) from error
            raise

    def load(batch: Batch) -> Callable:
        arrays = Systems(belief, data, batch.parameters, batch.covariates).arguments
        return lambda number, rng: (draw(arrays(number, series), series, rng) for series in range(len(data)))

    return load


def _conditional_smoothing(
    spec: Spec, observed: np.ndarray, choices: list[Choice], times: np.ndarray
) -> Smoothing:
    paths = ConditionalPaths(spec, observed, times, choices)
    return lambda batch: lambda draw, rng: paths.draw(batch.inputs(draw), rng)

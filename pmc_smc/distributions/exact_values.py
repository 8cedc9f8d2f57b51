"""The exact filters' matrices as numbers, for use outside a PyTensor graph."""

import numpy as np

from pmc_smc.compiler.structure import AT_THE_START, FiniteSystem
from pmc_smc.distributions.spec import Inputs, Spec
from pmc_smc.kernels.forward import forward_kernel
from pmc_smc.kernels.kalman import kalman_kernel
from pmc_smc.kernels.simd.expr import Source, evaluate


def exact_arguments(spec: Spec, data: np.ndarray, inputs: Inputs, series: int) -> dict[str, np.ndarray]:
    """The arguments of `kalman_filter` or `forward_filter` for one series, with a row for each sub-step."""
    system, size = spec.derived.exact, spec.description.n_observed
    tables = {
        Source.PARAMETER: inputs.parameters[series, :, None],
        Source.DATA: data[series, :, 1:],
        Source.COVARIATE: inputs.covariates[min(series, len(inputs.covariates) - 1), :, 1:],
    }
    arguments = {}
    for name, entries in vars(system).items():
        columns = evaluate(entries.flat, lambda source, column: tables[source][column])
        over_time = np.stack(np.broadcast_arrays(*columns, np.zeros(1))[:-1], axis=-1)
        over_time = over_time.reshape(-1, *entries.shape)
        arguments[name] = over_time[0] if name in AT_THE_START else over_time
    if isinstance(system, FiniteSystem):
        return arguments
    values, seen = np.split(tables[Source.DATA][-2 * size :], 2)
    return {"y": np.where(seen, values, np.nan).T} | arguments


def exact_logliks(spec: Spec, data: np.ndarray, inputs: Inputs) -> np.ndarray:
    """The exact log-likelihood of each series."""
    if isinstance(spec.derived.exact, FiniteSystem):
        kernel = forward_kernel()
    else:
        kernel = kalman_kernel(scalar=spec.description.layout.size == spec.description.n_observed == 1)
    arguments = (exact_arguments(spec, data, inputs, series).values() for series in range(len(data)))
    return np.array([kernel(*(array[None] for array in arrays), False)[0][0] for arrays in arguments])

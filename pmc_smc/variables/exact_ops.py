"""The Kalman and forward log-likelihoods as differentiable PyTensor Ops.

Each Op has two forms. One gives the log-likelihood of every series. The other gives each series'
gradients too, and the first form's pullback weights and sums those. Where a graph holds both, a
rewrite reads the log-likelihood from the second, so that NUTS runs the recursion once a step.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph import Apply, FunctionGraph, Op, node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.rewriting.basic import register_specialize

from pmc_smc.exact.forward import FORWARD_NDIMS, forward_kernel
from pmc_smc.exact.kalman import KALMAN_NDIMS, kalman_kernel
from pmc_smc.machine.jit import by_symbol, caller_key


def kalman_loglik(
    y: TensorLike,
    A: TensorLike,
    c: TensorLike,
    Q: TensorLike,
    C: TensorLike,
    d: TensorLike,
    R: TensorLike,
    m0: TensorLike,
    P0: TensorLike,
) -> TensorVariable:
    """The log-likelihood of each of S linear Gaussian series, in which NaN is a missing component.

        x_0 ~ N(m0, P0),   x_t = A_t x_{t-1} + c_t + N(0, Q_t),   y_t = C_t x_t + d_t + N(0, R_t)

    `y` is (S, T, p). The others lead with axes of length S or 1 and, except m0 and P0, T or 1.
    Only the symmetric parts of Q, R and P0 count.
    """
    return KalmanLoglik()(y, A, c, Q, C, d, R, m0, P0)


def forward_loglik(log_emission: TensorLike, P: TensorLike, p0: TensorLike) -> TensorVariable:
    """The log-likelihood of each of S hidden Markov series.

    `log_emission` is (S, T, K). `P` is (S or 1, T or 1, K, K), and P_t[i, j] moves into x_t. `p0`
    is (S or 1, K), the distribution of x_0, which is not observed.
    """
    return ForwardLoglik()(log_emission, P, p0)


class ExactLoglik(Op):
    """A kernel that maps arrays to one log-likelihood a series and, on request, its gradients."""

    __props__ = ("with_gradient",)
    ndims: ClassVar[dict[str, int]]
    n_data: ClassVar[int]  # How many leading inputs have no gradient.

    def __init__(self, with_gradient: bool = False) -> None:
        self.with_gradient = with_gradient

    def kernel(self, node: Apply) -> Any:
        raise NotImplementedError

    def make_node(self, *arrays: TensorLike) -> Apply:
        inputs = [pt.as_tensor(array).astype("float64") for array in arrays]
        for (name, ndim), array in zip(self.ndims.items(), inputs, strict=True):
            if array.ndim != ndim:
                raise ValueError(f"{name} has {array.ndim} axes but needs {ndim}. Add axes of length 1.")
        shapes = [(inputs[0].type.shape[0], *rest) for rest in self._tails([x.type.shape for x in inputs])]
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=shape) for shape in shapes])

    def _tails(self, input_shapes: Sequence[tuple]) -> list[tuple]:
        """The outputs' shapes after their axis for the series."""
        differentiated = input_shapes[self.n_data :] if self.with_gradient else []
        return [(), *(shape[1:] for shape in differentiated)]

    def infer_shape(self, node: Apply, input_shapes: Sequence[tuple]) -> list[tuple]:
        return [(input_shapes[0][0], *rest) for rest in self._tails(input_shapes)]

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        loglik, gradients = self.kernel(node)(*inputs, self.with_gradient)
        for cell, value in zip(outputs, (loglik, *gradients), strict=False):
            cell[0] = value

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        if self.with_gradient:
            reason = "The exact likelihood has no second derivatives."
            return [grad_not_implemented(self, i, array, reason) for i, array in enumerate(inputs)]
        _, *gradients = type(self)(with_gradient=True)(*inputs)
        data = [grad_not_implemented(self, i, inputs[i]) for i in range(self.n_data)]
        pairs = zip(gradients, inputs[self.n_data :], strict=True)
        return data + [_sum_over_series(cotangents[0], gradient, array) for gradient, array in pairs]


class KalmanLoglik(ExactLoglik):
    ndims: ClassVar = dict(zip(("y", "A", "c", "Q", "C", "d", "R", "m0", "P0"), KALMAN_NDIMS, strict=True))
    n_data = 1

    def kernel(self, node: Apply) -> Any:
        C = node.inputs[4]
        states = C.type.shape[3] or node.inputs[1].type.shape[3]
        return kalman_kernel(scalar=states == 1 and C.type.shape[2] == 1)


class ForwardLoglik(ExactLoglik):
    ndims: ClassVar = dict(zip(("log_emission", "P", "p0"), FORWARD_NDIMS, strict=True))
    n_data = 0

    def kernel(self, node: Apply) -> Any:
        return forward_kernel()


def _sum_over_series(weights: TensorVariable, gradient: TensorVariable, array: TensorVariable) -> Any:
    """Weight each series' gradient, and add up those of series that share one row of `array`."""
    weighted = pt.shape_padright(weights, array.ndim - 1) * gradient
    if array.type.shape[0] == 1:
        return weighted.sum(axis=0, keepdims=True)
    if array.type.shape[0] is not None:
        return weighted
    return pt.zeros_like(array)[pt.arange(gradient.shape[0]) % array.shape[0]].inc(weighted)


@register_specialize
@node_rewriter([ExactLoglik])
def reuse_loglik_of_gradient(fgraph: FunctionGraph, node: Apply) -> list[TensorVariable] | None:
    if not node.op.with_gradient:
        twin = type(node.op)(with_gradient=True)
        for client, _ in fgraph.clients[node.inputs[0]]:
            if client.op == twin and client.inputs == node.inputs:
                return [client.outputs[0]]
    return None


@register_funcify_and_cache_key(ExactLoglik)
def _numba_exact_loglik(op: ExactLoglik, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    kernel = op.kernel(node)
    call = by_symbol(kernel)

    # Numba compiles tuple concatenation, but not unpacking inside a tuple.
    def loglik(*arrays: Any) -> Any:
        return call(arrays + (False,))[0]  # noqa: RUF005

    def loglik_and_gradients(*arrays: Any) -> Any:
        value, gradients = call(arrays + (True,))  # noqa: RUF005
        return (value,) + gradients  # noqa: RUF005

    function = loglik_and_gradients if op.with_gradient else loglik
    return numba_njit(function), caller_key(kernel, Path(__file__), op.with_gradient)

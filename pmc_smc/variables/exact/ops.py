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
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.rewriting.basic import register_specialize

from pmc_smc.exact.diffuse import diffuse_kernel
from pmc_smc.exact.forward import FORWARD_NDIMS, forward_kernel
from pmc_smc.exact.kalman import KALMAN_NDIMS, kalman_kernel
from pmc_smc.exact.kalman_forward import COVARIANCES, GAINS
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
    is_diffuse: bool = False,
) -> TensorVariable:
    """The log-likelihood of each of S linear Gaussian series, in which NaN is a missing component.

        x_0 ~ N(m0, P0),   x_t = A_t x_{t-1} + c_t + N(0, Q_t),   y_t = C_t x_t + d_t + N(0, R_t)

    `y` is (S, T, p). The others lead with axes of length S or 1 and, except m0 and P0, T or 1.
    Only the symmetric parts of Q, R and P0 count. If the start `is_diffuse`, P0's diagonal may hold inf.
    """
    arrays = y, A, c, Q, C, d, R, m0, P0
    return DiffuseLoglik(with_gradient=True)(*arrays)[0] if is_diffuse else KalmanLoglik()(*arrays)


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

    def __init__(self, with_gradient: int = False) -> None:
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
        return self._summed(inputs, self.gradients(*inputs), cotangents[0])

    @classmethod
    def gradients(cls, *inputs: Any) -> list[Any]:
        """Each series' own."""
        return cls(with_gradient=True)(*inputs)[1:]

    def _summed(self, inputs: Sequence[Any], gradients: Sequence[Any], weights: Any) -> list[Any]:
        data = [grad_not_implemented(self, i, inputs[i]) for i in range(self.n_data)]
        pairs = zip(gradients, inputs[self.n_data :], strict=True)
        return data + [_sum_over_series(weights, gradient, array) for gradient, array in pairs]


class KalmanLoglik(ExactLoglik):
    ndims: ClassVar = dict(zip(("y", "A", "c", "Q", "C", "d", "R", "m0", "P0"), KALMAN_NDIMS, strict=True))
    n_data = 1

    def kernel(self, node: Apply) -> Any:
        C = node.inputs[4]
        states = C.type.shape[3] or node.inputs[1].type.shape[3]
        return kalman_kernel(scalar=states == 1 and C.type.shape[2] == 1)

    @classmethod
    def gradients(cls, *inputs: Any) -> list[Any]:
        return cls(COVARIANCES if _slopes_vary(inputs) else GAINS)(*inputs)[1:]


def _slopes_vary(inputs: Sequence[Any]) -> bool:
    """Whether A or C can need a gradient."""
    return not all(isinstance(root, Constant) for root in graph_inputs([inputs[1], inputs[4]]))


class DiffuseLoglik(KalmanLoglik):
    """The log-likelihood with a flat prior on some entries b of x_0. Its other outputs serve the gradient.

    That is the mean, over b | y ~ N(m, V), of the gradient given b, and so is linear in V. An ordinary start
    N(m, V) leaves b the variance V / 2, and N(m, 0) none. So twice the first's gradient less the second's is
    exact. The gradient of log |det G| is, in the same way, that of an ordinary filter on the used-up values.
    """

    def kernel(self, node: Apply) -> Any:
        return diffuse_kernel()

    def _tails(self, input_shapes: Sequence[tuple]) -> list[tuple]:
        y, *_, m0, P0 = (shape[1:] for shape in input_shapes)
        return [(), m0, P0, P0, y, P0]

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        (y, A, c, Q, C, d, R, m0, _), (_, mean, narrow, wide, used, undone) = inputs, outputs
        ordinary = (KalmanLoglik.gradients(y, A, c, Q, C, d, R, mean, cov) for cov in (wide, narrow))
        gradients = [2 * first - second for first, second in zip(*ordinary, strict=True)]
        if _slopes_vary(inputs):
            c, Q, d, R = (pt.zeros_like(array[:1, :1]) for array in (c, Q, d, R))
            bare = KalmanLoglik.gradients(used, A, c, Q, C, d, R + pt.eye(R.shape[2]), 0 * m0, undone)
            for slope in (0, 3):
                gradients[slope] -= 2 * bare[slope]
        return self._summed(inputs, gradients, cotangents[0])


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
        for client, _ in fgraph.clients[node.inputs[0]]:
            if type(client.op) is type(node.op) and client.op.with_gradient and client.inputs == node.inputs:
                return [client.outputs[0]]
    return None


@register_funcify_and_cache_key(ExactLoglik)
def _numba_exact_loglik(op: ExactLoglik, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    kernel = op.kernel(node)
    call, wanted = by_symbol(kernel), int(op.with_gradient)

    # Numba compiles tuple concatenation, but not unpacking inside a tuple.
    def loglik(*arrays: Any) -> Any:
        return call(arrays + (False,))[0]  # noqa: RUF005

    def loglik_and_gradients(*arrays: Any) -> Any:
        value, gradients = call(arrays + (wanted,))  # noqa: RUF005
        return (value,) + gradients  # noqa: RUF005

    function = loglik_and_gradients if op.with_gradient else loglik
    return numba_njit(function), caller_key(kernel, Path(__file__), wanted)

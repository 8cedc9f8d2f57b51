"""The stationary distribution of a Markov chain, as a differentiable expression of its moves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op
from pytensor.graph.basic import Constant, Variable
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pmc_smc.exact.arrays.solve import solve_kernel
from pmc_smc.machine.jit import by_symbol, caller_key
from pmc_smc.model.lowering.array_ops import WHOLE_ARRAY
from pmc_smc.symbolic import matrices


def stationary(P: Variable, n_states: int) -> Variable:
    """The p with p P = p and sum 1, for the first P if it varies: the solution of p (I - P + 1) = 1."""
    first = (0,) * (P.ndim - 2)
    shift = np.eye(n_states) + 1
    if isinstance(P, Constant) and np.linalg.matrix_rank(shift - P.data[first]) < n_states:
        raise ValueError(
            "`P` has more than one stationary distribution. Give `initial`, the probabilities of x_0."
        )
    return pt.maximum(SmallSolve(transposed=True)(shift - P[first], np.ones(n_states)), 0)


class SmallSolve(Op):
    """The x with A x = b, or A' x = b. PyTensor's own solve takes Numba some 20 s to compile."""

    __props__ = ("transposed",)
    gufunc_signature = "(n,n),(n)->(n)"

    def __init__(self, transposed: bool) -> None:
        self.transposed = transposed

    def make_node(self, *arrays: Any) -> Apply:
        matrix, right = (pt.as_tensor(array).astype("float64") for array in arrays)
        return Apply(self, [matrix, right], [right.type()])

    def infer_shape(self, node: Apply, shapes: Sequence[tuple]) -> list[tuple]:
        return [shapes[1]]

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = solve_kernel()(*inputs, self.transposed)

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        for_right = SmallSolve(not self.transposed)(inputs[0], cotangents[0])
        for_matrix = -for_right[:, None] * outputs[0]
        return [for_matrix.T if self.transposed else for_matrix, for_right]


WHOLE_ARRAY[SmallSolve] = lambda op, a, b: matrices.solve(a.T if op.transposed else a, b)[0]


@register_funcify_and_cache_key(SmallSolve)
def _numba_small_solve(op: SmallSolve, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    call, transposed = by_symbol(solve_kernel()), op.transposed

    def solve(matrix: Any, right: Any) -> Any:
        return call((matrix, right, transposed))

    return numba_njit(solve), caller_key(solve_kernel(), Path(__file__), transposed)

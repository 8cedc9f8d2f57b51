"""A PyTensor graph as a function from one flat vector to another, for compiled loops to call."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs

from pmc_smc.machine.program import operation_cost
from pmc_smc.machine.simd.routine import FRAME_LENGTH, Loop, Routine, compile_routines, run_routine
from pmc_smc.model.description import leaves
from pmc_smc.model.graphs import shape_of
from pmc_smc.model.lowering.lower import Lowering, Unsupported
from pmc_smc.symbolic.expr import Source
from pmc_smc.symbolic.rounding import less_rounding

_MOST_ENTRIES = 20_000  # Beyond this, unrolling costs more than PyTensor's own loops.
_ONE_LANE = 6.0  # How much more a value costs alone than among others in a vector.


class _SmallLowering(Lowering):
    spent = 0

    def value(self, variable: Variable) -> Any:
        is_new, result = variable not in self.values, super().value(variable)
        self.spent += np.size(result) * (8 if variable.owner is None else 1) * is_new
        if self.spent > _MOST_ENTRIES:
            raise Unsupported("a large graph")
        return result


class FlatFunction:
    """`outputs`, ravelled and joined, as a function of `inputs`, ravelled and joined.

    Small graphs become a routine that takes nanoseconds, and compiles in a fraction of a second. The rest
    go through PyTensor. `pm.Data` is read when the function is made. The first `n_densities` outputs are
    scalar log densities.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        shapes: Sequence[tuple],
        outputs: Sequence[Variable],
        n_densities: int = 0,
    ) -> None:
        self.inputs, self.shapes, self.outputs = list(inputs), list(shapes), list(outputs)
        self.ends = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])
        self.routine = self._lower(n_densities)
        self.address = compile_routines({"flat": self.routine})["flat"] if self.routine else 0

    def _lower(self, n_densities: int) -> Routine | None:
        shared = [root for root in graph_inputs(self.outputs) if isinstance(root, SharedVariable)]
        bound: dict[Variable, Any] = {root: lambda root=root: np.asarray(root.get_value()) for root in shared}
        if self.ends[-1] > _MOST_ENTRIES:
            return None
        for variable, shape, first in zip(self.inputs, self.shapes, self.ends, strict=False):
            bound[variable] = leaves(Source.PARAMETER, shape, int(first))
        lower = _SmallLowering(bound)
        try:
            values = np.concatenate([lower(output).ravel() for output in self.outputs])
        except Unsupported:
            return None
        values[:n_densities] = list(map(less_rounding, values[:n_densities]))
        return Routine(Loop.FORWARDS, dict(zip(leaves(Source.OTHER, len(values)), values, strict=True)))

    @cached_property
    def cost(self) -> float:
        """Rough nanoseconds for a call from compiled code."""
        return _ONE_LANE * operation_cost(self.routine.assignments.values()) if self.routine else np.inf

    @cached_property
    def _general(self) -> Any:
        flat = pt.dvector()
        pieces = {
            variable: variable.type.filter_variable(flat[first:last].reshape(shape).astype(variable.dtype))
            for variable, shape, first, last in zip(
                self.inputs, self.shapes, self.ends, self.ends[1:], strict=False
            )
        }
        joined = pt.concatenate([output.astype("float64").ravel() for output in self.outputs])
        joined = graph_replace(joined, pieces, strict=False)
        return compile_function([flat], joined, on_unused_input="ignore", trust_input=True)

    def pullback(self, n_inputs: int) -> FlatFunction:
        """From the argument and then a weight for each output, to the weighted sum's gradient.

        That is by the first `n_inputs` inputs. Raises PyTensor's error if an Op has no gradient.
        """
        shapes = [shape_of(output) for output in self.outputs]
        weights = [pt.tensor(dtype="float64", shape=shape) for shape in shapes]
        total = pt.add(0.0, *((w * output).sum() for w, output in zip(weights, self.outputs, strict=True)))
        total = rewrite_pregrad(total)
        slopes = pt.grad(total, self.inputs[:n_inputs], disconnected_inputs="ignore")
        return FlatFunction([*self.inputs, *weights], [*self.shapes, *shapes], slopes)

    def frame(self, argument: np.ndarray, result: np.ndarray) -> np.ndarray:
        """The frame with which the routine at `address` reads `argument` and writes `result`."""
        frame = np.ones(FRAME_LENGTH, dtype=np.int64)
        frame[2 * Source.PARAMETER], frame[2 * Source.OTHER] = argument.ctypes.data, result.ctypes.data
        return frame

    def __call__(self, argument: np.ndarray) -> np.ndarray:
        argument = np.ascontiguousarray(argument, dtype=float)
        if self.routine is None:
            return self._general(argument)
        frame = self.frame(argument, result := np.empty(len(self.routine.assignments)))
        run_routine(self.address, frame.ctypes.data, 0, 1)
        return result

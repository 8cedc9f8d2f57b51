"""A PyTensor graph as a function from one flat vector to another, for compiled loops to call."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.math import Dot

from pmc_smc.machine.callbacks import Call, callback
from pmc_smc.machine.jit import native
from pmc_smc.machine.memory import Records
from pmc_smc.machine.products import ENTRY_COST, STAGE, run_stages
from pmc_smc.machine.program import operation_cost
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE
from pmc_smc.machine.simd.routine import FRAME_LENGTH, Loop, Routine, compile_routines, run_routine
from pmc_smc.model.description import leaves
from pmc_smc.model.graphs import shape_of
from pmc_smc.model.lowering.indexing import is_symbolic
from pmc_smc.model.lowering.lower import Lowering, Unsupported
from pmc_smc.symbolic.expr import Source
from pmc_smc.symbolic.rounding import less_rounding

_MOST_ENTRIES = 20_000  # Beyond this, unrolling costs more than PyTensor's own loops.
_ONE_LANE = 6.0  # How much more a value costs alone than among others in a vector.
_LARGE_MATRIX = 1_200  # Entries. With fewer, a product is written out, and its zeros cost nothing.
_MOST_VECTORS = 16  # That one matrix multiplies. Each takes a routine.


class _Product(NamedTuple):
    """A constant matrix times a vector, as `products.py` runs it."""

    vector: Routine
    first: int
    matrix: np.ndarray


class _SmallLowering(Lowering):
    """Leaves large products to `products.py`, and gives up on a graph that is large in any other way."""

    def __init__(self, data: Mapping[Variable, Any], inputs: Mapping[Variable, Any]) -> None:
        super().__init__({**data, **inputs})
        self._data, self._inputs, self._spent = data, set(inputs), 0
        self.products, self.workspace = list[_Product](), 0

    def value(self, variable: Variable) -> Any:
        is_new, result = variable not in self.values, super().value(variable)
        self._spent += np.size(result) * (8 if variable.owner is None else 1) * is_new
        if self._spent > _MOST_ENTRIES:
            raise Unsupported("a large graph")
        return result

    def _large_factor(self, variable: Variable) -> tuple[int, np.ndarray] | None:
        """For a product with a large constant, the side that it is on and its value."""
        node = variable.owner
        if node and variable not in self.values and isinstance(getattr(node.op, "core_op", node.op), Dot):
            for side, factor in enumerate(node.inputs):
                is_batched = not all(node.inputs[1 - side].type.broadcastable[:-2])
                if not is_batched and self._inputs.isdisjoint(graph_inputs([factor])):
                    matrix = Lowering(self._data).value(factor)
                    if matrix.size >= _LARGE_MATRIX and not is_symbolic(matrix):
                        return side, matrix
        return None

    def _needs(self, variable: Variable) -> list[Variable]:
        return [] if self._large_factor(variable) else super()._needs(variable)

    def _lower(self, variable: Variable) -> None:
        if not (found := self._large_factor(variable)):
            return super()._lower(variable)
        side, matrix = found
        other = self(variable.owner.inputs[1 - side])
        matrix, other = (matrix.mT, other.mT) if side else (matrix, other)
        by_columns = np.ascontiguousarray(matrix.reshape(-1, matrix.shape[-1]).T, dtype=float)
        if other.shape[-2] != len(by_columns) or other.shape[-1] > _MOST_VECTORS:
            raise Unsupported("a product of large matrices")
        results = [self._multiplied(by_columns, vector) for vector in other.reshape(other.shape[-2:]).T]
        result = np.stack(results, axis=-1).reshape(*matrix.shape[:-1], -1)
        self.values[variable] = result.mT if side else result
        return None

    def _multiplied(self, by_columns: np.ndarray, vector: np.ndarray) -> np.ndarray:
        first, self.workspace = self.workspace, self.workspace + sum(by_columns.shape)
        self.products.append(_Product(_writing(Source.STATE, vector, first), first, by_columns))
        return leaves(Source.STATE, by_columns.shape[1], first + len(vector))


def _writing(source: Source, values: np.ndarray, first: int = 0) -> Routine:
    return Routine(Loop.FORWARDS, dict(zip(leaves(source, len(values), first), values, strict=True)))


class FlatFunction:
    """`outputs`, ravelled and joined, as a function of `inputs`, ravelled and joined.

    Graphs that are small, but for products with constant matrices, become routines that compile in a
    fraction of a second. The rest go through PyTensor, which takes seconds to compile one: a caller that
    may soon be done can have some `calls_interpreted` first.

    `pm.Data` is read when the function is made. The first `n_densities` outputs are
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
        self._products, self._workspace = list[_Product](), 0
        self.calls_interpreted = 0
        self.routine = self._lower(n_densities)
        self.address = self._compile(self.routine) if self.routine else 0

    def _lower(self, n_densities: int) -> Routine | None:
        shared = [root for root in graph_inputs(self.outputs) if isinstance(root, SharedVariable)]
        bound: dict[Variable, Any] = {root: lambda root=root: np.asarray(root.get_value()) for root in shared}
        if self.ends[-1] > _MOST_ENTRIES:
            return None
        layout = zip(self.inputs, self.shapes, self.ends, strict=False)
        lower = _SmallLowering(
            bound, {v: leaves(Source.PARAMETER, shape, int(end)) for v, shape, end in layout}
        )
        try:
            values = np.concatenate([lower(output).ravel() for output in self.outputs])
        except Unsupported:
            return None
        values[:n_densities] = list(map(less_rounding, values[:n_densities]))
        self._products, self._workspace = lower.products, lower.workspace
        return _writing(Source.OTHER, values)

    def _compile(self, routine: Routine) -> int:
        vectors = {f"vector{i}": product.vector for i, product in enumerate(self._products)}
        addresses = compile_routines(vectors | {"flat": routine})
        if not vectors:
            return addresses["flat"]
        self._stages = Records(STAGE, len(addresses))
        self._stages.table["routine"] = list(addresses.values())
        for i, (_, first, matrix) in enumerate(self._products):
            self._stages.store(i, first=first, matrix=matrix, n_columns=len(matrix), n_rows=matrix.shape[1])
        return native(run_stages, CALL_SIGNATURE).address

    @cached_property
    def cost(self) -> float:
        """Rough nanoseconds for a call from compiled code."""
        if not self.routine:
            return np.inf
        routines = [self.routine, *(product.vector for product in self._products)]
        products = ENTRY_COST * sum(product.matrix.size for product in self._products)
        return products + _ONE_LANE * sum(operation_cost(each.assignments.values()) for each in routines)

    def _general(self, argument: np.ndarray) -> np.ndarray:
        if self.calls_interpreted:
            self.calls_interpreted -= 1
            return self._interpreted(argument)
        return self._compiled(argument)

    @cached_property
    def _interpreted(self) -> Any:
        # NumPy would run a fused operation one entry at a time.
        return self._through_pytensor(Mode("py", "fast_run").excluding("fusion", "inplace"))

    @cached_property
    def _compiled(self) -> Any:
        return self._through_pytensor(None)

    def _through_pytensor(self, mode: Mode | None) -> Any:
        flat = pt.dvector()
        pieces = {
            variable: variable.type.filter_variable(flat[first:last].reshape(shape).astype(variable.dtype))
            for variable, shape, first, last in zip(
                self.inputs, self.shapes, self.ends, self.ends[1:], strict=False
            )
        }
        joined = pt.concatenate([output.astype("float64").ravel() for output in self.outputs])
        joined = graph_replace(joined, pieces, strict=False)
        return compile_function([flat], joined, mode=mode, on_unused_input="ignore", trust_input=True)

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

    def with_gradient(self, n_inputs: int) -> FlatFunction:
        """A function of one scalar output, followed by its gradient by the first `n_inputs` inputs."""
        value = rewrite_pregrad(self.outputs[0])
        slopes = pt.grad(value, self.inputs[:n_inputs], disconnected_inputs="ignore")
        return FlatFunction(self.inputs, self.shapes, [value, *slopes])

    def frame(self, argument: np.ndarray, result: np.ndarray) -> np.ndarray:
        """The frame with which the routine at `address` reads `argument` and writes `result`."""
        frame = np.ones(FRAME_LENGTH + self._workspace, dtype=np.int64)  # It ends with its own workspace.
        if self._products:
            frame[2 * Source.STATE] = frame[FRAME_LENGTH:].ctypes.data
            frame[2 * Source.LOCAL :][:2] = self._stages.table.ctypes.data, len(self._stages.table)
        frame[2 * Source.PARAMETER], frame[2 * Source.OTHER] = argument.ctypes.data, result.ctypes.data
        return frame

    def bound(self, argument: np.ndarray, result: np.ndarray) -> Call:
        """The call by which compiled code reads `argument` and writes `result`, if need be through Python."""
        if not self.address:
            return callback(lambda: np.copyto(result, self._general(argument)))
        frame = self.frame(argument, result)
        return Call(self.address, frame.ctypes.data, (self, frame, argument, result))

    def __call__(self, argument: np.ndarray) -> np.ndarray:
        argument = np.ascontiguousarray(argument, dtype=float)
        if self.routine is None:
            return self._general(argument)
        frame = self.frame(argument, result := np.empty(len(self.routine.assignments)))
        run_routine(self.address, frame.ctypes.data, 0, 1)
        return result

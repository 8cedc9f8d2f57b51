"""Operations that only move entries about. PyTensor itself runs them, on the entries' serial numbers."""

from typing import Any

import numpy as np
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import (
    Alloc,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    BaseSubtensor,
    IncSubtensor,
    Subtensor,
)

from pmc_smc.model.scalar_ops import Unsupported, by_class
from pmc_smc.symbolic.expr import equal, where
from pmc_smc.symbolic.faults import Fault, invalid
from pmc_smc.symbolic.matrices import as_array, elementwise

_MOST_ALTERNATIVES = 200

# How many leading inputs hold the entries that are moved; None for all.
MOVES: dict[type, int | None] = {
    **dict.fromkeys((DimShuffle, Reshape, Alloc, Subtensor, AdvancedSubtensor), 1),
    **dict.fromkeys((ExtractDiag, Split, Repeat, JoinDims, SplitDims), 1),
    **dict.fromkeys((IncSubtensor, AdvancedIncSubtensor), 2),
    **dict.fromkeys((MakeVector, Join), None),
}
UNCHANGED = (SpecifyShape, ScalarFromTensor, TensorFromScalar, ViewOp, DeepCopyOp, SpecifyAssumptions)


def is_symbolic(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def perform(op: Any, inputs: list[Variable], values: list[Any]) -> list[np.ndarray]:
    node = op.make_node(*inputs)
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    op.perform(node, values, storage)
    return [np.asarray(cell[0]) for cell in storage]


def _past_the_end(length: int) -> Fault:
    return Fault(
        f"has an index that is out of bounds for a table of {length} entries",
        f"Keep it from 0 to {length - 1}; `t` counts from 1, and values over time belong in `covariates`",
        is_slip=True,
    )


def move(op: Any, inputs: list[Variable], values: list[Any]) -> list[np.ndarray]:
    """An Op that only moves entries about: run it on their serial numbers, and look the entries up."""
    count = by_class(MOVES, op) or len(values)
    for position in range(count, len(values)):
        if is_symbolic(values[position]):
            return [_choose(op, inputs, values, position)]
    arrays = [as_array(value) for value in values[:count]]
    placeholders = [variable.type.clone(dtype="float64")() for variable in inputs[:count]]
    if isinstance(op, MakeVector):
        return [as_array([array.item() for array in arrays])]

    def run(*numbers: np.ndarray) -> list[np.ndarray]:
        return perform(op, placeholders + inputs[count:], [*numbers, *values[count:]])

    if count == 2 and not getattr(op, "set_instead_of_inc", True):
        # An increment is linear, so a unit in each place shows where that entry is added.
        base, added = arrays
        for unit, entry in zip(np.eye(added.size), added.flat, strict=True):
            base = as_array(base + as_array(run(np.zeros(base.shape), unit.reshape(added.shape))[0]) * entry)
        return [base]
    entries = np.concatenate([array.ravel() for array in arrays])
    serials = np.split(np.arange(float(len(entries))), np.cumsum([array.size for array in arrays])[:-1])
    moved = run(*(serial.reshape(array.shape) for serial, array in zip(serials, arrays, strict=True)))
    return [as_array(entries[result.astype(int)]) for result in moved]


def _choose(op: Any, inputs: list[Variable], values: list[Any], position: int) -> np.ndarray:
    """Indexing by a value that is not known yet: try each index, and select among the results."""
    index = values[position]
    writes = by_class(MOVES, op) == 2
    if not isinstance(op, BaseSubtensor) or inputs[position].dtype == "bool" or (writes and index.size > 1):
        raise Unsupported(f"{op} with a shape, mask or several indices that change")

    def at(entry: tuple, k: int, source: Any = values[0]) -> np.ndarray:
        fixed = np.zeros(index.shape, inputs[position].dtype)
        fixed[entry] = k
        return move(op, inputs, [source, *values[1:position], fixed, *values[position + 1 :]])[0]

    result = at((), 0)
    serials = np.arange(float(values[0].size)).reshape(values[0].shape)
    for entry in np.ndindex(index.shape):
        options: list[np.ndarray] = []
        try:
            while len(options) <= _MOST_ALTERNATIVES:
                options.append(at(entry, len(options)))
        except IndexError:
            wanted = where(index[entry] < 0, index[entry] + len(options), index[entry])
        else:
            raise Unsupported(f"a slice that changes, or a look-up among over {_MOST_ALTERNATIVES} entries")
        chosen = np.full(result.shape, invalid(_past_the_end(len(options))))
        for k, option in enumerate(options):
            chosen = elementwise(where, equal(wanted, k), option, chosen)
        if index.size == 1 or len(options) == 1:
            result = chosen
        else:
            result = np.where(at(entry, 0, serials) != at(entry, 1, serials), chosen, result)
    return result

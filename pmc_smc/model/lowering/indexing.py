"""Operations that only move entries about. PyTensor itself runs them, on the entries' serial numbers."""

import math
from bisect import bisect_left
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

from pmc_smc.model.lowering.scalar_ops import Unsupported, by_class
from pmc_smc.symbolic.expr import PER_PARTICLE, apply, equal, where
from pmc_smc.symbolic.faults import Fault, invalid
from pmc_smc.symbolic.matrices import as_array, elementwise

_MOST_ALTERNATIVES = 200  # Each is a comparison for every particle.
_SHORT_TABLE = 32  # Up to here, comparisons in lanes are as quick as a load for each lane.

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
            found = _look_up(op, inputs, values) if count == 1 else None
            return [_choose(op, inputs, values, position) if found is None else found]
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


def _look_up(op: Any, inputs: list[Variable], values: list[Any]) -> np.ndarray | None:
    """Indexing a long table that all particles share, by values not known yet. None for any other."""
    unknown = [position for position in range(1, len(values)) if is_symbolic(values[position])]
    is_indexing = isinstance(op, BaseSubtensor) and all(inputs[each].dtype != "bool" for each in unknown)
    if not is_indexing or (size := np.size(values[0])) <= _SHORT_TABLE:
        return None
    table, placeholder = as_array(values[0]), inputs[0].type.clone(dtype="float64")()
    if any(entry.sources & PER_PARTICLE for entry in table.flat):
        return None

    def picked(position: int, entry: tuple, k: int) -> np.ndarray | None:
        """The serial numbers of the result, where one index is k and the other unknown ones are zero."""
        fixed = {each: np.zeros(values[each].shape, inputs[each].dtype) for each in unknown}
        fixed[position][entry] = k
        serials = np.arange(float(size)).reshape(table.shape)
        arguments = [serials, *(fixed.get(each, values[each]) for each in range(1, len(values)))]
        try:
            return perform(op, [placeholder, *inputs[1:]], arguments)[0].astype(int)
        except IndexError:
            return None

    if (origin := picked(unknown[0], (), 0)) is None:
        return None
    axes = []  # For each unknown index: its value, how far it may run, and how far it moves each serial.
    for position, entry in ((each, entry) for each in unknown for entry in np.ndindex(values[each].shape)):
        top = min(size + 1, np.iinfo(inputs[position].dtype).max)
        length = bisect_left(range(top), True, key=lambda k: picked(position, entry, k) is None)
        if length == top or (second := picked(position, entry, min(1, length - 1))) is None:
            return None  # The bound of a slice, which has no end.
        index = values[position][entry]
        axes.append((where(index < 0, index + length, index), length, second - origin))
    if math.prod(length for _, length, _ in axes) <= _SHORT_TABLE:
        return None

    result = np.empty(origin.shape, object)
    for place in np.ndindex(origin.shape):
        serials, flat, checks = origin[place], as_array(0).item(), []
        for index, length, strides in axes:
            if strides[place] or length == 1:
                serials, flat = (
                    np.add.outer(serials, strides[place] * np.arange(length)),
                    flat * length + index,
                )
                checks.append(((index >= 0) & (index < length), invalid(_past_the_end(length))))
        value = apply("look_up", flat, *table.ravel()[np.ravel(serials)])
        for is_within, fault in checks:
            value = where(is_within, value, fault)
        result[place] = value
    return result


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
            raise Unsupported(f"a slice that changes, or a look-up among over {_MOST_ALTERNATIVES} states")
        chosen = np.full(result.shape, invalid(_past_the_end(len(options))))
        for k, option in enumerate(options):
            chosen = elementwise(where, equal(wanted, k), option, chosen)
        if index.size == 1 or len(options) == 1:
            result = chosen
        else:
            result = np.where(at(entry, 0, serials) != at(entry, 1, serials), chosen, result)
    return result

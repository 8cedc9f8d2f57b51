"""Lower a PyTensor graph of small arrays to scalar expressions, by running it on symbols.

A value is a NumPy array: numeric where it is known now, and of `Expr` objects otherwise. Operations
that only move entries about are run by PyTensor itself, on the entries' serial numbers.
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp

from pmc_smc.model.array_ops import MAX_ENTRIES, WHOLE_ARRAY, Unsupported, along, over_batch, require_small
from pmc_smc.model.draws import SAMPLERS, NoiseSupply
from pmc_smc.model.scalar_ops import scalar_function
from pmc_smc.symbolic.expr import Expr, as_expr, equal, substitute, walk, where
from pmc_smc.symbolic.matrices import as_array, elementwise

_MOST_ALTERNATIVES = 200

# How many leading inputs hold the entries that are moved; None for all.
_MOVES: dict[str, int | None] = {
    **dict.fromkeys(
        ("DimShuffle", "Reshape", "Alloc", "Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"), 1
    ),
    **dict.fromkeys(("ExtractDiag", "Split", "Repeat", "JoinDims", "SplitDims"), 1),
    **dict.fromkeys(("IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"), 2),
    **dict.fromkeys(("MakeVector", "Join"), None),
}
_UNCHANGED = {
    "SpecifyShape",
    "ScalarFromTensor",
    "TensorFromScalar",
    "ViewOp",
    "DeepCopyOp",
    "SpecifyAssumptions",
}


class StrayDraw(Unsupported):
    """A draw in a graph that must not be random, such as a log density."""


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _is_known(value: Any) -> bool:
    return not _is_symbolic(value) or all(entry.op == "constant" for entry in value.flat)


def _numeric(value: Any, variable: Variable) -> Any:
    if not _is_symbolic(value):
        return value
    return np.array([entry.value for entry in value.flat]).reshape(value.shape).astype(variable.dtype)


def _settled(value: Any, variable: Variable) -> Any:
    """Integers that turn out to be constant become numeric again, so they can be shapes and indices."""
    is_whole = _is_symbolic(value) and "float" not in variable.dtype and _is_known(value)
    if is_whole and all(np.isfinite(entry.value) for entry in value.flat):
        return _numeric(value, variable)
    return value


def _perform(op: Any, inputs: list[Variable], values: list[Any]) -> list[np.ndarray]:
    node = op.make_node(*inputs)
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    op.perform(node, values, storage)
    return [np.asarray(cell[0]) for cell in storage]


class Lowering:
    """Call it on a variable whose graph starts from constants, draws and the variables in `bound`."""

    def __init__(self, bound: Mapping[Variable, Any], noise: NoiseSupply | None = None) -> None:
        self.values, self.noise = dict(bound), noise

    def __call__(self, variable: Variable) -> np.ndarray:
        return as_array(self.value(variable))

    def value(self, variable: Variable) -> Any:
        if variable not in self.values:
            if isinstance(variable, Constant):
                return np.asarray(variable.data) if hasattr(variable, "dtype") else variable.data
            if variable.owner is None:
                raise Unsupported(f"the free variable {variable}")
            self._lower(variable)
        value = self.values[variable]
        return value() if callable(value) else value

    def _needs(self, variable: Variable) -> list[Variable]:
        """The inputs that are sure to be read. An inner graph reads its own on demand."""
        node = variable.owner
        if (
            variable in self.values
            or node is None
            or isinstance(node.op, RandomVariable)
            or _has_inner_graph(node)
        ):
            return []
        read = node.inputs[1:] if _takes_only_shape(node) else node.inputs
        return [source for source in read if source.owner is not None]

    def _lower(self, variable: Variable) -> None:
        node = variable.owner
        if type(node.op).__name__ == "Scan":
            raise Unsupported("a scan")
        # Inputs first, in a loop: recursion would fail on a long chain such as an unrolled ODE solver.
        for source in list(walk([variable], self._needs))[:-1]:
            self.value(source)
        if isinstance(node.op, RandomVariable):
            self.values[variable] = self._draw(node)
        elif _has_inner_graph(node):
            self._enter(node)
        else:
            values = [np.zeros(node.inputs[0].type.shape)] if _takes_only_shape(node) else []
            values += map(self.value, node.inputs[len(values) :])
            for output, result in zip(node.outputs, _apply(node.op, node, values), strict=True):
                self.values[output] = _settled(result, output)

    def _enter(self, node: Apply) -> None:
        graph = node.op.fgraph.unfreeze()
        if isinstance(node.op, RNGConsumerOp) and any(
            type(n.op).__name__ == "Scan" for n in graph.apply_nodes
        ):
            raise Unsupported(f"a {type(node.op).__name__.removesuffix('RV')} draw that needs a loop")
        inputs = zip(graph.inputs, node.inputs, strict=True)
        inner = Lowering({new: partial(self.value, old) for new, old in inputs}, self.noise)
        for outer, output in zip(node.outputs, graph.outputs, strict=True):
            self.values[outer] = partial(inner.value, output)

    def _draw(self, node: Apply) -> np.ndarray:
        op, noise = node.op, self.noise
        size = self.value(op.size_param(node))
        if noise is None:
            raise StrayDraw(f"a {op.name} draw")
        if _is_symbolic(size):
            raise Unsupported(f"a changing number of {op.name} draws")
        parameters = [self(parameter) for parameter in op.dist_params(node)]
        sampler = SAMPLERS.get(op.name) or _by_quantile(node, parameters)
        batch = () if size is None else tuple(size)
        return over_batch(lambda *core: sampler(noise, *core), parameters, op.ndims_params, batch)


def _has_inner_graph(node: Apply) -> bool:
    return isinstance(node.op, OpFromGraph) and type(node.op).__name__ not in WHOLE_ARRAY


def _takes_only_shape(node: Apply) -> bool:
    """Whether the first input counts only for a shape that is known, so that it need not be lowered."""
    name = type(getattr(node.op, "scalar_op", node.op)).__name__
    return name in ("Shape", "Shape_i", "Second") and None not in node.inputs[0].type.shape


def _by_quantile(node: Apply, given: list[np.ndarray]) -> Callable[..., Any]:
    op, u = node.op, pt.dscalar()
    try:
        if op.ndim_supp or any(op.ndims_params):
            raise NotImplementedError
        parameters = [pt.scalar(dtype=parameter.dtype) for parameter in op.dist_params(node)]
        # PyMC tells a one-sided truncation by a bound that is an infinite constant.
        shown = [_if_infinite(values, parameter) for values, parameter in zip(given, parameters, strict=True)]
        quantile = pm.icdf(op.make_node(node.inputs[0], None, *shown).outputs[1], u)
    except NotImplementedError:
        raise Unsupported(f"a {op.name} draw") from None

    def sample(noise: NoiseSupply, *values: Expr) -> Expr:
        draw = noise.uniform()
        bound = dict(zip((u, *parameters), map(as_array, (draw, *values)), strict=True))
        # The uniform needs no check, and one would hide that the noise is only added on.
        (value,) = substitute([Lowering(bound)(quantile).item()], {draw >= 0: 1, draw <= 1: 1})
        failed_check = value.op == "where" and value.args[2] is as_expr(-np.inf)
        return where(value.args[0], value.args[1], np.nan) if failed_check else value

    return sample


def _if_infinite(values: np.ndarray, otherwise: Variable) -> Variable:
    first, *others = set(values.flat)
    return (
        pt.constant(first.value)
        if first.op == "constant" and np.isinf(first.value) and not others
        else otherwise
    )


def _apply(op: Any, node: Apply, values: list[Any]) -> list[Any]:
    name = type(op).__name__
    if name in _UNCHANGED:
        return values[:1]
    if name in ("Shape", "Shape_i"):
        return [np.array(values[0].shape if name == "Shape" else values[0].shape[op.i], dtype="int64")]
    if isinstance(op, CheckAndRaise):
        failed = -np.inf if isinstance(op, CheckParameterValue) else np.nan
        holds = reduce(lambda a, b: a & b, (as_array(value).item() for value in values[1:]))
        return [elementwise(lambda x: where(holds, x, failed), as_array(values[0]))]
    if isinstance(op, Elemwise):
        # Constants too: PyTensor would take the log of a small integer in single precision.
        size = np.broadcast(*values).size if len(values) < 32 else 1
        function = scalar_function(op.scalar_op, node.inputs, node.outputs[0])
        if function and (size < 100 or any(map(_is_symbolic, values))):
            require_small(size)
            return [elementwise(function, *map(as_array, values))]
    if isinstance(op, Blockwise) and len(node.outputs) == 1 and max(map(np.size, values)) <= MAX_ENTRIES:
        return [_blockwise(op, node.inputs, values)]
    if _can_run_now(op, node, values):
        return _perform(op, node.inputs, list(map(_numeric, values, node.inputs, strict=True)))
    require_small(max(np.size(value) for value in values))
    if name in _MOVES:
        return _move(op, list(node.inputs), values)
    if name in WHOLE_ARRAY:
        return [WHOLE_ARRAY[name](op, *map(as_array, values))]
    if isinstance(op, CAReduce) and (function := scalar_function(op.scalar_op, node.inputs, node.outputs[0])):
        return [along(as_array(values[0]), op.axis, lambda row: _reduce(op, function, row))]
    inner = getattr(op, "core_op", None) or getattr(op, "scalar_op", op)
    raise Unsupported(f"the operation {type(inner).__name__}")


def _can_run_now(op: Any, node: Apply, values: list[Any]) -> bool:
    """Whether to leave an operation on constants to PyTensor, which must neither compile nor round them."""
    name = type(op).__name__
    if not any(map(_is_symbolic, values)) and name not in WHOLE_ARRAY:
        return True
    is_double = all(getattr(variable, "dtype", None) == "float64" for variable in node.inputs)
    return is_double and not isinstance(op, OpFromGraph) and name != "IfElse" and all(map(_is_known, values))


def _blockwise(op: Blockwise, variables: list[Variable], values: list[Any]) -> np.ndarray:
    core = [len(signature) for signature in op.inputs_sig]
    inputs = [
        pt.tensor(dtype=v.dtype, shape=v.type.shape[v.ndim - n :])
        for v, n in zip(variables, core, strict=True)
    ]
    node = op.core_op.make_node(*inputs)

    def one(*parts: Any) -> Any:
        bound = {
            variable: _settled(as_array(part), variable) for variable, part in zip(inputs, parts, strict=True)
        }
        return Lowering(bound)(node.outputs[0])[()]

    return over_batch(one, list(map(as_array, values)), core)


def _reduce(op: Any, function: Callable[..., Expr], row: np.ndarray) -> Expr:
    if type(op.scalar_op).__name__ in ("Add", "Mul", "AND", "OR"):
        return function(*row)
    return reduce(function, row)


def _move(op: Any, inputs: list[Variable], values: list[Any]) -> list[np.ndarray]:
    """An Op that only moves entries about: run it on their serial numbers, and look the entries up."""
    count = _MOVES[type(op).__name__] or len(values)
    for position in range(count, len(values)):
        if _is_symbolic(values[position]):
            return [_choose(op, inputs, values, position)]
    arrays = [as_array(value) for value in values[:count]]
    placeholders = [variable.type.clone(dtype="float64")() for variable in inputs[:count]]
    if type(op).__name__ == "MakeVector":
        return [as_array([array.item() for array in arrays])]

    def run(*numbers: np.ndarray) -> list[np.ndarray]:
        return _perform(op, placeholders + inputs[count:], [*numbers, *values[count:]])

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
    writes = _MOVES[type(op).__name__] == 2
    if (
        "Subtensor" not in type(op).__name__
        or inputs[position].dtype == "bool"
        or (writes and index.size > 1)
    ):
        raise Unsupported(f"{op} with a shape, mask or several indices that change")

    def at(entry: tuple, k: int, source: Any = values[0]) -> np.ndarray:
        fixed = np.zeros(index.shape, inputs[position].dtype)
        fixed[entry] = k
        return _move(op, inputs, [source, *values[1:position], fixed, *values[position + 1 :]])[0]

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
        chosen = as_array(np.full(result.shape, np.nan))
        for k, option in enumerate(options):
            chosen = elementwise(where, equal(wanted, k), option, chosen)
        if index.size == 1 or len(options) == 1:
            result = chosen
        else:
            result = np.where(at(entry, 0, serials) != at(entry, 1, serials), chosen, result)
    return result

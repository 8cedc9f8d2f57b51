"""Lower a PyTensor graph of small arrays to scalar expressions, by running it on symbols.

A value is a NumPy array: numeric where it is known now, and of `Expr` objects otherwise. Operations
that only move entries about are run by PyTensor itself, on the entries' serial numbers.
"""

from collections.abc import Callable, Mapping
from functools import reduce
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
from pytensor.tensor.random.op import RandomVariable

from pmc_smc.compiler import matrices
from pmc_smc.compiler.draws import SAMPLERS, NoiseSupply, largest, softmax
from pmc_smc.compiler.matrices import as_array, elementwise
from pmc_smc.compiler.scalar_ops import log_add_exp, scalar_function
from pmc_smc.kernels.simd.expr import Expr, as_expr, equal, exp, finite_or, log, total, where

MAX_ENTRIES = 10_000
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


class Unsupported(Exception):
    """Names the operation that cannot be lowered."""


def moves_entries(op: Any) -> bool:
    return type(op).__name__ in _MOVES or type(op).__name__ in _UNCHANGED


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

    def _lower(self, variable: Variable) -> None:
        node = variable.owner
        if isinstance(node.op, RandomVariable):
            self.values[variable] = self._draw(node)
        elif isinstance(node.op, OpFromGraph) and type(node.op).__name__ not in _WHOLE_ARRAY:
            inputs = zip(node.op.inner_inputs, node.inputs, strict=True)
            inner = Lowering({new: (lambda old=old: self.value(old)) for new, old in inputs}, self.noise)
            for outer, output in zip(node.outputs, node.op.inner_outputs, strict=True):
                self.values[outer] = lambda output=output: inner.value(output)
        elif type(node.op).__name__ == "Scan":
            raise Unsupported("a scan")
        else:
            results = _apply(node.op, node, [self.value(source) for source in node.inputs])
            for output, result in zip(node.outputs, results, strict=True):
                self.values[output] = _settled(result, output)

    def _draw(self, node: Apply) -> np.ndarray:
        op, noise = node.op, self.noise
        size = self.value(op.size_param(node))
        if noise is None or _is_symbolic(size):
            raise Unsupported(f"a {op.name} draw here")
        parameters = [self(parameter) for parameter in op.dist_params(node)]
        sampler = SAMPLERS.get(op.name) or _by_quantile(node)
        batch = () if size is None else tuple(size)
        return _over_batch(lambda *core: sampler(noise, *core), parameters, op.ndims_params, batch)


def _by_quantile(node: Apply) -> Callable[..., Any]:
    op, u = node.op, pt.dscalar()
    try:
        if op.ndim_supp or any(op.ndims_params):
            raise NotImplementedError
        parameters = [pt.scalar(dtype=parameter.dtype) for parameter in op.dist_params(node)]
        quantile = pm.icdf(op.make_node(node.inputs[0], None, *parameters).outputs[1], u)
    except NotImplementedError:
        raise Unsupported(f"a {op.name} draw") from None

    def sample(noise: NoiseSupply, *values: Expr) -> Expr:
        bound = dict(zip((u, *parameters), map(as_array, (noise.uniform(), *values)), strict=True))
        return finite_or(Lowering(bound)(quantile).item(), np.nan)

    return sample


def _over_batch(function: Callable, arrays: list[np.ndarray], core: Any, batch: tuple = ()) -> np.ndarray:
    """Apply `function` to the last `core` axes of each array, broadcasting the others."""
    splits = [array.ndim - n for array, n in zip(arrays, core, strict=True)]
    batch = np.broadcast_shapes(batch, *(a.shape[:s] for a, s in zip(arrays, splits, strict=True)))
    _require_small(int(np.prod(batch)))
    spread = [np.broadcast_to(a, batch + a.shape[s:]) for a, s in zip(arrays, splits, strict=True)]
    results = as_array([function(*(array[index] for array in spread)) for index in np.ndindex(batch)])
    return results.reshape(batch + results.shape[1:])


def _require_small(size: int) -> None:
    if size > MAX_ENTRIES:
        raise Unsupported(f"an array of {size:,} entries (the limit is {MAX_ENTRIES:,})")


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
            _require_small(size)
            return [elementwise(function, *map(as_array, values))]
    # Moving entries keeps them symbolic, or a single-precision type would round them.
    known = _is_known if name not in _MOVES else lambda value: not _is_symbolic(value)
    if name not in _WHOLE_ARRAY and all(map(known, values)):
        return _perform(op, node.inputs, list(map(_numeric, values, node.inputs)))
    _require_small(max(np.size(value) for value in values))
    if name in _MOVES:
        return _move(op, node.inputs, values)
    if name in _WHOLE_ARRAY:
        return [_WHOLE_ARRAY[name](op, *map(as_array, values))]
    if isinstance(op, CAReduce) and (function := scalar_function(op.scalar_op, node.inputs, node.outputs[0])):
        return [_along(values[0], op.axis, lambda row: _reduce(op, function, row))]
    if isinstance(op, Blockwise) and len(node.outputs) == 1:
        core = [len(signature) for signature in op.inputs_sig]
        inputs = [
            pt.tensor(dtype=v.dtype, shape=v.type.shape[v.ndim - n :])
            for v, n in zip(node.inputs, core, strict=True)
        ]
        core_node = op.core_op.make_node(*inputs)

        def one(*parts: Any) -> np.ndarray:
            settled = [
                _settled(as_array(part), variable) for part, variable in zip(parts, inputs, strict=True)
            ]
            return as_array(_apply(op.core_op, core_node, settled)[0])

        return [_over_batch(one, list(map(as_array, values)), core)]
    raise Unsupported(f"the operation {op}")


def _reduce(op: Any, function: Callable[..., Expr], row: np.ndarray) -> Expr:
    if type(op.scalar_op).__name__ in ("Add", "Mul", "AND", "OR"):
        return function(*row)
    return reduce(function, row)


def _along(array: np.ndarray, axis: Any, function: Callable, keeps_shape: bool = False) -> np.ndarray:
    """Apply `function` to the entries along `axis` (one, several or None for all), as flat rows."""
    axes = tuple(range(array.ndim)) if axis is None else tuple(np.atleast_1d(axis).astype(int))
    last = tuple(range(-len(axes), 0))
    moved = np.moveaxis(array, axes, last)
    kept = moved.shape[: array.ndim - len(axes)]
    result = _over_batch(function, [moved.reshape(*kept, -1)], [1])
    return np.moveaxis(result.reshape(moved.shape), last, axes) if keeps_shape else result


def _log_sum_exp(row: np.ndarray) -> Expr:
    if len(row) == 2:
        return log_add_exp(*row)
    top = finite_or(largest(row), 0)
    return top + log(total(map(exp, row - top)))


def _argmax(row: np.ndarray) -> Expr:
    top = largest(row)
    return reduce(lambda later, i: where(equal(row[i], top), i, later), reversed(range(len(row))), as_expr(0))


def _solve_triangular(op: Any, triangle: np.ndarray, right: np.ndarray) -> np.ndarray:
    if op.unit_diagonal:
        triangle = np.where(np.eye(len(triangle), dtype=bool), matrices.identity(len(triangle)), triangle)
    return matrices.solve_triangular(triangle, right, op.lower)


def _cumulate(op: Any, x: np.ndarray) -> np.ndarray:
    return (np.cumsum if op.mode == "add" else np.cumprod)(x, axis=op.axis)


_WHOLE_ARRAY: dict[str, Callable[..., np.ndarray]] = {
    "Dot": lambda op, a, b: matrices.product(a, b),
    "Cholesky": lambda op, a: matrices.cholesky(a) if op.lower else matrices.cholesky(a.T).T,
    "SolveTriangular": _solve_triangular,
    "CumOp": _cumulate,
    "Argmax": lambda op, x: _along(x, op.axis, _argmax),
    "LogAddExp": lambda op, *terms: reduce(lambda a, b: elementwise(log_add_exp, a, b), terms),
    "LogSumExp": lambda op, x: _along(x, op.axis, _log_sum_exp),
    "Softmax": lambda op, x: _along(x, op.axis, softmax, True),
    "LogSoftmax": lambda op, x: _along(x, op.axis, lambda row: row - _log_sum_exp(row), True),
    "IfElse": lambda op, condition, a, b: elementwise(where, condition, a, b),
}


def _move(op: Any, inputs: list[Variable], values: list[Any]) -> list[np.ndarray]:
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

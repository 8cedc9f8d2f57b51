"""Lower a PyTensor graph of small arrays to scalar expressions, by running it on symbols.

A value is a NumPy array: numeric where it is known now, and of `Expr` objects otherwise.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import TruncatedNormalRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.utils import CheckParameterValue
from pytensor import scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.basic import UniformRV
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i

from pmc_smc.model.lowering.array_ops import MAX_ENTRIES, WHOLE_ARRAY, along, over_batch, require_small
from pmc_smc.model.lowering.degenerate import OrItsLimit, truncated_normal_limit
from pmc_smc.model.lowering.draws import SAMPLERS, NoiseSupply
from pmc_smc.model.lowering.indexing import MOVES, UNCHANGED, is_symbolic, move, perform
from pmc_smc.model.lowering.scalar_ops import Unsupported, by_class, scalar_function
from pmc_smc.symbolic.expr import ZERO, Expr, substitute, truth, walk, where
from pmc_smc.symbolic.faults import KEEP_IN_RANGE, Fault, Invalid, checked, invalid, out_of_range
from pmc_smc.symbolic.matrices import as_array, elementwise

# PyMC truncates by inverting a uniform between two probabilities. Closer than this, they leave it six digits.
_NARROWEST_TRUNCATION = 1e-10
_FAR_TAIL = Fault(
    "has a Truncated draw whose bounds are in the wrong order, or too far in the upper tail to invert",
    "Move them, or write it through pm.TruncatedNormal, which has no such limit",
)


class StrayDraw(Unsupported):
    """A draw in a graph that must not be random, such as a log density."""


def _is_known(value: Any) -> bool:
    return not is_symbolic(value) or all(entry.op == "constant" for entry in value.flat)


def _numeric(value: Any, variable: Variable) -> Any:
    if not is_symbolic(value):
        return value
    return np.array([entry.value for entry in value.flat]).reshape(value.shape).astype(variable.dtype)


def _settled(value: Any, variable: Variable) -> Any:
    """Integers that turn out to be constant become numeric again, so they can be shapes and indices."""
    op = variable.owner and getattr(variable.owner.op, "core_op", variable.owner.op)
    if is_symbolic(value) and variable.dtype == "bool" and isinstance(op, Elemwise | Dot):
        # True + True is True. A cumulative sum still counts, whatever its dtype says.
        value = elementwise(lambda x: x if isinstance(x.value, Invalid) else truth(x), value)
    is_whole = is_symbolic(value) and "float" not in variable.dtype and _is_known(value)
    if is_whole and all(np.isfinite(entry.value) for entry in value.flat):
        return _numeric(value, variable)
    return value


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
        if isinstance(node.op, Scan):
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
        if isinstance(node.op, RNGConsumerOp) and any(isinstance(n.op, Scan) for n in graph.apply_nodes):
            raise Unsupported(f"a {_law_name(node.op)} draw that needs a loop")
        inputs = zip(graph.inputs, node.inputs, strict=True)
        inner = Lowering({new: partial(self.value, old) for new, old in inputs}, self.noise)
        for outer, output in zip(node.outputs, graph.outputs, strict=True):
            self.values[outer] = partial(inner.value, output)
        if isinstance(node.op, TruncatedRV):
            self.values[node.outputs[0]] = partial(inner._truncated, graph)

    def _truncated(self, graph: Any) -> np.ndarray:
        (uniform,) = (node for node in graph.apply_nodes if isinstance(node.op, UniformRV))
        return elementwise(
            lambda x, low, high: checked(high - low > _NARROWEST_TRUNCATION * high, x, _FAR_TAIL),
            *map(self, (graph.outputs[0], *uniform.op.dist_params(uniform))),
        )

    def _draw(self, node: Apply) -> np.ndarray:
        op, noise = node.op, self.noise
        size = self.value(op.size_param(node))
        if noise is None:
            raise StrayDraw(f"a {op.name} draw")
        if is_symbolic(size):
            raise Unsupported(f"a changing number of {op.name} draws")
        parameters = [self(parameter) for parameter in op.dist_params(node)]
        sampler = by_class(SAMPLERS, op) or _by_quantile(node, parameters)
        batch = () if size is None else tuple(size)
        return over_batch(
            partial(sampler, replace(noise, law=_law_name(op))), parameters, op.ndims_params, batch
        )


def _law_name(op: Any) -> str:
    """For messages."""
    return type(op).__name__.removesuffix("RV").replace("NegBinomial", "NegativeBinomial")


def _has_inner_graph(node: Apply) -> bool:
    return isinstance(node.op, OpFromGraph) and not by_class(WHOLE_ARRAY, node.op)


def _takes_only_shape(node: Apply) -> bool:
    """Whether the first input counts only for a shape that is known, so that it need not be lowered."""
    op = getattr(node.op, "scalar_op", node.op)
    return isinstance(op, Shape | Shape_i | ps.Second) and None not in node.inputs[0].type.shape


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
        # The uniform needs no check, and one would hide that the noise is only added on. A scale may be zero.
        relaxed = {x > 0: x >= 0 for x in values if x.op != "constant" and (x > 0).op != "constant"}
        (value,) = substitute([Lowering(bound)(quantile).item()], {draw >= 0: 1, draw <= 1: 1})
        if value.op == "where" and isinstance(value.args[2].value, Invalid):
            (sound,) = substitute(value.args[:1], relaxed)
            value = noise.checked(sound, value.args[1], "parameters are out of range")
        elif isinstance(value.value, Invalid):
            value = invalid(out_of_range(noise.law, "parameters are out of range"))
        return where(*truncated_normal_limit(*values), value) if isinstance(op, TruncatedNormalRV) else value

    return sample


def _if_infinite(values: np.ndarray, otherwise: Variable) -> Variable:
    first, *others = set(values.flat)
    return (
        pt.constant(first.value)
        if first.op == "constant" and np.isinf(first.value) and not others
        else otherwise
    )


def _apply(op: Any, node: Apply, values: list[Any]) -> list[Any]:
    if isinstance(op, UNCHANGED):
        return values[:1]
    if isinstance(op, Shape | Shape_i):
        return [np.array(values[0].shape if isinstance(op, Shape) else values[0].shape[op.i], dtype="int64")]
    if isinstance(op, CheckAndRaise):
        holds = reduce(lambda a, b: a & b, (as_array(value).item() for value in values[1:]))
        return [elementwise(partial(where, holds), as_array(values[0]), _failure(op))]
    if isinstance(op, IfElse):
        condition, *branches = map(as_array, values)
        return [_either(condition.item(), *branches[i :: op.n_outs]) for i in range(op.n_outs)]
    if isinstance(op, OrItsLimit):
        return [_or_its_limit(op, node.inputs[1:], *map(as_array, values))]
    if isinstance(op, Elemwise):
        # Constants too: PyTensor would take the log of a small integer in single precision.
        size = np.broadcast(*values).size if len(values) < 32 else 1
        function = scalar_function(op.scalar_op, node.inputs, node.outputs[0])
        if function and (size < 100 or any(map(is_symbolic, values))):
            require_small(size)
            return [elementwise(function, *map(as_array, values))]
    if isinstance(op, Blockwise) and len(node.outputs) == 1 and max(map(np.size, values)) <= MAX_ENTRIES:
        return [_blockwise(op, node.inputs, values)]
    if _can_run_now(op, node, values):
        return perform(op, node.inputs, list(map(_numeric, values, node.inputs, strict=True)))
    require_small(max(np.size(value) for value in values))
    if isinstance(op, tuple(MOVES)):
        return move(op, list(node.inputs), values)
    if whole_array := by_class(WHOLE_ARRAY, op):
        return [whole_array(op, *map(as_array, values))]
    if isinstance(op, CAReduce) and (function := scalar_function(op.scalar_op, node.inputs, node.outputs[0])):
        return [along(as_array(values[0]), op.axis, lambda row: _reduce(op, function, row))]
    inner = getattr(op, "core_op", None) or getattr(op, "scalar_op", op)
    raise Unsupported(f"the operation {type(inner).__name__}")


def _failure(check: CheckAndRaise) -> Expr:
    if not isinstance(check, CheckParameterValue):
        return invalid(Fault(f"fails the assertion {check.msg!r}", KEEP_IN_RANGE))
    return invalid(Fault(f"has a distribution whose parameters break {check.msg!r}", KEEP_IN_RANGE), -np.inf)


def _either(condition: Expr, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    if condition.op == "constant":
        return if_true if condition.value else if_false
    if if_true.shape != if_false.shape:
        raise Unsupported("an ifelse whose branches differ in shape")
    return elementwise(partial(where, condition), if_true, if_false)


def _or_its_limit(
    op: OrItsLimit, variables: list[Variable], usual: np.ndarray, *arrays: np.ndarray
) -> np.ndarray:
    core = [op.law.ndim_supp, *op.law.ndims_params]
    if set(over_batch(lambda *given: op.point_mass(*given)[0], list(arrays[1:]), core[1:]).flat) <= {ZERO}:
        return usual
    if usual.size > 1:  # PyMC checks all the entries together, so one at its limit would fail the others.
        inputs = _core_inputs(variables, core)
        usual = over_batch(partial(_lower_one, op.usual(*inputs), inputs), list(arrays), core)
    return over_batch(op.combined, [usual, *arrays], [0, *core])


def _can_run_now(op: Any, node: Apply, values: list[Any]) -> bool:
    """Whether to leave an operation on constants to PyTensor, which must neither compile nor round them."""
    if not any(map(is_symbolic, values)) and not by_class(WHOLE_ARRAY, op):
        return True
    is_double = all(getattr(variable, "dtype", None) == "float64" for variable in node.inputs)
    return is_double and not isinstance(op, OpFromGraph) and all(map(_is_known, values))


def _blockwise(op: Blockwise, variables: list[Variable], values: list[Any]) -> np.ndarray:
    core = [len(signature) for signature in op.inputs_sig]
    inputs = _core_inputs(variables, core)
    output = op.core_op.make_node(*inputs).outputs[0]
    return over_batch(partial(_lower_one, output, inputs), list(map(as_array, values)), core)


def _core_inputs(variables: list[Variable], core: list[int]) -> list[Variable]:
    """Placeholders for one member of a batch, which has the last `core` axes of each variable."""
    return [
        pt.tensor(dtype=v.dtype, shape=v.type.shape[v.ndim - n :])
        for v, n in zip(variables, core, strict=True)
    ]


def _lower_one(output: Variable, inputs: list[Variable], *parts: Any) -> Any:
    bound = {
        variable: _settled(as_array(part), variable) for variable, part in zip(inputs, parts, strict=True)
    }
    return Lowering(bound)(output)[()]


def _reduce(op: Any, function: Callable[..., Expr], row: np.ndarray) -> Expr:
    if isinstance(op.scalar_op, ps.Add | ps.Mul | ps.AND | ps.OR):
        return function(*row)
    return reduce(function, row)

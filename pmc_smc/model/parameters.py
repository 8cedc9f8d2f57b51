"""Cut the model variables out of the graphs: what is left is a formula in numbered parameters."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc, AllocDiag, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.basic import NegBinomialRV
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor
from pytensor.tensor.type import TensorType

from pmc_smc.model.graphs import evaluate_once, shape_of
from pmc_smc.symbolic.expr import walk

# Matrices built by these are looked into, so that their zeros and ones are compiled in.
_BUILDERS = (MakeVector, Join, Alloc, AllocDiag, Reshape, SpecifyShape, IncSubtensor, AdvancedIncSubtensor)
_LARGEST_LOOKED_INTO = 2_500


class _Kind(IntEnum):
    CONSTANT = 0
    SHAPE = 1
    PARAMETER = 2
    LOCAL = 3  # Depends on the state, the time or a fresh draw.


@dataclass(frozen=True)
class Input:
    """A parameter or covariate: its shape for one series and time, and its first column."""

    shape: tuple[int, ...]
    per_series: bool
    column: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Cut:
    """`stand_in` replaces an expression of model variables. A per-series `value` has the series first."""

    stand_in: Variable
    value: Variable
    shape: tuple[int, ...]
    per_series: bool


def cut_parameters(
    outputs: list[Variable],
    placeholders: Collection[Variable],
    is_model_variable: Callable[[Variable], bool],
    series: Variable,
    n_series: int,
    broadcast: bool,
) -> tuple[list[Variable], list[Cut]]:
    """Replace each largest expression of model variables by a stand-in.

    One that uses the placeholder `series` is evaluated for every series. With `broadcast`, so is one
    whose first axis has `n_series` entries.
    """
    kinds: dict[Variable, _Kind] = dict.fromkeys(placeholders, _Kind.LOCAL) | {series: _Kind.PARAMETER}

    def sources(variable: Variable) -> list[Variable]:
        is_root = variable in kinds or variable.owner is None or is_model_variable(variable)
        return [] if is_root else variable.owner.inputs

    for variable in list(walk(outputs, sources)):
        node = variable.owner
        if variable in kinds:
            continue
        if isinstance(variable.type, RandomType):
            kinds[variable] = _Kind.LOCAL
        elif is_model_variable(variable) or (node is None and not isinstance(variable, Constant)):
            kinds[variable] = _Kind.PARAMETER
        elif node and isinstance(node.op, RNGConsumerOp):
            kinds[variable] = _Kind.LOCAL  # Even a point mass, which pm.logp must still recognise.
        else:
            highest = max((kinds[source] for source in sources(variable)), default=_Kind.CONSTANT)
            is_shape = highest is _Kind.PARAMETER and isinstance(node.op, Shape | Shape_i)
            kinds[variable] = _Kind.SHAPE if is_shape else highest

    # A nearly Poisson NegativeBinomial has p = sigmoid(w) so close to 1 that only w still holds its mean.
    chances = {
        _unshuffled(v.owner.inputs[-1]) for v in kinds if v.owner and isinstance(v.owner.op, NegBinomialRV)
    }

    def looked_into(variable: Variable) -> bool:
        if variable.owner is None or is_model_variable(variable):
            return False
        op = variable.owner.op
        if not isinstance(variable.type, TensorType) or isinstance(op, DimShuffle):
            return True
        if op == pt.sigmoid and variable in chances:
            return True
        builds = isinstance(op, _BUILDERS) or (op == pt.mul and variable.ndim > 1)
        return builds and not broadcast and math.prod(shape_of(variable)) <= _LARGEST_LOOKED_INTO

    def is_kept(variable: Variable) -> bool:
        kind = kinds[variable]
        return kind is _Kind.LOCAL or (kind is not _Kind.CONSTANT and looked_into(variable))

    def kept_sources(variable: Variable) -> list[Variable]:
        inputs = variable.owner.inputs if variable.owner and is_kept(variable) else []
        return [source for source in inputs if hasattr(source, "dtype")]

    replacements: dict[Variable, Variable] = {}
    cuts: list[Cut] = []
    for variable in walk(outputs, kept_sources):
        if is_kept(variable):
            continue
        if kinds[variable] is _Kind.SHAPE:
            replacements[variable] = pt.constant(evaluate_once(variable))
        elif isinstance(variable.type, TensorType):
            along_series = broadcast and shape_of(variable)[:1] == (n_series,)
            if along_series or kinds[variable] is _Kind.PARAMETER:
                cuts.append(_cut(variable, series, n_series, along_series))
                replacements[variable] = cuts[-1].stand_in
    return rebuilt(outputs, replacements), cuts


def rebuilt(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable], ops: Mapping[Op, Op] | None = None
) -> list[Variable]:
    """`outputs` with some variables and Ops replaced. Each node is copied at most once.

    PyTensor's `graph_replace` may copy an output that also feeds another, which makes one draw two.
    """
    new = dict(replacements)
    for variable in list(walk(outputs, lambda v: v.owner.inputs if v.owner and v not in new else ())):
        if variable in new or (node := variable.owner) is None:
            continue
        op, inputs = (ops or {}).get(node.op, node.op), [new.get(source, source) for source in node.inputs]
        if op is not node.op or any(source in new for source in node.inputs):
            copy = Apply(op, inputs, [output.clone() for output in node.outputs])
            for old, output in zip(node.outputs, copy.outputs, strict=True):
                new.setdefault(old, output)
    return [new.get(output, output) for output in outputs]


def _unshuffled(variable: Variable) -> Variable:
    while variable.owner and isinstance(variable.owner.op, DimShuffle):
        (variable,) = variable.owner.inputs
    return variable


def _cut(variable: Variable, series: Variable, n_series: int, along_series: bool) -> Cut:
    indexed = series in ancestors([variable])
    value = vectorize_graph(variable, {series: pt.arange(n_series)}) if indexed else variable
    return Cut(variable.type(), value, shape_of(variable)[along_series:], indexed or along_series)

"""Refuse a `presample` that is shorter than the functions take it to be, where NumPy's rules would not."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.subtensor import Subtensor, get_idx_list

from pmc_smc.model.graphs import PAST, Graphs, shape_of


def require_enough_lags(graphs: Graphs, broadcast: bool) -> None:
    """A slice would be cut short, and one row repeated. Under `broadcast` the latter may be meant."""
    past = graphs.arguments[PAST]
    for function in ("initial", "transition", "observation", "proposal", "lookahead", "derived"):
        for node in (v.owner for v in ancestors(getattr(graphs, function)) if v.owner):
            if (needed := _rows_needed(node, past, broadcast)) > past.type.shape[0]:
                raise ValueError(
                    f"`{function}` takes `y_past` to have {needed} rows, but `presample` has "
                    f"{past.type.shape[0]}. Give that many rows from before the first, or read fewer: "
                    "y_past[0] is the last observation."
                )


def _rows_needed(node: Apply, past: Variable, broadcast: bool) -> int:
    if isinstance(node.op, Subtensor) and node.inputs[0] is past:
        index = get_idx_list(node.inputs, node.op.idx_list)[0]
        if not isinstance(index, slice):
            return max(int(index.data) + 1, -int(index.data)) if isinstance(index, Constant) else 0
        ends = (end for end in (index.start, index.stop) if isinstance(end, Constant))
        return max((abs(int(end.data)) for end in ends), default=0)
    if isinstance(node.op, Elemwise) and not broadcast:
        for given in node.inputs:
            maker = given.owner
            is_widened = maker and isinstance(maker.op, DimShuffle) and maker.op.is_left_expand_dims
            if (maker.inputs[0] if is_widened else given) is past:
                return max(shape_of(other)[-past.ndim] for other in node.inputs)
    return 0


@contextmanager
def telling_its_length(shape: tuple[int, ...] | None) -> Iterator[None]:
    """Too few lags show as a clash of shapes, whose message does not name `presample`."""
    try:
        yield
    except (ValueError, IndexError) as error:
        is_from_a_function = error.__cause__ or hasattr(error, "__notes__")
        if shape is None or not is_from_a_function:
            raise
        raise ValueError(
            f"{str(error).rstrip('.')}. `y_past` takes its shape from `presample`, which has {shape}: "
            "give that a row for each lag that the functions read."
        ) from error

"""Line a table up with the rows and columns that a model has, by label.

Where both sides have labels they decide, and a label that is absent is refused. Where one side has none,
positions decide.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from pmc_smc.data.clock.timeline import Timeline, require_increasing
from pmc_smc.data.dates import (
    comparable,
    describe_row,
    has_labels,
    is_default,
    is_temporal,
    kind_of_time,
    spoken,
    storable,
    tells_time,
)
from pmc_smc.data.observed import Labelled

_PRINTING_ERROR = 0.05  # Of the smallest gap: decimal years such as 1990.083 are printed rounded.
_ROUNDING = 1e-12  # Where there is no gap to go by.


def match_rows(table: Labelled, rows: Timeline, argument: str) -> Labelled:
    order = row_order(table.index, rows, argument)
    if order is None:
        return table
    assert table.index is not None
    return replace(table, values=table.values.take(order, table.time_axis), index=table.index[order])


def row_order(own: pd.Index | None, rows: Timeline, argument: str) -> np.ndarray | None:
    """Where each of the `rows` lies among these labels. None if they are to be taken as they come."""
    if own is None:
        return None
    wanted = rows.keys
    if wanted is None or not _are_keys(own, wanted, rows.is_indexed):
        if wanted is not None and _is_shuffle(own, wanted):
            raise ValueError(
                f"{argument} has {describe_row(0, own)} where the data have {describe_row(0, wanted)}: its "
                "rows are numbered in another order. Use .sort_index() to follow the numbers, or "
                ".reset_index(drop=True) to keep the order."
            )
        if tells_time(own):
            require_increasing(comparable(own), own, argument, ties=True)
        return None
    ours, theirs = comparable(own), comparable(wanted)
    same_kind = kind_of_time(ours) == kind_of_time(theirs)
    if ours.equals(theirs) or (not same_kind and storable(ours).equals(storable(theirs))):
        return None
    if ours.has_duplicates:
        row = describe_row(int(ours.duplicated().argmax()), own)
        raise ValueError(f"{argument} repeats a label at {row}. Merge or drop the repeats.")
    order = _positions(ours, theirs) if same_kind else np.full(len(theirs), -1)
    if (absent := order < 0).any():
        raise ValueError(
            f"{argument} has no row for {spoken(wanted[int(absent.argmax())])}: it has {kind_of_time(own)} "
            f"from {spoken(own[0])} to {spoken(own[-1])}. Give it that row, as .reindex() does"
            + (", or say in `times` which rows are meant." if rows.is_inferred else ".")
        )
    return None if np.array_equal(order, np.arange(len(own))) else order


def _are_keys(own: pd.Index, wanted: pd.Index, is_indexed: bool) -> bool:
    """Whether two sets of labels speak of the same thing. Numbers may be times, or only count rows."""
    if not has_labels(own):
        return False
    if is_indexed or (is_temporal(own) and is_temporal(wanted)):
        return True
    if not (tells_time(own) or own.dtype.kind == "f") or kind_of_time(own) != kind_of_time(wanted):
        return False
    counts_rows = len(own) == len(wanted) and any(
        np.array_equal(own, np.arange(len(own)) + i) for i in (0, 1)
    )
    return not counts_rows and ((bool(own.name) and own.name == wanted.name) or own.isin(wanted).any())


def _is_shuffle(own: pd.Index, wanted: pd.Index) -> bool:
    are_numbers = own.dtype.kind == wanted.dtype.kind == "i"
    return are_numbers and not own.equals(wanted) and np.array_equal(np.sort(own), np.sort(wanted))


def _positions(own: pd.Index, wanted: pd.Index) -> np.ndarray:
    if "f" not in (own.dtype.kind, wanted.dtype.kind) or own.hasnans:
        return own.get_indexer(wanted)
    ordered, order = own.astype(float).sort_values(return_indexer=True)
    gaps = np.concatenate([np.diff(ordered), np.diff(np.unique(wanted))])
    tolerance = _PRINTING_ERROR * gaps.min() if gaps.size else _ROUNDING * abs(ordered[0])
    found = ordered.get_indexer(wanted.astype(float), method="nearest", tolerance=tolerance)
    return np.where(found < 0, -1, order[found])


def column_order(own: pd.Index | None, wanted: pd.Index | None, argument: str) -> np.ndarray | None:
    """Where each `wanted` column or series lies among these. None if one side has no labels."""
    if own is None or wanted is None or own.equals(wanted):
        return None
    if own.has_duplicates:
        raise ValueError(f"{argument} repeats the label {own[own.duplicated()][0]!r}. Give each its own.")
    order = own.get_indexer(wanted)
    if (order >= 0).all() and not (len(own) != len(wanted) and is_default(own)):
        return order
    if is_default(own) or is_default(wanted):
        return None
    raise ValueError(
        f"{argument} lacks {list(wanted[order < 0])}, and has {list(own)}. "
        "Give it every label that the model has."
    )

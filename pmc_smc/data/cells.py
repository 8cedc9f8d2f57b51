"""The cells of a user's table as floats.

Every spelling of a missing value becomes NaN. Anything else that is not a finite real number is
refused, and never guessed at: "1,234" is a thousand in one country and one and a bit in the next.
"""

import datetime
import decimal
import numbers
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_REAL = (numbers.Real, decimal.Decimal, np.bool_)
_DATE = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64, pd.Period)
_SET_INDEX = "Move the rows' dates to the index with .set_index(), and leave other dates out."
_PLAIN_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def as_floats(cells: np.ndarray, argument: str, locate: Callable[[np.ndarray], str]) -> np.ndarray:
    """A fresh float64 copy. `locate` words the place of the first True in a mask of the cells."""
    missing = np.ma.getmaskarray(cells)
    cells = np.asarray(cells)
    if cells.dtype.kind in "mM":
        raise TypeError(f"{argument} holds dates or durations from {locate(~missing)}. {_SET_INDEX}")
    if cells.dtype.kind not in "biuf":
        cells = cells.astype(object)
        missing = missing | _where(cells, lambda cell: cell is np.ma.masked) | pd.isna(cells)
        cells[missing] = np.nan
        _require_real(cells, argument, locate)
    values = np.array(cells, dtype=np.float64, order="C")
    values[missing] = np.nan
    if (infinite := np.isinf(values)).any():
        raise ValueError(
            f"{argument} is {values[infinite][0]} at {locate(infinite)}. "
            "Look for a log of zero or a division by zero, and mark a missing value with NaN."
        )
    return values


def _where(cells: np.ndarray, test: Callable[[Any], bool]) -> np.ndarray:
    return np.fromiter(map(test, cells.flat), bool, cells.size).reshape(cells.shape)


def _require_real(cells: np.ndarray, argument: str, locate: Callable[[np.ndarray], str]) -> None:
    refused = {
        kind for kind in set(map(type, cells.flat)) if not issubclass(kind, _REAL) or issubclass(kind, _DATE)
    }
    if not refused:
        return
    wrong = _where(cells, lambda cell: type(cell) in refused)
    # One odd cell turns a whole column into text, or into complex numbers: name that cell.
    causes = wrong & ~_where(cells, _would_be_real)
    culprits = causes if causes.any() else wrong
    cell = cells[culprits][0]
    if isinstance(cell, str):
        raise ValueError(f"{argument} has the text {cell!r} at {locate(culprits)}. {_cure(cells, culprits)}")
    if isinstance(cell, _DATE):
        raise TypeError(f"{argument} has the date or duration {cell} at {locate(culprits)}. {_SET_INDEX}")
    if isinstance(cell, numbers.Complex):
        raise TypeError(
            f"{argument} has the complex number {cell} at {locate(culprits)}. "
            "Give the real part, or the two parts as columns."
        )
    raise TypeError(f"{argument} has a {type(cell).__name__} at {locate(culprits)}. Give a number there.")


def _would_be_real(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_PLAIN_NUMBER.fullmatch(cell))
    return isinstance(cell, complex) and cell.imag == 0


def _cure(cells: np.ndarray, culprits: np.ndarray) -> str:
    """For the first of the `culprits`, which is text."""
    cells, culprits = cells.reshape(len(cells), -1), culprits.reshape(len(cells), -1)
    row, column = np.argwhere(culprits)[0]
    text, others = cells[row, column], np.delete(culprits[:, column], row)
    if _would_be_real(text):
        return "Convert the values to numbers with pd.to_numeric."
    if pd.isna(cells[:row, column]).all() and len(others) and not others.any() and text[:1].isalpha():
        return (
            "The numbers start below it, so it may be the file's header, under a title. "
            "If so, read the file with skiprows= to pass the title."
        )
    return (
        "Give numbers, with NaN where one is missing. See that the file was read with its own separator and "
        "number format, and move the rows' labels to the index with .set_index()."
    )

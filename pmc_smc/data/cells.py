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
_SET_INDEX = "Move dates to the index with .set_index(), or pass them as times=."
_TEXT_CURES = {
    r"[-+]?[1-9]\d{0,2},\d{3}": 'Read the file with thousands="," or decimal=",", whichever it means.',
    r"[-+]?\d*,\d+([eE][-+]?\d+)?": 'Read the file with decimal=",".',
    r"[-+]?\d{1,3}(,\d{3})+(\.\d*)?": 'Read the file with thousands=",".',
    r"[-+]?\d{1,3}(\.\d{3})+(,\d*)?": 'Read the file with thousands="." and decimal=",".',
    r"\d{4}-\d\d.*|\d+[-/.]\d+[-/.]\d+.*": _SET_INDEX,
}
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
        raise ValueError(f"{argument} has the text {cell!r} at {locate(culprits)}. {_cure_for_text(cell)}")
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


def _cure_for_text(text: str) -> str:
    if _would_be_real(text):
        return "Convert the values to numbers with pd.to_numeric."
    for pattern, cure in _TEXT_CURES.items():
        if re.fullmatch(pattern, text.strip()):
            return cure
    return (
        f"If it marks a missing value, read the file with na_values=[{text!r}]; "
        "otherwise convert it to a number or leave its column out."
    )

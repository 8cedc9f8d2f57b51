"""Memory that compiled code reaches by raw address.

A record's field says what it points to, and `Records` checks each array against that and keeps it alive.

With `NUMBA_BOUNDSCHECK=1`, Numba checks the indices of arrays, and each `fenced` array ends at a page that
may not be touched. A read or write past its end then stops the process at once. That mode needs POSIX.
"""

import ctypes
import mmap
from typing import Any

import numpy as np
from numba import config

IS_CHECKED = bool(config.BOUNDSCHECK)  # type: ignore[attr-defined]


def fenced(array: np.ndarray) -> np.ndarray:
    """The array to use in place of this one: the same, or in the checked mode a copy before a fence."""
    if not IS_CHECKED:
        return array
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), np.uint8)
    fence = ctypes.c_void_p(pages.ctypes.data + room)
    if ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0):
        raise MemoryError("The checked mode could not protect a page. Unset NUMBA_BOUNDSCHECK.")
    copy = pages[room - array.nbytes : room].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def fields(names: str, kind: Any = "i8", *, points_to: Any = None) -> list[tuple[str, np.dtype]]:
    """Fields of a record: numbers of this `kind`, or addresses of arrays whose dtype is `points_to`."""
    target = {} if points_to is None else {"points_to": np.dtype(points_to)}
    return [(name, np.dtype(kind, metadata=target)) for name in names.split()]


def row_addresses(array: np.ndarray) -> np.ndarray:
    return array.ctypes.data + array.strides[0] * np.arange(len(array))


class Records:
    """A `table` of records, and the owner of every array that was stored in them."""

    def __init__(self, dtype: np.dtype, count: int = 1) -> None:
        self.table = fenced(np.zeros(count, dtype))
        self._held: dict[tuple[int | slice, str], object] = {}

    def store(self, index: int | slice = slice(None), /, **values: Any) -> None:
        """Numbers go in as they are. Arrays and `Records` go in as their addresses; 0 lets one go."""
        for name, value in values.items():
            target = value.table if isinstance(value, Records) else value
            is_array = isinstance(target, np.ndarray)
            self.table[name][index] = self._checked(name, target).ctypes.data if is_array else value
            self._held[index, name] = value

    def store_rows(self, index: slice = slice(None), /, **arrays: np.ndarray) -> None:
        """Point each record at its own row of an array."""
        for name, array in arrays.items():
            self.table[name][index] = row_addresses(self._checked(name, array))
            self._held[index, name] = array

    def _checked(self, name: str, array: np.ndarray) -> np.ndarray:
        wanted = dict(self.table.dtype[name].metadata or ()).get("points_to")
        is_packed = not array.size or array.shape[-1] == 1 or array.strides[-1] == array.itemsize
        if wanted is None or array.dtype != wanted or not is_packed:
            raise TypeError(
                f"The field {name!r} takes packed {wanted}, not {array.dtype} at {array.strides}."
            )
        return array

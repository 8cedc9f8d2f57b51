"""Named arrays that grow at their end, in constant time for each row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

type Rows = dict[str, np.ndarray]

KEPT_ROWS = 2_048  # A thinned table has up to twice as many recent rows, and as many older ones.


@dataclass(frozen=True)
class RowStore:
    """A longer table shares the memory of the one that it came from, and leaves that one's rows alone.

    A `thinned` table lacks `dropped` of its old rows. It is read without them, but its length counts them.
    """

    buffers: Mapping[str, np.ndarray] = field(default_factory=dict)
    length: int = 0
    sparse: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # The numbers of the old rows left.
    dropped: int = 0

    def __len__(self) -> int:
        return self.length

    def __contains__(self, name: str) -> bool:
        return name in self.buffers

    def __getitem__(self, name: str) -> np.ndarray:
        return self.buffers[name][: self.length - self.dropped]

    @property
    def unbroken_from(self) -> int:
        """The first row after which none is dropped."""
        return len(self.sparse) + self.dropped

    @property
    def first_runnable(self) -> int:
        """The first from which a filter can run, which needs the time of the row before."""
        return self.unbroken_from + bool(self.dropped)

    @property
    def numbers(self) -> np.ndarray:
        """Of the rows that are kept."""
        return np.append(self.sparse, np.arange(self.unbroken_from, self.length))

    def between(self, name: str, first: int, stop: int | None = None) -> np.ndarray:
        """By the rows' numbers. `first` is 0, or `unbroken_from` or later."""
        return self[name][
            max(first - self.dropped, 0) : None if stop is None else max(stop - self.dropped, 0)
        ]

    def extended(self, rows: Mapping[str, np.ndarray]) -> RowStore:
        held, buffers = self.length - self.dropped, {}
        length = held + len(next(iter(rows.values())))
        for name, values in rows.items():
            old = buffer = self.buffers.get(name, values[:0])
            if len(old) < length or (values.dtype != old.dtype and not np.can_cast(values.dtype, old.dtype)):
                buffer = np.empty((2 * length, *values.shape[1:]), np.result_type(old, values))
                buffer[:held] = old[:held]
            buffer[held:length], buffers[name] = values, buffer
        return RowStore(buffers, length + self.dropped, self.sparse, self.dropped)

    def thinned(self) -> RowStore:
        """With the recent rows, and older ones at even intervals. The length alone says which."""
        start = (self.length // KEPT_ROWS - 1) * KEPT_ROWS
        if start <= max(self.unbroken_from, KEPT_ROWS):
            return self
        numbers, interval = self.numbers, 2 ** (start // KEPT_ROWS - 1).bit_length()
        kept = (numbers >= start) | (numbers % interval == 0)
        sparse = numbers[kept & (numbers < start)]
        buffers = {name: self[name][kept] for name in self.buffers}
        return replace(self, buffers=buffers, sparse=sparse, dropped=start - len(sparse))

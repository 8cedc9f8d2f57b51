"""Named arrays that grow at their end, in constant time for each row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

type Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class RowStore:
    """A longer table shares the memory of the one that it came from, and leaves that one's rows alone."""

    buffers: Mapping[str, np.ndarray] = field(default_factory=dict)
    length: int = 0

    def __len__(self) -> int:
        return self.length

    def __contains__(self, name: str) -> bool:
        return name in self.buffers

    def __getitem__(self, name: str) -> np.ndarray:
        return self.buffers[name][: self.length]

    def extended(self, rows: Mapping[str, np.ndarray]) -> RowStore:
        length, buffers = self.length + len(next(iter(rows.values()))), {}
        for name, values in rows.items():
            old = buffer = self.buffers.get(name, values[:0])
            if len(old) < length or (values.dtype != old.dtype and not np.can_cast(values.dtype, old.dtype)):
                buffer = np.empty((2 * length, *values.shape[1:]), np.result_type(old, values))
                buffer[: self.length] = old[: self.length]
            buffer[self.length : length], buffers[name] = values, buffer
        return RowStore(buffers, length)

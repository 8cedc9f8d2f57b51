"""From the times of the rows to the table of steps that every filter, smoother and simulator runs on.

Each row has the same number of steps, and is observed at its last. A gap that needs fewer sub-steps begins
with idle steps, in which the state stays as it is. A gap of zero has only idle ones, which is how a row
comes to observe x_0, to be a replicate, or to pad a series that has not begun or has ended.

`times` hold that of x_0 and then of each row, as (time,) or (series, time). The functions that take `xp`
compute with NumPy or with `pytensor.tensor`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_ROUNDING = 1e-7  # A gap is not given one more sub-step for being longer by this share, as printed times are.
_IDLE_LENGTH = (
    2.0**-30
)  # The move that an idle step discards stays valid and cheap, as with dt = 0 it may not.


@dataclass(frozen=True)
class Steps:
    """Arrays over (series or 1, step). They are the first `DATA` columns, in the same order."""

    row_time: Any
    length: Any
    restarts: Any  # The first move after a row, where accumulators begin again.
    start: Any
    idle: Any

    @classmethod
    def of(cls, times: Any, substeps: int, max_dt: float | None, xp: Any = np) -> Steps:
        times = xp.atleast_2d(times)[:, :, None]
        counts = count_moves(times[:, 1:] - times[:, :-1], substeps, max_dt, xp)
        length = (times[:, 1:] - times[:, :-1]) / xp.maximum(counts, 1)
        place = xp.arange(substeps) - (substeps - counts)  # Among the row's moves; negative if idle.
        columns = (
            times[:, 1:] + 0 * place,
            xp.where(place < 0, _IDLE_LENGTH, length),
            1.0 * (abs(place) < 1),
            times[:, :-1] + xp.maximum(place, 0) * length,
            1.0 * (place < 0),
        )
        return cls(*(column.reshape((column.shape[0], -1)) for column in columns))

    def mapped(self, function: Callable[[Any], Any]) -> Steps:
        return Steps(*map(function, vars(self).values()))


def count_moves(gaps: Any, substeps: int, max_dt: float | None, xp: Any = np) -> Any:
    """How many sub-steps each gap takes: `substeps`, or else the fewest that are no longer than `max_dt`."""
    return 1.0 * substeps * (gaps > 0) if max_dt is None else xp.ceil(gaps / max_dt * (1 - _ROUNDING))

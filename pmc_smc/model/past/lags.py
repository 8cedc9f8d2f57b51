"""Where a description reads its past observations."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pmc_smc.model.parameters import Input
from pmc_smc.symbolic.expr import Expr, Source, leaf, truth, walk


@dataclass(frozen=True, eq=False)
class Lags:
    """The last `DATA` columns: one that is set at the step which ends a row, and then `y_past`."""

    leaves: np.ndarray  # (lag, component), newest first.
    presample: Input  # The parameter that holds it, oldest first.
    is_known: bool  # Whether that is data, and not a model variable.
    in_moves: np.ndarray  # Which of the `leaves` are read before a row is observed,
    in_rows: np.ndarray  # and which by its observation.

    @classmethod
    def of(
        cls, leaves: np.ndarray, presample: Input, is_known: bool, moves: Iterable[Expr], rows: Iterable[Expr]
    ) -> Lags:
        read = (np.vectorize(set(walk(roots)).__contains__)(leaves) for roots in (moves, rows))
        return cls(leaves, presample, is_known, *read)

    @property
    def first_column(self) -> int:
        """That of `y_past[0]`."""
        return self.leaves[0, 0].value[1]

    @property
    def ends_row(self) -> Expr:
        return truth(leaf(Source.DATA, self.first_column - 1))

    @property
    def components(self) -> np.ndarray:
        """Which components are read at some lag."""
        return (self.in_moves | self.in_rows).any(axis=0)

    @property
    def kept(self) -> np.ndarray:
        """Which of y_t, ..., y_{t-k} a state must carry, as (lag, component). All of y_t is kept."""
        needed = np.pad(self.in_moves, [(0, 1), (0, 0)]) | np.pad(self.in_rows, [(1, 0), (0, 0)])
        needed[0] = True
        return np.logical_or.accumulate(needed[::-1])[::-1]

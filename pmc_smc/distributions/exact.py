"""The exact likelihood as a PyTensor graph: the system's expressions, fed to the Kalman or forward Op."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pmc_smc.compiler.description import FIRST_OBSERVED_COLUMN
from pmc_smc.compiler.parameters import Input
from pmc_smc.compiler.scalar_ops import TO_PYTENSOR
from pmc_smc.compiler.structure import FiniteSystem
from pmc_smc.distributions.exact_ops import forward_loglik, kalman_loglik
from pmc_smc.distributions.spec import Spec
from pmc_smc.kernels.simd.expr import Source, evaluate


class _Columns:
    """Each leaf as a tensor: a scalar, or (series or 1, step or 1)."""

    def __init__(self, spec: Spec, observed: Variable, times: Variable, values: tuple[Variable, ...]) -> None:
        self.spec, description = spec, spec.description
        panel = observed if spec.is_panel else observed[None]
        if isinstance(observed, Constant):
            spec.require_valid(spec.as_panel(observed.data))
        rows = panel.flatten(3) if spec.row_shape else panel[..., None]
        self.observed = self._on_steps(rows, np.nan)
        self.times = times if spec.timed else pt.arange(rows.shape[1] + 1.0)
        count = len(description.parameters)
        self.inputs = {
            Source.PARAMETER: list(zip(description.parameters, values[:count], strict=True)),
            Source.COVARIATE: list(zip(description.covariates.values(), values[count:], strict=True)),
        }
        self.read: Callable[[Source, int], Variable] = cache(self._read)

    def _on_steps(self, rows: Variable, between: float | None = None) -> Variable:
        """Repeat axis 1 for each sub-step, or fill all but the last sub-step with `between`."""
        substeps = self.spec.substeps
        if substeps == 1:
            return rows
        steps = pt.repeat(rows, substeps, axis=1)
        return (
            steps if between is None else pt.full_like(steps, between)[:, substeps - 1 :: substeps].set(rows)
        )

    def owner(self, source: Source, column: int) -> tuple[Input, Variable]:
        return next((i, value) for i, value in self.inputs[source] if i.column <= column < i.column + i.size)

    def whole(self, source: Source, owner: Input, value: Variable) -> Variable:
        """An input as (series or 1, step or 1, *shape)."""
        value = pt.cast(value if owner.per_series else value[None], "float64")
        return value[:, None] if source is Source.PARAMETER else self._on_steps(value)

    def _read(self, source: Source, column: int) -> Variable:
        if source is Source.DATA:
            return self._data(column)
        owner, value = self.owner(source, column)
        index = tuple(map(int, np.unravel_index(column - owner.column, owner.shape)))
        if source is Source.PARAMETER and not owner.per_series:
            return pt.cast(value[index], "float64")
        return self.whole(source, owner, value)[(slice(None), slice(None), *index)]

    def _data(self, column: int) -> Variable:
        substeps = self.spec.substeps
        if column >= FIRST_OBSERVED_COLUMN:
            is_flag, component = divmod(column - FIRST_OBSERVED_COLUMN, self.spec.description.n_observed)
            missing = pt.isnan(values := self.observed[..., component])
            return pt.switch(missing, 0.0, 1.0) if is_flag else pt.switch(missing, 1.0, values)
        time, interval = (
            self._on_steps(row[None]) for row in (self.times[1:], pt.diff(self.times) / substeps)
        )
        restarts = pt.eq(pt.arange(time.shape[1]) % substeps, 0)[None]
        return (time, interval, restarts.astype("float64"))[column]

    def array(self, entries: np.ndarray) -> Variable:
        """An array of expressions as (series or 1, step or 1, *shape), with as few Ops as will do."""
        flat = entries.ravel()
        constants = np.array([entry.value if entry.op == "constant" else 0.0 for entry in flat])
        pieces = self._pieces(flat)
        if not pieces:
            return pt.constant(constants.reshape(1, 1, *entries.shape))
        (positions, joined), *others = pieces
        if others or len(positions) < len(flat):
            leading = pt.broadcast_arrays(*(values[..., :1] for _, values in pieces))[0]
            joined = pt.zeros_like(leading) + constants
            for positions, values in pieces:
                joined = joined[:, :, positions].set(values)
        shape = (joined.shape[0], joined.shape[1], *entries.shape)
        return pt.specify_shape(joined.reshape(shape), (*joined.type.shape[:2], *entries.shape))

    def _pieces(self, flat: np.ndarray) -> list[tuple[list[int], Variable]]:
        """Positions, and their values as (series or 1, step or 1, position): one piece an input."""
        copied: dict[tuple[Source, Input, Variable], list[int]] = {}
        computed = []
        for position, entry in enumerate(flat):
            if entry.op == "leaf" and (source := entry.value[0]) is not Source.DATA:
                copied.setdefault((source, *self.owner(source, entry.value[1])), []).append(position)
            elif entry.op != "constant":
                computed.append(position)
        pieces = []
        for (source, owner, value), positions in copied.items():
            columns = [entry.value[1] - owner.column for entry in flat[positions]]
            whole = self.whole(source, owner, value)
            whole = whole.flatten(3) if owner.shape else whole[..., None]
            pieces.append((positions, whole if columns == list(range(owner.size)) else whole[:, :, columns]))
        if computed:
            values = evaluate(flat[computed], self.read, TO_PYTENSOR)
            if all(value.ndim == 0 for value in values):
                pieces.append((computed, pt.stack(values)[None, None]))
            else:
                pieces.append((computed, pt.stack(pt.broadcast_arrays(*map(pt.atleast_2d, values)), axis=-1)))
        return pieces


def exact_loglik(spec: Spec, observed: Variable, times: Variable, *values: Variable) -> Variable:
    """The exact log-likelihood of each series."""
    columns, system = _Columns(spec, observed, times, values), spec.derived.exact
    arrays = {name: columns.array(entries) for name, entries in vars(system).items()}
    arrays |= {name: arrays[name][:, 0] for name in ("m0", "P0", "p0") if name in arrays}
    if isinstance(system, FiniteSystem):
        return forward_loglik(**arrays)
    return kalman_loglik(columns.observed, **arrays)

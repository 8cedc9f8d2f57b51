"""The exact likelihood as a PyTensor graph: the system's expressions, fed to the Kalman or forward Op."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.raise_op import CheckAndRaise

from pmc_smc.data.clock.steps import count_moves
from pmc_smc.filters.spec import Spec
from pmc_smc.model.description import FIRST_OBSERVED_COLUMN, Whole
from pmc_smc.model.graphs import evaluate_once
from pmc_smc.model.parameters import Input
from pmc_smc.model.structure import AT_THE_START, FiniteSystem
from pmc_smc.symbolic.expr import Expr, Source
from pmc_smc.variables.exact.ops import forward_loglik, kalman_loglik
from pmc_smc.variables.exact.vectorising import Bundle, Vectoriser


def exact_loglik(name: str, spec: Spec, observed: Variable, times: Variable, *values: Variable) -> Variable:
    """The exact log-likelihood of each series."""
    if not (belief := spec.derived.exact):
        raise NotImplementedError(
            f"{name}.dist() has no exact log density. Name it in a model, for PMH to use."
        )
    columns, system = _Columns(spec, observed, times, values), belief.system
    arrays = {name: columns.array(entries) for name, entries in vars(system).items()}
    arrays |= {name: arrays[name][:, 0] for name in AT_THE_START if name in arrays}
    if isinstance(system, FiniteSystem):
        return forward_loglik(**arrays)
    return kalman_loglik(columns.observed, **arrays, is_diffuse=bool(spec.description.diffuse))


def is_known(observed: Variable) -> bool:
    return all(isinstance(root, Constant | SharedVariable) for root in graph_inputs([observed]))


def _checked_rows(spec: Spec, observed: Variable) -> Variable:
    """The observations as (series, row, component).

    Known values are checked now, with the row named. Counts that `pm.set_data` can still swap under a
    compiled function are checked again in the graph.
    """
    if is_known(observed):
        spec.require_valid(spec.as_panel(evaluate_once(observed)))
    panel = observed if spec.is_panel else observed[None]
    rows = panel.flatten(3) if spec.row_shape else panel[..., None]
    if isinstance(observed, Constant) or not any(spec.description.counted):
        return rows
    wrong = ((rows < 0) | (rows > pt.floor(rows))) & np.array(spec.description.counted)
    problem = "`observed` must hold counts, but now has a fractional or negative value. Give whole numbers."
    return CheckAndRaise(ValueError, problem)(rows, ~wrong.any())


def _lag_columns(spec: Spec, observed: Variable, rows: Variable, values: tuple[Variable, ...]) -> Variable:
    """`Presample.columns`, in a form that follows `pm.set_data`."""
    presample, lags = spec.presample, spec.description.lags
    assert presample is not None and lags is not None
    value = values[spec.description.parameters.index(lags.presample)]
    if isinstance(observed, Constant) and isinstance(value, Constant):
        return pt.constant(presample.columns(spec.as_panel(observed.data), spec.substeps))
    if not spec.description.layout.hidden:
        problem = (
            "A row that serves as a lag is missing, and this function was compiled for data with none. "
            "Compile it again, with the data as `observed`."
        )
        rows = CheckAndRaise(ValueError, problem)(
            rows, ~presample.bears_on_the_data(rows, lags.components, pt).any()
        )
    return replace(presample, rows=pt.atleast_3d(value)).columns(rows, spec.substeps, pt)


def _checked_times(spec: Spec, times: Variable) -> Variable:
    if not any(isinstance(root, SharedVariable) for root in graph_inputs([times])):
        return times
    gaps = times[..., 1:] - times[..., :-1]
    counts = count_moves(gaps, spec.substeps, spec.max_dt, pt)
    fit = (gaps >= 0) & (counts <= spec.substeps) & (counts >= spec.substeps * (not spec.description.idles))
    problem = (
        "`times` no longer increase from t0, need other sub-steps, or leave a Forcing behind. "
        "Give them in order, or build the model again."
    )
    covered = [knots.covers(times) for knots in spec.layout.knots.values()]
    return CheckAndRaise(ValueError, problem)(times, fit.all(), *covered)


def _unflattened(flat: Variable, shape: tuple[int, ...]) -> Variable:
    return pt.specify_shape(
        flat.reshape((flat.shape[0], flat.shape[1], *shape)), (*flat.type.shape[:2], *shape)
    )


class _Columns:
    """The leaves of a system's expressions as tensors, which broadcast against (series, step, leaf)."""

    def __init__(self, spec: Spec, observed: Variable, times: Variable, values: tuple[Variable, ...]) -> None:
        self.spec, description = spec, spec.description
        rows = _checked_rows(spec, observed)
        self.observed = self._at_last_steps(rows)
        times = _checked_times(spec, times) if spec.timed else pt.arange(rows.shape[1] + 1.0)
        self.steps = spec.steps(times, pt)
        if isinstance(times, Constant):
            self.steps = spec.steps(times.data).mapped(pt.constant)
        self.n_plain = FIRST_OBSERVED_COLUMN + 2 * description.n_observed  # The `DATA` columns before lags.
        self.past = _lag_columns(spec, observed, rows, values) if description.lags else None
        count = len(description.parameters)
        self.inputs = {
            Source.PARAMETER: list(zip(description.parameters, values[:count], strict=True)),
            Source.COVARIATE: list(zip(description.covariates.values(), values[count:], strict=True)),
        }

    def array(self, entries: np.ndarray | Whole) -> Variable:
        """An array of expressions as (series or 1, step or 1, *shape), with as few Ops as will do."""
        if isinstance(entries, Whole):
            value = self._by_step(entries.source, entries.column)[1]
            return _unflattened(value, entries.shape)
        flat = entries.ravel()
        constants = np.array([entry.value if entry.op == "constant" else 0.0 for entry in flat])
        vectors = Vectoriser(flat.tolist(), self._kind, self._read)
        pieces = [
            (positions, vectors.evaluate(tuple(flat[positions])))
            for positions in vectors.positions_by_form(flat.tolist())
            if flat[positions[0]].op != "constant"
        ]
        if not pieces:
            return pt.constant(constants.reshape(1, 1, *entries.shape))
        (positions, joined), *others = pieces
        if others or len(positions) < len(flat) or len(set(flat)) == 1 < len(flat):
            leading = pt.broadcast_arrays(*(values[..., :1] for _, values in pieces))[0]
            joined = pt.zeros_like(leading) + constants
            for positions, values in pieces:
                joined = joined[:, :, positions].set(values)
        return _unflattened(joined, entries.shape)

    def _at_last_steps(self, rows: Variable) -> Variable:
        """With NaN along axis 1 for all but the last step of each row."""
        substeps = self.spec.substeps
        if substeps == 1:
            return rows
        return pt.full_like(pt.repeat(rows, substeps, axis=1), np.nan)[:, substeps - 1 :: substeps].set(rows)

    def _owner(self, source: Source, column: int) -> tuple[Input, Variable]:
        return next((i, value) for i, value in self.inputs[source] if i.column <= column < i.column + i.size)

    def _by_step(self, source: Source, column: int) -> tuple[Input, Variable]:
        """The input that holds a column, as (series or 1, step or 1, entry)."""
        owner, value = self._owner(source, column)
        value = pt.cast(value, "float64")
        if source is Source.PARAMETER:
            value = (value if owner.per_series else value[None])[:, None]
            return owner, value.flatten(3) if owner.shape else value[..., None]
        name = next(name for name, known in self.spec.description.covariates.items() if known is owner)
        return owner, self.spec.covariate_steps(name, value, self.steps, pt)

    def _kind(self, leaf: Expr) -> Hashable:
        """Leaves of one kind are read from one tensor."""
        source, column, _ = leaf.value
        return source, min(column, self.n_plain) if source is Source.DATA else self._owner(source, column)[
            0
        ].column

    def _read(self, leaves: Bundle) -> Variable:
        source, first, _ = leaves[0].value
        if self.past is not None and source is Source.DATA and first >= self.n_plain:
            return self.past[:, :, [leaf.value[1] - self.n_plain for leaf in leaves]]
        if source is Source.DATA:
            return self._data(first)[..., None]
        owner, whole = self._by_step(source, first)
        columns = [leaf.value[1] - owner.column for leaf in leaves]
        if columns != list(range(columns[0], columns[-1] + 1)):
            return whole[:, :, columns]
        return whole if len(columns) == owner.size else whole[:, :, columns[0] : columns[-1] + 1]

    def _data(self, column: int) -> Variable:
        if column >= FIRST_OBSERVED_COLUMN:
            is_flag, component = divmod(column - FIRST_OBSERVED_COLUMN, self.spec.description.n_observed)
            missing = pt.isnan(values := self.observed[..., component])
            return pt.switch(missing, 0.0, 1.0) if is_flag else pt.switch(missing, 1.0, values)
        return list(vars(self.steps).values())[column]

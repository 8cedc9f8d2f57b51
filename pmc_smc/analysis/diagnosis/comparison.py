"""`compare_posteriors`: do two fits agree, to within their Monte Carlo error?"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats import summary

from pmc_smc.analysis.trace import parameters_of


def shared_parameters(traces: Sequence[xr.DataTree], var_names: Sequence[str] | None) -> list[xr.Dataset]:
    """Each posterior, cut down to `var_names` or to the parameters that they all have."""
    posteriors = [parameters_of(trace) for trace in traces]
    shared = [name for name in posteriors[0].data_vars if all(name in other for other in posteriors)]
    names = shared if var_names is None else [var_names] if isinstance(var_names, str) else list(var_names)
    if not names or not set(names) <= set(shared):
        raise ValueError(
            f"The posteriors have the parameters {' and '.join(str(list(each)) for each in posteriors)}. "
            "Compare fits that share some, and name only those in `var_names`."
        )
    for name in names:
        shapes = {posterior[name].isel(chain=0, draw=0).shape for posterior in posteriors}
        if len(shapes) > 1:
            raise ValueError(f"{name!r} has the shapes {sorted(shapes)}. Leave it out of `var_names`.")
    return [posterior[names] for posterior in posteriors]


def compare_posteriors(
    a: xr.DataTree, b: xr.DataTree, *, var_names: Sequence[str] | None = None
) -> pd.DataFrame:
    """A row for each parameter that two traces share, seeds left out.

    The columns are each side's `mean`, `sd`, bulk `ess` and `r_hat`, with the suffixes `_a` and `_b`, and
    `z`: mean_a - mean_b in Monte Carlo standard errors. Fits of one posterior rarely give |z| above 3.
    """
    first, second = (summary(each, round_to="none") for each in shared_parameters([a, b], var_names))
    # Rows meet by label where the fits share their labels, and otherwise by position.
    same_labels = set(first.index) == set(second.index)
    second = second.loc[first.index] if same_labels else second.set_axis(first.index)

    def both(column: str, label: str) -> dict[str, pd.Series]:
        return {f"{label}_a": first[column], f"{label}_b": second[column]}

    z = (first["mean"] - second["mean"]) / np.hypot(first["mcse_mean"], second["mcse_mean"])
    moments = both("mean", "mean") | both("sd", "sd")
    return pd.DataFrame(moments | {"z": z} | both("ess_bulk", "ess") | both("r_hat", "r_hat"))

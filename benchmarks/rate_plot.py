"""Effective samples per second: a row a workload, a marker a sampler."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.harness.measurement import PRODUCT
from benchmarks.posterior import converged, ess_per_second

_LOWEST = f"{PRODUCT}, lowest seed"
_STYLES = {
    PRODUCT: {"marker": "o", "color": "#d55e00", "markersize": 10},
    _LOWEST: {"marker": "|", "color": "#d55e00", "markersize": 14},
    "nutpie": {"marker": "s", "color": "#0072b2"},
    "stochvol": {"marker": "D", "color": "#009e73"},
    "jax": {"marker": "^", "color": "#cc79a7"},
    "pypomp": {"marker": "v", "color": "#56b4e9"},
    "particles": {"marker": "P", "color": "#555555"},
}


def draw(runs_by_workload: dict[str, dict[str, dict]], path: Path) -> None:
    figure = Figure(figsize=(9, 1.6 + 0.4 * len(runs_by_workload)), layout="constrained")
    axes = figure.subplots()
    for row, runs in enumerate(runs_by_workload.values()):
        ranked = sorted(runs.items(), key=lambda item: ess_per_second(item[1]))
        # Of a library's several forms the fastest comes last, and stays.
        for library, run in {name.partition("-")[0]: run for name, run in ranked}.items():
            fill = "full" if converged(run) else "none"
            axes.plot(ess_per_second(run, "call_seconds"), row, fillstyle=fill, **_STYLES[library])
        if PRODUCT in runs:
            axes.plot(runs[PRODUCT]["lowest_rate"], row, **_STYLES[_LOWEST])

    axes.set_yticks(range(len(runs_by_workload)), list(runs_by_workload))
    axes.set(xscale="log", ylim=(len(runs_by_workload) - 0.5, -0.5))
    axes.set_xlabel("Smallest bulk ESS per CPU second (hollow: not converged)")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], linestyle="", label=name, **style) for name, style in _STYLES.items()]
    figure.legend(
        handles=handles, loc="outside upper center", ncols=len(handles), frameon=False, columnspacing=1
    )
    figure.savefig(path, dpi=130)

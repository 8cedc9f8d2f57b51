"""What the plots share: panels on an ArviZ `PlotCollection`, and lines and bands along an axis of labels."""

from collections.abc import Mapping
from typing import Any

from arviz_base import rcParams
from arviz_plots import PlotCollection


def figure_options(backend: str | None, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Matplotlib needs telling to make room for labels and legends."""
    is_matplotlib = (backend or rcParams["plot.backend"]) == "matplotlib"
    return ({"layout": "constrained"} if is_matplotlib else {}) | dict(given or {})


def add_legend(collection: PlotCollection, dim: str) -> None:
    if "legend" not in collection.viz.children:
        collection.add_legend(dim, title="")

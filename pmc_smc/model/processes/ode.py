"""The classical Runge-Kutta step, whose error over a fixed time falls as dt^4.

    k1 = f(x),  k2 = f(x + dt k1 / 2),  k3 = f(x + dt k2 / 2),  k4 = f(x + dt k3)
    x + dt (k1 + 2 k2 + 2 k3 + k4) / 6

It is written in ordinary operations, so a linear equation still has an exact filter.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pytensor.graph.basic import Variable

from pmc_smc.model.graphs import as_tensor


def ode(derivative: Callable[[Any], Any], x: Any, dt: Any) -> Any:
    """One fourth-order Runge-Kutta step of dx/dt = derivative(x), for a scalar, an array or a dict.

    For a dict, `derivative` returns a dict, and the states that it leaves out stay as they are. Noise that
    it closes over is held through the step. Give the model more `substeps` for a smaller error.
    """
    if not isinstance(x, Mapping):
        return ode(lambda named: {"x": derivative(named["x"])}, {"x": x}, dt)["x"]
    start, dt = {name: as_tensor(value) for name, value in x.items()}, as_tensor(dt)

    def moved(slopes: Mapping[Any, Variable], length: Variable) -> dict[Any, Variable]:
        return start | {name: start[name] + length * slope for name, slope in slopes.items()}

    def slopes_at(state: dict[Any, Variable]) -> dict[Any, Variable]:
        slopes = derivative(state)
        if not isinstance(slopes, Mapping) or not set(slopes) <= set(start):
            found = f"the keys {list(slopes)}" if isinstance(slopes, Mapping) else "no dict"
            raise ValueError(f"The derivative gave {found}. Return a dict with keys among {list(start)}.")
        return {name: as_tensor(slope) for name, slope in slopes.items()}

    k1 = slopes_at(start)
    k2 = slopes_at(moved(k1, dt / 2))
    k3 = slopes_at(moved(k2, dt / 2))
    k4 = slopes_at(moved(k3, dt))
    return moved({name: k1[name] + 2 * (k2[name] + k3[name]) + k4[name] for name in k1}, dt / 6)

"""Competing exits from a compartment, with rates that are held through a step.

Each of n members leaves within dt with probability 1 - exp(-dt sum(rates)), and picks a route in proportion
to its rate. That is the Euler-multinomial step of Bretó, He, Ionides and King (2009). It is drawn as a chain
of Binomials, so every filter that suits those suits it.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import view_op
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.random.basic import BinomialRV
from pytensor.tensor.variable import TensorVariable

from pmc_smc.model.graphs import as_tensor, shape_of
from pmc_smc.model.lowering.draws import SAMPLERS


class EulerMultinomialRV(BinomialRV):
    """A Binomial whose failure is put down to the rates."""


class _ByRoute(TensorVariable):
    """Unpacks along its first axis, as PyTensor lets only vectors do."""

    def __iter__(self) -> Iterator[Variable]:
        return (self[route] for route in range(self.type.shape[0]))


SAMPLERS[EulerMultinomialRV] = lambda noise, n, p: SAMPLERS[BinomialRV](
    noise, n, noise.checked(p >= 0, p, "rates or `dt` are negative or NaN")
)


def euler_multinomial(n: Any, rates: Any, dt: Any) -> Variable:
    """A draw of how many of `n` leave by each of several competing routes within `dt`.

    `rates` holds a rate for each route, per member and unit of time. The routes are the first axis of the
    result, so `infected, died = euler_multinomial(S, [force, mu], dt)` also works if `S` is a vector.
    """
    routes = read_rates(rates, "euler_multinomial")
    n, dt = as_tensor(n), as_tensor(dt)
    for name, value in (("n", n), ("dt", dt)):
        require_not_negative(value, f"`{name}` of euler_multinomial")
    if isinstance(n, Constant) and np.any(n.data % 1):
        raise ValueError(f"`n` of euler_multinomial is {n.data}. Give a whole number.")
    routes = [pt.switch(rate >= 0, rate, np.nan) for rate in routes]
    remaining = list(accumulate(routes[::-1]))[::-1]  # The total of each route's rate and those after it.

    def binomial(size: Variable, p: Variable) -> Variable:
        return EulerMultinomialRV()(size, p, rng=pt.random.shared_rng(seed=None), return_next_rng=True)[1]

    leaving, counts = binomial(n, -pt.expm1(-remaining[0] * dt)), []
    for rate, total in zip(routes[:-1], remaining, strict=False):
        counts.append(binomial(leaving, pt.switch(rate >= total, 1, rate / total)))
        leaving -= counts[-1]
    stacked = pt.stack([*counts, leaving])
    return Apply(view_op, [stacked], [_ByRoute(stacked.type, None)]).outputs[0]


def read_rates(rates: Any, function: str) -> list[Variable]:
    """One tensor for each route or reaction."""
    if not (rates := rows_of(rates)):
        raise ValueError(f"{function} has no rates. Give at least one.")
    for rate in rates:
        require_not_negative(rate, f"A rate of {function}")
    return [rate.astype("float64") for rate in rates]


def rows_of(values: Any) -> list[Variable]:
    """Along the first axis. The rows of a constant are constants, so that they can be checked."""
    if not isinstance(values, list | tuple):
        whole = as_tensor(values)
        whole = np.atleast_1d(whole.data) if isinstance(whole, Constant) else pt.atleast_1d(whole)
        values = [whole[i] for i in range(shape_of(as_tensor(whole))[0])]
    return [as_tensor(row) for row in values]


def require_not_negative(value: Variable, what: str) -> None:
    if isinstance(value, Constant) and not np.all(value.data >= 0):
        raise ValueError(f"{what} is negative or NaN: {value.data}. Give zero or more.")

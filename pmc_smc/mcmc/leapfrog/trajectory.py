"""Leapfrog steps, in compiled code.

With momentum p ~ N(0, I), a step of size e under the metric R R' is

    p += tan(e / 2) f,   w += sin(e) R p,   p += tan(e / 2) f,     f = R' gradient(w).

For small e that is the usual leapfrog. These three shears also make up a rotation by e, so on a Gaussian of
covariance R R' a step of any size is exact. Only what is not Gaussian then limits the step, however many
coordinates there are. Shears keep volume and can be run backwards for any deterministic f, so the proposal
ratio is that of the two momenta's densities (Neal 2011, MCMC using Hamiltonian dynamics).

The kinetic energy less the work that f has done should stay level. Its range along the way is the `swing`,
which shows steps that are too long, but not a gradient that is merely rough.
"""

import math
from typing import NamedTuple

import numpy as np

from pmc_smc.exact.arrays.short_rows import dot
from pmc_smc.machine.callbacks import holding_gil, is_interrupted
from pmc_smc.machine.memory import Records, fenced, fields
from pmc_smc.machine.products import multiply
from pmc_smc.machine.simd.intrinsics import call, floats, offset, record_at
from pmc_smc.mcmc.leapfrog.coordinates import FROM_POSITION, GRADIENT, SURFACE, surface_at
from pmc_smc.mcmc.leapfrog.surface import State, Surface
from pmc_smc.mcmc.loop.approximating import Depth

# `vector` and `product` are those of `multiply`. `complete` is the address of the surface's routine.
_FLIGHT = np.dtype(
    fields("complete")
    + fields("surface", points_to=SURFACE)
    + fields("state momentum by_rows by_columns correction vector product", points_to=float)
    + fields("step limit log_ratio swing", float)
)
_flight_at = record_at(_FLIGHT)


def _integrate(address: int, count: int, _: int) -> None:
    flight = _flight_at(address)
    surface, state, momentum = surface_at(flight.surface), floats(flight.state), floats(flight.momentum)
    size, vector, product = surface.size, floats(flight.vector), floats(flight.product)
    surface.states, gradient = flight.state, offset(state, GRADIENT * size)
    drift, kick = math.sin(flight.step), math.tan(flight.step / 2)
    first, work, least, most = dot(momentum, momentum, size) / 2, 0.0, math.inf, -math.inf
    for done in range(count + 1):
        if done:
            multiply(flight.by_columns, momentum, product, size, size)
            for i in range(size):
                state[i] += drift * product[i]
            if done == count:  # By way of the position, so that a chain resumed there rounds the point alike.
                call(flight.complete, flight.surface, Depth.NOTHING.value, 1)
            call(flight.complete, flight.surface, Depth.GRADIENT.value + FROM_POSITION * (done == count), 1)
        for i in range(size):
            vector[i] = gradient[i] + floats(flight.correction)[i]
        multiply(flight.by_rows, vector, product, size, size)
        if not dot(product, product, size) < math.inf:  # Such a force is dropped.
            least, most = -math.inf, math.inf
            for i in range(size):
                product[i] = 0.0
        if done:
            work += drift / 2 * dot(product, momentum, size)
            for i in range(size):
                momentum[i] += kick * product[i]
        kinetic = dot(momentum, momentum, size) / 2
        least, most = min(least, kinetic - work), max(most, kinetic - work)
        flight.swing, flight.log_ratio = most - least, first - kinetic
        if flight.swing > flight.limit or is_interrupted():
            return
        if done < count:
            for i in range(size):
                momentum[i] += kick * product[i]
            work += drift / 2 * dot(product, momentum, size)


class Trajectory(NamedTuple):
    end: State
    momentum: np.ndarray
    log_ratio: float  # Of the last momentum's density to the first's.
    swing: float


class Integrator:
    """Follows a surface's gradient plus a constant `correction`, under the metric that has this `root`."""

    def __init__(self, surface: Surface, root: np.ndarray, correction: np.ndarray) -> None:
        size = len(root)
        self._state, self._momentum = fenced(State.blank(size).row), fenced(np.zeros(size))
        self._records = records = Records(_FLIGHT)
        records.store(complete=surface.routine, surface=surface.records, correction=fenced(correction.copy()))
        records.store(by_rows=fenced(root.copy()), by_columns=fenced(root.T.copy()))
        records.store(state=self._state, momentum=self._momentum)
        records.store(vector=fenced(np.zeros(size)), product=fenced(np.zeros(size)))
        self._flight, self._address = records.table[0], records.table.ctypes.data
        self._surface, self._run = surface, holding_gil(_integrate)

    def __call__(
        self, start: State, momentum: np.ndarray, step: float, count: int, limit: float = math.inf
    ) -> Trajectory:
        """Take `count` steps, unless the swing passes `limit`."""
        flight = self._flight
        self._state[:], self._momentum[:], flight["step"], flight["limit"] = start.row, momentum, step, limit
        self._run(self._address, count, 0)
        if (swing := flight["swing"]) > limit:
            return Trajectory(start, momentum, -math.inf, swing)
        return Trajectory(State(self._state.copy()), self._momentum.copy(), flight["log_ratio"], swing)

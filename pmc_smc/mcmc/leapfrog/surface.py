"""The approximate posterior, in coordinates that take the funnel out of a hierarchical prior.

A child theta whose prior has location m and unknown scale s is as narrow as s where s is small, so no one
step suits it. Its coordinate here is

    w = (theta - m) / r,     r = s / sqrt(1 + k s^2),

where k is the likelihood's precision for theta. So r is theta's conditional sd if all is normal: the
coordinate is non-centred where the prior dominates, and centred where the data do. Any k is valid.
"""

from dataclasses import dataclass

import numpy as np

from pmc_smc.machine.callbacks import NO_CALL, call_table, holding_gil
from pmc_smc.machine.jit import native
from pmc_smc.machine.memory import Records, fenced
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE
from pmc_smc.mcmc.approximate import ApproximateTarget
from pmc_smc.mcmc.leapfrog import coordinates as layout
from pmc_smc.mcmc.leapfrog.skew import UNSKEWED, Skew
from pmc_smc.mcmc.loop.approximating import Depth, evaluate
from pmc_smc.mcmc.target import Target

TOLERANCE = 0.05  # Nats that the path's solver may leave. The gradient allows for them to first order.


def _vector(part: int) -> property:
    def view(state: State) -> np.ndarray:
        size = (state.row.shape[-1] - layout.N_SCALARS) // layout.SCALARS
        return state.row[..., part * size : (part + 1) * size]

    return property(view)


def _scalar(index: int) -> property:
    return property(lambda state: state.row.T[index - layout.N_SCALARS])


@dataclass(frozen=True, slots=True)
class State:
    """What is known at a point of a surface, or at each of several if `row` is a table."""

    row: np.ndarray

    point, gradient, position = map(_vector, (layout.POINT, layout.GRADIENT, layout.POSITION))
    log_density, loglik, log_jacobian = map(_scalar, (layout.LOG_DENSITY, layout.LOGLIK, layout.LOG_JACOBIAN))

    @classmethod
    def blank(cls, *shape: int) -> State:
        """For points of this shape."""
        return cls(np.zeros((*shape[:-1], layout.SCALARS * shape[-1] + layout.N_SCALARS)))


class Surface:
    """A log density of points w, less their `skew`. `precisions` are the k of the target's children.

    Variables that other step methods move are held as in the latest position that was given.
    """

    def __init__(
        self, target: Target, position: np.ndarray, precisions: np.ndarray, skew: Skew = UNSKEWED
    ) -> None:
        self.target, self.precisions = target, precisions
        self.approximate = approximate = ApproximateTarget(target, position, TOLERANCE)
        hierarchy, count, size = target.hierarchy, len(precisions), target.size
        priors, weighted, pulled = (fenced(np.zeros(n)) for n in (2 * count, len(position) + 2 * count, size))
        self._calls = [NO_CALL] * 2
        if count:
            self._calls = [
                hierarchy.priors.bound(approximate.position, priors),
                hierarchy.pullback.bound(weighted, pulled),
            ]
        self.records = records = Records(layout.SURFACE)
        records.store(size=size, whole=len(position), position=approximate.position)
        records.store(evaluate=native(evaluate, CALL_SIGNATURE).address, evaluation=approximate.records)
        records.store(n_children=count, children=hierarchy.coordinates, precisions=fenced(precisions.copy()))
        records.store(calls=call_table(self._calls), priors=priors, weighted=weighted, pulled=pulled)
        records.store(n_skewed=len(skew.shapes), skewed=skew.coordinates, shapes=fenced(skew.shapes.copy()))
        self.routine = native(layout.complete, CALL_SIGNATURE).address
        self._record, self._address = records.table[0], records.table.ctypes.data
        self._complete = holding_gil(layout.complete)

    def _completed(self, state: State, task: int) -> State:
        self._record["states"] = state.row.ctypes.data
        self._complete(self._address, task, state.row.size // state.row.shape[-1])
        return state

    def at(self, points: np.ndarray, depth: Depth = Depth.GRADIENT) -> State:
        """At a point, or at each row of a table."""
        state = State.blank(*points.shape)
        state.point[:] = points
        return self._completed(state, depth)

    def at_position(self, position: np.ndarray, depth: Depth = Depth.GRADIENT) -> State:
        state, self.approximate.position[:] = State.blank(self.target.size), position
        state.position[:] = position[: self.target.size]
        return self._completed(state, depth + layout.FROM_POSITION)

    def position(self, point: np.ndarray) -> np.ndarray:
        """With the variables that are held."""
        self.at(point, Depth.NOTHING)
        return self.approximate.position.copy()


def compile_surface(target: Target, position: np.ndarray) -> None:
    """PyTensor compiles a function when it is first called."""
    Surface(target, position, np.zeros(len(target.hierarchy.coordinates))).at_position(position)

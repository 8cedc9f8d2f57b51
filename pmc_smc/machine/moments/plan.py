"""Where a model's routines and the moment solver leave their numbers for each other: columns of a table."""

from dataclasses import dataclass

import numpy as np

from pmc_smc.machine.memory import fields
from pmc_smc.machine.simd.intrinsics import record_at
from pmc_smc.machine.simd.routine import FRAME_LENGTH

ROUTINES = ("begin", "predict", "aim")  # And `sensor0`, `sensor1` and so on, one for each observed part.


@dataclass(frozen=True)
class MomentColumns:
    """The first column of each run. n counts the states, m the shocks and k the sensors."""

    # The solver's own.
    site: int  # (k, 2): the precision and the slope that stand for a sensor, along its aim.
    jump: int  # (n,): by how much the step's observation moved the centre.
    relief: int  # (n,): see `conserving.py`.
    variance: int  # (n,)
    loglik: int  # What the step adds.
    # Its result. See `filters/programs/tilting/tilted.py`.
    reference: int  # (n,)
    shift: int  # (m,)
    feedback: int  # (m, n)
    covariance: int  # Of the shocks that are narrowed.
    curvature: int  # (n, n): the lower triangle, row by row.
    slope: int  # (n,)
    # What the routines write or read.
    is_seen: int
    dynamics: int  # One for each entry of `Plan.dynamics`, and likewise the next three.
    loading: int
    aims: int
    pairs: int
    line: int  # (n,): how each state moves with the sensor that is being integrated.
    mean: int  # (n,)


@dataclass(frozen=True, eq=False)
class Plan:
    columns: MomentColumns
    offsets: np.ndarray  # The solver works on log(state + offset), or on the state where this is NaN.
    members: np.ndarray  # 1 for each positive state that acts on another, which may share a fixed total.
    # The entries that are not zero, as sorted pairs.
    dynamics: np.ndarray  # (new state, old state)
    loading: np.ndarray  # (shock, state)
    aims: np.ndarray  # (sensor, state)
    pairs: np.ndarray  # (state, state): the covariances on which the next mean depends.
    n_shocks: int
    n_narrowed: int
    n_sensors: int


SOLVER = np.dtype(
    [
        ("frame", "i8", FRAME_LENGTH),  # It comes first, so the record's address is also its frame's.
        *fields(" ".join((*ROUTINES, *MomentColumns.__dataclass_fields__))),
        *fields(
            "n_states n_shocks n_narrowed n_sensors n_dynamics n_loading n_aims n_pairs width table stride"
        ),
        *fields("sensors dynamics_at loading_at aims_at pairs_at", points_to=np.int64),
        *fields("offsets members matrix half turned vectors nodes", points_to=float),
    ]
)
solver_at = record_at(SOLVER)

"""The record that describes one particle filter to the compiled loop: sizes, settings and addresses."""

from enum import IntEnum
from typing import Any

import numpy as np

from pmc_smc.machine.memory import fields
from pmc_smc.machine.moments.plan import SOLVER
from pmc_smc.machine.program import SOLVER_ROUTINES
from pmc_smc.machine.simd.intrinsics import record_at
from pmc_smc.machine.simd.routine import FRAME_LENGTH


class Noise(IntEnum):
    INDEPENDENT = 0
    LATTICE = 1  # Particles are sorted before they are resampled.
    ANTITHETIC = 2


class Scheme(IntEnum):
    SYSTEMATIC = 0
    STRATIFIED = 1
    MULTINOMIAL = 2
    RESIDUAL = 3


CHOICE_BITS = 28  # The low bits of a seed, which say what filter it drives.
N_STREAMS = 2 ** (53 - CHOICE_BITS)
SEED_SCALE = 2.0**54  # From a seed to its bits. See filters/choice.py.
STREAM_SCALE = SEED_SCALE / 2**CHOICE_BITS  # From a seed to the number of its stream.
LATTICE_ROWS = 4  # Further rows of noise are independent.
FILTER_ROUTINES = ("setup", "start", "move", "look", "draws", "emission")  # The last two: count_table.py.
TWIST_ROUTINES = (*SOLVER_ROUTINES, "finish")

JOB = np.dtype(
    # The frame comes first, so a job's address is also its frame's.
    [
        ("frame", "i8", FRAME_LENGTH),
        *fields(" ".join((*FILTER_ROUTINES, *TWIST_ROUTINES, "solve_twist"))),
        *fields("n_particles width n_states n_steps last_step start_normals start_uniforms normals uniforms"),
        *fields("noise scheme check_every steering n_seeds history_origin failed_step"),
        ("lattice_steps", "i8", LATTICE_ROWS),
        *fields("seeds spare_states weights scratch normal_buffer uniform_buffer", points_to=float),
        *fields("summary history gains reference", points_to=float),  # For the last two, see pinning.py.
        *fields("ancestors order", points_to=np.int64),
        *fields("moments", points_to=SOLVER),
        *fields("crew", points_to=np.int64),
        *fields("fewest_in_slice"),  # Particles that are worth another thread. See crew.py.
        *fields("reference_stride pinned"),
        *fields("ess_threshold look_range settled_loglik loglik", float),
    ]
)

job_at = record_at(JOB)


def coarsen(bits: Any) -> Any:
    """Round the bits of a float to 12 significant digits.

    Parameters reach a filter by several routes that differ in the last place, and chaotic dynamics
    would blow that up into a different estimate for the same seed.
    """
    return (bits + 2**11) & -(2**12)


def coarse(values: np.ndarray) -> np.ndarray:
    return coarsen(np.ascontiguousarray(values).view(np.int64)).view(np.float64)

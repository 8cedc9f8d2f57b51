"""What makes a run of the filter loop conditional: one particle is pinned to a reference path.

At each step the pinned particle takes the reference's state, and the log weight that the reference gained
there. So nothing is asked of the filter. Its noise must be independent and its resampling multinomial,
for then the other particles are drawn just as if none were pinned.

`job.reference` is a table with a column for each state and one for the gains. `job.gains` is where a run
records what all its particles gain, as (step, particle), so that any of them can be the next reference.
"""

from typing import Any

from pmc_smc.machine.jit import helper
from pmc_smc.machine.particles.noise import derive, to_unit
from pmc_smc.machine.simd.intrinsics import floats, integers, offset


@helper
def keep_lineage(job: Any, key: int) -> None:
    """Give the pinned particle an offspring, in a random place, since the ancestors are sorted."""
    place = min(int(to_unit(derive(key, -1)) * job.n_particles), job.n_particles - 1)
    integers(job.ancestors)[place], job.pinned = job.pinned, place


@helper
def before_move(job: Any, log_weights: Any, step: int) -> None:
    carried = offset(floats(job.gains), step * job.width)
    for i in range(job.width):
        carried[i] = log_weights[i]


@helper
def after_move(job: Any, states: Any, log_weights: Any, step: int) -> None:
    gains = offset(floats(job.gains), step * job.width)
    if job.reference:
        reference, stride = offset(floats(job.reference), step), job.reference_stride
        for row in range(job.n_states):
            states[row * job.width + job.pinned] = reference[row * stride]
        log_weights[job.pinned] = gains[job.pinned] + reference[job.n_states * stride]
    for i in range(job.width):
        gains[i] = log_weights[i] - gains[i]

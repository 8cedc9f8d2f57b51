"""The records that describe a Metropolis-Hastings chain to the compiled loop."""

from enum import IntEnum

import numpy as np

from pmc_smc.machine.memory import fields
from pmc_smc.machine.simd.intrinsics import record_at


class Move(IntEnum):
    WALK = 0
    INDEPENDENT = 1  # From the mixture. After warm-up it is overrelaxed.
    AXIS = 2  # While climbing.
    REESTIMATE = 3  # While climbing: a fresh estimate that is always accepted.
    GIVEN = 4  # To the next row of the chain's table `given`.


class Task(IntEnum):
    """What the loop is asked to do. All but the first are for warm-up, and are no valid kernel."""

    SAMPLE = 0
    CLIMB = 1
    SURVEY = 2  # Record the density at given points, and stay.
    SURVEY_PRIOR = 3  # The same, with no filter run.
    JUMP = 4  # Move to a given point, unless its density is zero.


class Phase(IntEnum):
    """The parts of an iteration. Python runs them one by one when it must do a part itself."""

    PROPOSE = 1
    EVALUATE = 2
    STAGE = 4
    FILTER = 8
    DECIDE = 16
    ALL = 31
    SAMPLE_SURROGATE = 32  # Instead of the others: record a draw from the mixture, and the surrogate there.


# One series' filter. `parameters` and `covariates` are offsets into the target's output.
UNIT = np.dtype(
    fields("job parameters n_parameters covariates n_covariates substeps n_seeds choice pending")
    + fields("seeds", points_to=float)
    + fields("loglik", float)
)

# A `Surrogate`, and how many `tries` it judges. The routine `prior` is 0 if the polynomial includes it.
SURROGATE = np.dtype(
    fields("n_terms prior tries")
    + fields("centre rates shift whitening coefficients terms log_prior", points_to=float)
    + fields("parents factors prior_frame", points_to=np.int64)
    + fields("radius lowest highest", float)
)

# Coordinates that move together, the units whose seeds they refresh, and their proposals.
BLOCK = np.dtype(
    fields("size first_unit n_units seeds_refreshed shears next_axis n_components n_reparameterised")
    + fields("rejections walks independents")
    + fields("root axis_scales components partners rates", points_to=float)
    + fields("coordinates", points_to=np.int64)
    + fields("surrogate", points_to=SURROGATE)
    + fields("walk_scale independent_share noise", float)
    + fields("walk_accepted independent_accepted walk_jumps independent_jumps", float)
)

N_COUNTERS = 4  # The last fields of a chain.
CHAIN = np.dtype(
    fields("size n_outputs evaluate advance n_units n_slots slot n_sheared_by")
    + fields("task key move n_states n_trials")
    + fields("position proposal output proposed_output shear given scratch states trials", points_to=float)
    + fields("frame schedule sheared_by", points_to=np.int64)
    + fields("units", points_to=UNIT)
    + fields("blocks", points_to=BLOCK)
    + fields("log_proposal_ratio jump loglik moves accepted filter_runs longest_rejection", float)
)

SAMPLE_TAIL = 3  # A stored point is followed by its log density, its log-likelihood and its `Move`.

unit_at, block_at, surrogate_at, chain_at = map(record_at, (UNIT, BLOCK, SURROGATE, CHAIN))
UNIT_BYTES, BLOCK_BYTES = UNIT.itemsize, BLOCK.itemsize

# A mixture component is: cumulative weight, log normaliser, degrees of freedom, mean, root, inverse root.
COMPONENT_HEAD = 3
MOST_DEGREES = 64

"""The records that describe a Metropolis-Hastings chain to the compiled loop."""

from enum import IntEnum

import numpy as np

from pmc_smc.machine.simd.intrinsics import record_at


class Move(IntEnum):
    WALK = 0
    INDEPENDENT = 1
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


def _record(integers: str, reals: str) -> np.dtype:
    return np.dtype([(name, "i8") for name in integers.split()] + [(name, "f8") for name in reals.split()])


# One series' filter. `parameters` and `covariates` are offsets into the target's output.
UNIT = _record(
    "job parameters n_parameters covariates n_covariates substeps seeds n_seeds choice pending",
    "loglik",
)

# Coordinates that move together, the units whose seeds they refresh, and their proposals.
BLOCK = _record(
    "coordinates size first_unit n_units seeds_refreshed shears root axis_scales next_axis"
    " components n_components n_reparameterised rates surrogate rejections walks independents",
    "walk_scale independent_share walk_accepted independent_accepted walk_jumps independent_jumps noise",
)

# A `Surrogate`, and how many `steps` to take on it. `prior` is 0 if the polynomial includes it.
SURROGATE = _record(
    "centre rates shift whitening parents factors coefficients n_terms terms"
    " prior prior_frame log_prior steps",
    "radius lowest highest",
)

N_COUNTERS = 4  # The last fields of a chain.
CHAIN = _record(
    "position proposal size output proposed_output n_outputs evaluate frame advance units n_units blocks"
    " schedule n_slots slot shear sheared_by n_sheared_by task given key scratch move"
    " states n_states trials n_trials",
    "log_proposal_ratio jump loglik moves accepted filter_runs longest_rejection",
)

SAMPLE_TAIL = 3  # A stored point is followed by its log density, its log-likelihood and its `Move`.

unit_at, block_at, surrogate_at, chain_at = map(record_at, (UNIT, BLOCK, SURROGATE, CHAIN))
UNIT_BYTES, BLOCK_BYTES = UNIT.itemsize, BLOCK.itemsize

# A mixture component is: cumulative weight, log normaliser, degrees of freedom, mean, root, inverse root.
COMPONENT_HEAD = 3
MOST_DEGREES = 64

"""A `Kernel` as the compiled loop reads it."""

import numpy as np

from pmc_smc.machine.memory import Records, fenced
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.kernel.proposals import Mixture
from pmc_smc.mcmc.kernel.surrogate import Surrogate
from pmc_smc.mcmc.loop.chain_records import BLOCK, SURROGATE
from pmc_smc.mcmc.settings.fitting import Planning
from pmc_smc.model.flat_function import FlatFunction

# The surrogate may cost this share of a filter run and of a draw's overhead. With too few tries their noise
# would enter the acceptance ratio, and many more would gain nothing.
_SURROGATE_SHARE, _FEWEST_TRIES, _MOST_TRIES = 0.12, 8, 48


def surrogate_tries(
    mixture: Mixture, surrogate: Surrogate, prior: FlatFunction | None, run_cost: float
) -> tuple[int, float]:
    """How many proposals a surrogate should judge in a move, and rough nanoseconds for them all."""
    size = len(surrogate.centre)
    densities = (len(mixture.weights) + 3) * (30 + size**2 / 2) + 2 * len(surrogate.coefficients)
    each = 2 * (200 + 60 * size + densities + (prior.cost if prior else 0))
    affordable = _SURROGATE_SHARE * (run_cost + Planning.draw_overhead) / each
    tries = int(np.clip(affordable, _FEWEST_TRIES, _MOST_TRIES))
    return tries, tries * each


def store_kernel(chain: Records, kernel: Kernel) -> tuple[Records, list[np.ndarray]]:
    """Write a kernel into a chain's record. Gives the blocks' records, and each one's step along its axes."""
    blocks = Records(BLOCK, len(kernel.blocks))
    axis_scales = [fenced(np.ones(len(block.coordinates))) for block in kernel.blocks]
    for index, block in enumerate(kernel.blocks):
        proposal, size = block.proposal, len(block.coordinates)
        blocks.store(
            index,
            coordinates=fenced(block.coordinates),
            size=size,
            first_unit=block.units.start,
            n_units=len(block.units),
            seeds_refreshed=block.seeds_refreshed,
            shears=block.shears,
            root=fenced(np.ascontiguousarray(proposal.root)),
            axis_scales=axis_scales[index],
            walk_scale=proposal.walk_scale,
            independent_share=proposal.independent_share,
            rates=fenced(np.zeros(size)),
        )
        if mixture := proposal.mixture:
            blocks.store(index, components=fenced(table := mixture.table()), n_components=len(table))
            if proposal.is_overrelaxed or block.surrogate:
                blocks.store(index, partners=fenced(mixture.partners))
            if mixture.reparam:
                blocks.store(index, rates=mixture.reparam.rates, n_reparameterised=len(mixture.weights))
    schedule = np.repeat(np.arange(len(kernel.blocks)), [block.repeats for block in kernel.blocks])
    chain.store(blocks=blocks, schedule=fenced(schedule), n_slots=len(schedule), slot=0)
    chain.store(shear=kernel.shear, sheared_by=kernel.shared, n_sheared_by=len(kernel.shared))
    return blocks, axis_scales


def surrogate_record(
    surrogate: Surrogate, tries: int, prior: FlatFunction | None, proposal: np.ndarray
) -> Records:
    """`prior` will read the chain's `proposal`."""
    record, n_terms = Records(SURROGATE), len(surrogate.coefficients)
    terms = fenced(np.zeros(n_terms + len(surrogate.centre)))
    record.store(**vars(surrogate), n_terms=n_terms, terms=terms, tries=tries)
    if prior:
        result = fenced(prior(proposal))
        record.store(prior=prior.address, prior_frame=prior.frame(proposal, result), log_prior=result)
    return record

"""A `Kernel` as the compiled loop reads it."""

import numpy as np

from pmc_smc.mcmc.kernel.blocks import Block, Kernel
from pmc_smc.mcmc.kernel.proposals import Mixture
from pmc_smc.mcmc.kernel.surrogate import Surrogate
from pmc_smc.mcmc.loop.chain_records import BLOCK, SURROGATE
from pmc_smc.model.flat_function import FlatFunction

_SURROGATE_SHARE, _FEWEST_STEPS, _MOST_STEPS = 0.12, 5, 60  # The share is of a filter run's cost.


def store(record: np.void, **fields: float | np.ndarray) -> None:
    """Arrays go in as their addresses, so the caller must keep them alive."""
    for name, value in fields.items():
        record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value


def surrogate_steps(
    mixture: Mixture, surrogate: Surrogate, prior: FlatFunction | None, run_cost: float
) -> tuple[int, float]:
    """How many steps to take on a surrogate, and rough nanoseconds for them all."""
    size = len(surrogate.centre)
    densities = (len(mixture.weights) + 3) * (30 + size**2 / 2) + 2 * len(surrogate.coefficients)
    step = 200 + 60 * size + densities + (prior.cost if prior else 0)
    fewest = min(_FEWEST_STEPS + size, 2.5 * _FEWEST_STEPS)
    steps = int(np.clip(_SURROGATE_SHARE * run_cost / step, fewest, _MOST_STEPS))
    return steps, steps * step


class KernelRecords:
    """Writes a kernel into a chain's record, and owns all that the record then points to."""

    def __init__(self, kernel: Kernel, chain: np.void) -> None:
        self._chain, self._arrays = chain, list[np.ndarray]()
        self.blocks = np.zeros(len(kernel.blocks), BLOCK)
        self.axis_scales = [np.ones(len(block.coordinates)) for block in kernel.blocks]
        self.schedule = np.repeat(np.arange(len(kernel.blocks)), [block.repeats for block in kernel.blocks])
        for record, block, scales in zip(self.blocks, kernel.blocks, self.axis_scales, strict=True):
            self._fill(record, block, scales)
        self._store(chain, blocks=self.blocks, schedule=self.schedule, n_slots=len(self.schedule), slot=0)
        self._store(chain, shear=kernel.shear, sheared_by=kernel.shared, n_sheared_by=len(kernel.shared))

    def _store(self, record: np.void, **fields: float | np.ndarray) -> None:
        self._arrays += [value for value in fields.values() if isinstance(value, np.ndarray)]
        store(record, **fields)

    def _fill(self, record: np.void, block: Block, axis_scales: np.ndarray) -> None:
        proposal, size = block.proposal, len(block.coordinates)
        self._store(
            record,
            coordinates=block.coordinates,
            size=size,
            first_unit=block.units.start,
            n_units=len(block.units),
            seeds_refreshed=block.seeds_refreshed,
            shears=block.shears,
            root=np.ascontiguousarray(proposal.root),
            axis_scales=axis_scales,
            walk_scale=proposal.walk_scale,
            independent_share=proposal.independent_share,
            rates=np.zeros(size),
        )
        if mixture := proposal.mixture:
            self._store(record, components=(table := mixture.table()), n_components=len(table))
            if mixture.reparam:
                self._store(record, rates=mixture.reparam.rates, n_reparameterised=len(mixture.weights))

    def add_surrogate(
        self, surrogate: Surrogate, steps: int, prior: FlatFunction | None, proposal: np.ndarray
    ) -> None:
        """For a kernel of one block. `prior` will read the chain's `proposal`."""
        record, n_terms = np.zeros(1, SURROGATE), len(surrogate.coefficients)
        terms = np.zeros(n_terms + len(surrogate.centre))
        self._store(record[0], **vars(surrogate), n_terms=n_terms, terms=terms, steps=steps)
        if prior:
            result = prior(proposal)
            self._store(
                record[0], prior=prior.address, prior_frame=prior.frame(proposal, result), log_prior=result
            )
        self._store(self.blocks[0], surrogate=record)

"""Run many short series in one compiled call, since a call from Python costs more than each of them."""

import numpy as np

from pmc_smc.machine.jit import native
from pmc_smc.machine.particles.job import job_at
from pmc_smc.machine.particles.particle_filter import NANOSECONDS_PER_CALL, ParticleFilter
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE, call, integers


def _advance_all(addresses: int, count: int, advance: int) -> None:
    for index in range(count):
        address = integers(addresses)[index]
        call(advance, address, 0, job_at(address).last_step + 1)


def run_in_turn(loaded: ParticleFilter, series: np.ndarray) -> np.ndarray:
    """As `loaded.run` for each of these series."""
    if len(series) == 1:
        return np.array([loaded.run(series[0])])
    longest = series[np.argmax(loaded.jobs["last_step"][series])]
    at_once = int(NANOSECONDS_PER_CALL / loaded.cost(loaded.jobs["width"][series].max(), longest))
    if not at_once:
        return np.array(list(map(loaded.run, series)))
    addresses, run = loaded.addresses[series], native(_advance_all, CALL_SIGNATURE).ctypes
    for first in range(0, len(series), at_once):
        part = addresses[first : first + at_once]
        run(part.ctypes.data, len(part), loaded.advance.address)
    return loaded.jobs["loglik"][series]

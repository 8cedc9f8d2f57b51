"""Warm-up as generators, so that its work can be spread over PyMC's tuning draws."""

from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np

from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.long_runs.narration import Pace
from pmc_smc.mcmc.loop.chain_records import Task
from pmc_smc.mcmc.samples import Samples

# A stage yields how many sweeps it would like to run, and is told how many it may before the next draw.
type Stage[Result] = Generator[int, int, Result]


@dataclass
class Runner:
    chain: Chain
    rng: np.random.Generator
    sweeps_done: int = 0
    pace: Pace = field(default_factory=Pace, kw_only=True)

    def run(
        self, kernel: Kernel, sweeps: int, noise: np.ndarray | None = None
    ) -> Stage[tuple[Samples, Samples]]:
        """Gives the states and the trials. Given each block's `noise` so far, it climbs instead."""
        self.chain.load(kernel, Task.SAMPLE if noise is None else Task.CLIMB)
        self.chain.blocks["noise"] = 0 if noise is None else noise
        parts = []
        while sweeps:
            allowed = min(sweeps, (yield sweeps))
            with self.pace.timing(allowed * self.chain.sweep_cost()):
                parts.append(self.chain.observe(allowed, self.rng))
            sweeps, self.sweeps_done = sweeps - allowed, self.sweeps_done + allowed
        states, trials = map(Samples.join, zip(*parts, strict=True))
        return states, trials


def run_through[Result](stage: Stage[Result]) -> Result:
    """A stage with no pause."""
    try:
        sweeps = next(stage)
        while True:
            sweeps = stage.send(sweeps)
    except StopIteration as finished:
        return finished.value

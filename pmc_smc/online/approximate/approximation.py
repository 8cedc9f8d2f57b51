"""What an approximate method must provide, and how it notices that it has lost the posterior."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pmc_smc.online.population.cloud import Cloud
from pmc_smc.online.population.moves import Mover
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import RowStore

# The variance that the log evidence has gained over the latter half of the rows is about the squared error of
# a posterior mean in sds. Probes measure a mean better, by as many times as they lie farther out.
_LARGEST_ERROR = 0.5


@dataclass(frozen=True)
class Approximation(ABC):
    """SMC2 takes in the first `exact_rows`, to get past a vague prior. The cloud has `draws` members then."""

    problem: Problem
    draws: int

    title: ClassVar[str]
    exact_rows: ClassVar[int] = 256
    forgets: ClassVar[bool] = True  # It keeps few of the old rows, and so can never run a filter over them.
    needs_statistics: ClassVar[bool] = False
    # In the sds of an earlier row. Data that follow the model move a mean by about one, ever.
    farthest_drift: ClassVar[float] = 4.5

    def take_over(self, cloud: Cloud, rng: np.random.Generator) -> Cloud | None:
        """The cloud to go on with, or None to be asked again after twice the rows."""
        return cloud

    @abstractmethod
    def renewed(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        """A cloud with even weights, in place of one whose ESS has fallen."""

    def next_stop(self, cloud: Cloud) -> int | None:
        """The rows at which it next has work to do, whatever the ESS."""
        return None

    def at_stop(self, cloud: Cloud, mover: Mover) -> tuple[Cloud, int]:
        """The cloud after that work, and the sweeps that it took."""
        return cloud, 0

    def reported(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        """The cloud that `draws` are taken from."""
        return cloud

    def watch(self, cloud: Cloud, history: RowStore) -> None:
        """Warn if the posterior has gone where the summary of the earlier rows does not hold."""
        _, halfway_error, *_ = history["figures"][history.numbers.searchsorted(len(history) // 2)]
        allowed = _LARGEST_ERROR * (cloud.probes.least_widening if cloud.probes else 1)
        if cloud.evidence_error**2 - halfway_error**2 > allowed**2:
            self.warn("its Monte Carlo error has built up. Raise `draws` or `n_particles`, or use")
        # The rows at powers of two are always kept.
        rows = 2 ** np.arange((cloud.exact_rows - 1).bit_length(), (len(history) - 1).bit_length())
        earlier, latest = (
            history["summaries"][history.numbers.searchsorted(rows)],
            history["summaries"][-1, 0],
        )
        if np.any(
            np.abs(latest - earlier[:, 0]) > self.farthest_drift * earlier[:, 1] + 1e-9 * np.abs(latest)
        ):
            self.warn("it has moved far from where it was. Check the model and its priors, or use")

    def warn(self, cause: str) -> None:
        warnings.warn(
            f'{self.title} may have lost the posterior, as {cause} method="smc2".',
            RuntimeWarning,
            stacklevel=7,
        )

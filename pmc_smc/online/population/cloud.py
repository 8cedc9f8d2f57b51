"""The weighted cloud, and the evidence that its weights hold.

The mean of the weights estimates the evidence. Members lie in groups that are resampled apart, each keeping
its own mean weight, so the spread between groups measures the error, however well or badly the moves mix
(Durham and Geweke's scheme). When groups have drifted far apart they are pooled, and the variance that
they had shown is banked.
"""

import math
from dataclasses import dataclass, fields, replace

import numpy as np

from pmc_smc.machine.simd.emit import padded
from pmc_smc.online.population.cloud_weights import GROUPS, group_variance, normalise
from pmc_smc.online.population.probes import Probes

_POOLED_SPREAD = 0.25  # The squared coefficient of variation of the groups' weights.


@dataclass(frozen=True)
class Members:
    """Each array has a row for each parameter value."""

    position: np.ndarray  # On the unconstrained scale.
    log_prior: np.ndarray
    log_others: np.ndarray  # Of the terms besides the series.
    parameters: np.ndarray  # (member, series, column)
    filters: np.ndarray  # (member, series, row length)
    loglik: np.ndarray
    loglik_before: np.ndarray  # Without the last row.
    aside: np.ndarray  # The filters of the other state-space variables, flat. They count in `log_others`.

    @classmethod
    def of(
        cls,
        position: np.ndarray,
        inputs: tuple[np.ndarray, ...],
        filters: np.ndarray,
        others: list[np.ndarray],
    ) -> Members:
        """From `Problem.inputs`, and the filters of the variable that is followed and of the `others`."""
        (log_prior, log_others, parameters), count = inputs, len(position)
        loglik, *rest = (each[..., -1].sum(axis=1) for each in (filters, *others))
        aside = np.hstack([np.empty((count, 0)), *(each.reshape(count, -1) for each in others)])
        return cls(
            position, log_prior, sum(rest, log_others), parameters, filters, loglik, loglik.copy(), aside
        )

    @property
    def log_posterior(self) -> np.ndarray:
        return self.log_prior + self.log_others + self.loglik

    def take(self, chosen: np.ndarray) -> Members:
        return Members(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def at(
        self, position: np.ndarray, log_prior: np.ndarray, log_others: np.ndarray, parameters: np.ndarray
    ) -> Members:
        """The same filters under other parameters, which no exact method allows."""
        return replace(
            self, position=position, log_prior=log_prior, log_others=log_others, parameters=parameters
        )

    def put(self, places: np.ndarray, others: Members) -> None:
        for field in fields(self):
            getattr(self, field.name)[places] = getattr(others, field.name)


@dataclass(frozen=True)
class Cloud:
    members: Members
    log_weights: np.ndarray
    n_particles: int  # In each filter.
    n_rows: int  # How many rows the filters have seen.
    banked_variance: float = 0.0  # Of the log evidence, besides what the groups show now.
    n_fitted: int = 0  # If the filters began as fitted ones, the particles that those had.
    started_at: int = 0  # And the rows that those covered. Otherwise, those last checked or refitted.
    drawn_ess: float = 1.0  # The ESS that it had when it was drawn, as a share, if it was topped up.
    exact_rows: int = 0  # If an approximate method has taken over, the rows before it did.
    probes: Probes | None = None  # If the filters run there, and not where the members lie.

    @property
    def weights(self) -> Weights:
        return Weights.of(self.log_weights)

    @property
    def evidence_error(self) -> float:
        return math.sqrt(self.banked_variance + group_variance(self.weights.shares))


@dataclass(frozen=True)
class Weights:
    shares: np.ndarray
    log_mean: float
    ess_share: float  # The effective sample size as a share of the members; zero if none has weight.

    @classmethod
    def of(cls, log_weights: np.ndarray) -> Weights:
        shares = np.zeros(padded(len(log_weights)))
        return cls(shares[: len(log_weights)], *normalise(log_weights, shares))


def gain(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """`new - old` for log densities, where what was impossible stays so."""
    return new - np.where(old > -np.inf, old, np.inf)


def systematic(shares: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    cumulative = np.cumsum(shares)
    return np.searchsorted(cumulative, (np.arange(1, count + 1) - rng.random()) / count * cumulative[-1])


def resampled(cloud: Cloud, rng: np.random.Generator) -> Cloud:
    """The cloud with equal weights inside each group, in arrays of its own."""
    variance, by_group = group_variance(cloud.weights.shares), cloud.log_weights.reshape(GROUPS, -1)
    pooled = variance * (GROUPS - 1) > _POOLED_SPREAD or by_group.max(axis=1).min() == -np.inf
    groups = [cloud.weights] if pooled else [Weights.of(group) for group in by_group]
    size = len(groups[0].shares)
    chosen = [size * number + systematic(group.shares, size, rng) for number, group in enumerate(groups)]
    return replace(
        cloud,
        members=cloud.members.take(np.concatenate(chosen)),
        log_weights=np.repeat([group.log_mean for group in groups], size),
        banked_variance=cloud.banked_variance + (variance if pooled else 0),
        drawn_ess=1.0,
    )

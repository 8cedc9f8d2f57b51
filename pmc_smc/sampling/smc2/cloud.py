"""The weighted cloud, and the evidence that its weights hold.

The mean of the weights estimates the evidence. Members lie in groups that are resampled apart, each keeping
its own mean weight, so the spread between groups measures the error, however well or badly the moves mix
(Durham and Geweke's scheme). When groups have drifted far apart they are pooled, and the variance that
they had shown is banked.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

GROUPS = 16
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

    @property
    def log_posterior(self) -> np.ndarray:
        return self.log_prior + self.log_others + self.loglik

    def take(self, chosen: np.ndarray) -> "Members":
        return Members(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def put(self, places: np.ndarray, others: "Members") -> None:
        for field in fields(self):
            getattr(self, field.name)[places] = getattr(others, field.name)


@dataclass(frozen=True)
class Cloud:
    members: Members
    log_weights: np.ndarray
    n_particles: int  # In each filter.
    n_rows: int  # How many rows the filters have seen.
    banked_variance: float = 0.0  # Of the log evidence, besides what the groups show now.


@dataclass(frozen=True)
class Weights:
    """Members lie along the last axis. Each row's figures are the same whatever rows are beside it."""

    shares: np.ndarray
    log_mean: np.ndarray

    @classmethod
    def of(cls, log_weights: np.ndarray) -> "Weights":
        top = np.maximum(log_weights.max(axis=-1, keepdims=True), np.finfo(float).min)
        weights = np.exp(log_weights - top)
        total = weights.sum(axis=-1, keepdims=True)
        with np.errstate(divide="ignore"):
            return cls(weights / np.maximum(total, 1), (top + np.log(total / weights.shape[-1]))[..., 0])

    @cached_property
    def ess_share(self) -> np.ndarray:
        """The effective sample size as a share of the members; zero if none has weight."""
        squares = np.square(self.shares).sum(axis=-1) * self.shares.shape[-1]
        return (squares > 0) / np.maximum(squares, 1)

    @property
    def group_variance(self) -> np.ndarray:
        """Of `log_mean`, from the spread between groups."""
        groups = self.shares.reshape(*self.shares.shape[:-1], GROUPS, -1).sum(axis=-1)
        return np.square(groups - 1 / GROUPS).sum(axis=-1) * GROUPS / (GROUPS - 1)


def gain(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """`new - old` for log densities, where what was impossible stays so."""
    return new - np.where(old > -np.inf, old, np.inf)


def systematic(shares: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    cumulative = np.cumsum(shares)
    return np.searchsorted(cumulative, (np.arange(1, count + 1) - rng.random()) / count * cumulative[-1])


def resampled(cloud: Cloud, rng: np.random.Generator) -> Cloud:
    """The cloud with equal weights inside each group, in arrays of its own."""
    variance = float(Weights.of(cloud.log_weights).group_variance)
    pooled = variance * (GROUPS - 1) > _POOLED_SPREAD or np.any(
        cloud.log_weights.reshape(GROUPS, -1).max(axis=1) == -np.inf
    )
    groups = Weights.of(cloud.log_weights.reshape(1 if pooled else GROUPS, -1))
    size = groups.shares.shape[1]
    chosen = [size * group + systematic(shares, size, rng) for group, shares in enumerate(groups.shares)]
    return replace(
        cloud,
        members=cloud.members.take(np.concatenate(chosen)),
        log_weights=np.repeat(groups.log_mean, size),
        banked_variance=cloud.banked_variance + variance * pooled,
    )

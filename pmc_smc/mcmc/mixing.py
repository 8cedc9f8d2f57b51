"""How fast a chain mixes: measured from its states, or predicted from its proposals."""

import numpy as np

_MOVED = 0.8  # Sds. The means of two rounds of one posterior seldom differ by so much.


def autocorrelation_time(points: np.ndarray) -> float:
    """The longest integrated autocorrelation time among the columns, by Geyer's initial positive sequence."""
    n = len(points)
    centred = points - points.mean(axis=0)
    if not centred.size:
        return 1.0
    covariances = np.fft.irfft(np.abs(np.fft.rfft(centred, 2 * n, axis=0)) ** 2, axis=0)[: n - n % 2]
    if not np.all(covariances[0] > 0):
        return float(n)
    pairs = np.minimum.accumulate(np.maximum(covariances[::2] + covariances[1::2], 0), axis=0)
    return float(max(1.0, np.max(2 * pairs.sum(axis=0) / covariances[0] - 1)))


def slowest_time(points: np.ndarray) -> float:
    """The longest autocorrelation time among many columns, whose largest estimate would be far too long.

    Each half of the states picks the column that the other half measures.
    """
    halves = np.array_split(points, 2)
    with np.errstate(invalid="ignore"):
        picks = [np.argmin(np.diff(half, axis=0).var(axis=0) / half.var(axis=0)) for half in halves]
    return float(np.mean([autocorrelation_time(h[:, [i]]) for h, i in zip(halves, picks[::-1], strict=True)]))


def independent_time(log_target: np.ndarray, log_proposal: np.ndarray, log_source: np.ndarray) -> float:
    """An independent sampler's autocorrelation time, from unnormalised densities at draws from a source.

    A state where target over proposal is r is left with probability a = E[min(1, r' / r)] over the
    proposal, and so counts (2 - a) / a times.
    """
    order = np.argsort(log_target - log_proposal)
    target, proposal = (_normalised((density - log_source)[order]) for density in (log_target, log_proposal))
    leaving = np.cumsum(proposal[::-1])[::-1] + (np.cumsum(target) - target) * proposal / (target + 1e-300)
    return float(target @ (2 / np.clip(leaving, 1e-6, 1) - 1))


def _normalised(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_share(time: float, sweeps: np.ndarray) -> np.ndarray:
    """The ESS for each draw of so many sweeps, given a sweep's `time` and a geometric decay."""
    correlations = ((time - 1) / (time + 1)) ** sweeps
    return (1 - correlations) / (1 + correlations)


def has_moved(before: np.ndarray, now: np.ndarray) -> bool:
    return bool(np.any(np.abs(now.mean(axis=0) - before.mean(axis=0)) > _MOVED * now.std(axis=0)))

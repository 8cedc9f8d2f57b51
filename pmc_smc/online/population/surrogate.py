"""A cheap stand-in for the likelihood, for many parameters. It only decides where filters are run.

It is a regression on the members' log-likelihoods. In a panel each series has its own, in the few inputs that
it depends on, so a hierarchy's funnel is left to the exact prior.
"""

import numpy as np

from pmc_smc.mcmc.kernel.proposals import n_coefficients
from pmc_smc.mcmc.kernel.quadratic import Quadratic
from pmc_smc.online.population.cloud import Members

FEWEST_PARAMETERS = 5  # With fewer, most proposals are accepted and a move takes about three sweeps.
_MEMBERS_PER_COEFFICIENT = 5
_LARGEST_MISFIT = (
    1.0  # A variance. That of the log ratio of the posterior to a fitted mixture is seldom more.
)


class _Regression:
    """Quadratic in the standardised inputs and, given enough members, their squares. Level far out."""

    def __init__(self, inputs: np.ndarray, logliks: np.ndarray, shares: np.ndarray) -> None:
        self._columns = np.flatnonzero(np.ptp(inputs, axis=0))
        varying = inputs.T[self._columns]
        self._range = varying.min(axis=1, keepdims=True), varying.max(axis=1, keepdims=True)
        self._has_squares = len(inputs) >= _MEMBERS_PER_COEFFICIENT * n_coefficients(2 * len(varying))
        values = self._unbounded(inputs)
        self._mean = shares @ values
        self._sd = np.sqrt(shares @ np.square(values - self._mean))
        self.quadratic = Quadratic.through(self._features(values), logliks, shares)
        self._top = logliks.max()  # Far from the members a polynomial may rise without end.

    def _unbounded(self, inputs: np.ndarray) -> np.ndarray:
        values = inputs.T[self._columns].clip(*self._range)
        return np.log(values, out=values, where=self._range[0] > 0).T

    def _features(self, values: np.ndarray) -> np.ndarray:
        white = (values - self._mean) / self._sd
        return np.hstack([white, white**2]) if self._has_squares else white

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return np.minimum(self.quadratic(self._features(self._unbounded(inputs))), self._top)


class CloudSurrogate:
    def __init__(self, members: Members, shares: np.ndarray) -> None:
        positions, parameters = members.position[shares > 0], members.parameters[shares > 0]
        varies = np.ptp(parameters, axis=0) > 0
        self._by_series = len(varies) > 1 and varies.sum(axis=1).max() < positions.shape[1]
        logliks = members.filters[..., -1].T if self._by_series else members.loglik[None]
        pairs = zip(self._inputs(positions, parameters), logliks[:, shares > 0], strict=True)
        self._parts = [_Regression(*pair, shares[shares > 0] / shares.sum()) for pair in pairs]
        self.misfit = sum(part.quadratic.misfit for part in self._parts)

    def _inputs(self, positions: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        return parameters.swapaxes(0, 1) if self._by_series else positions[None]

    def __call__(self, positions: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        pairs = zip(self._parts, self._inputs(positions, parameters), strict=True)
        return np.sum([part(inputs) for part, inputs in pairs], axis=0)


def surrogate_of(members: Members, shares: np.ndarray) -> CloudSurrogate | None:
    """One that fits the weighted members, if it is worth having."""
    shares, size = shares * np.isfinite(members.log_posterior), members.position.shape[1]
    if size < FEWEST_PARAMETERS or members.aside.size or np.count_nonzero(shares) < n_coefficients(size):
        return None
    return surrogate if (surrogate := CloudSurrogate(members, shares)).misfit < _LARGEST_MISFIT else None

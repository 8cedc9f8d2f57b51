"""The current state, as the filters of a cloud hold it: particles, a Gaussian or a table of probabilities."""

import numpy as np
from scipy.special import softmax

from pmc_smc.exact.diffuse_span import CANCELLED
from pmc_smc.exact.kalman_states import draw_noise
from pmc_smc.filters.programs.exact import unpack_gaussian, unpack_regression
from pmc_smc.model.structure import FiniteSystem, LinearSystem
from pmc_smc.online.population.cloud import Cloud
from pmc_smc.online.problem import Problem


def _atoms(problem: Problem, filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values as (member, series, state, atom), and their probabilities as (member, series, atom)."""
    states, log_weights, _, _ = problem.parts(filters)
    if isinstance(problem.exact, FiniteSystem):
        return np.broadcast_to(np.arange(float(states.shape[2])), states.mT.shape), states[..., 0]
    shares = softmax(log_weights, axis=-1)
    return np.where(shares[:, :, None] > 0, states, 0.0), shares


def _gaussians(problem: Problem, filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means and covariances. A mean is NaN while a diffuse start leaves its state unknown."""
    flat, description = problem.parts(filters).states[..., 0], problem.spec.description
    means, covariances = unpack_gaussian(flat, description.layout.size)
    if not (n_flat := len(description.diffuse)):
        return means, covariances
    responses, triangle = unpack_regression(flat, description.layout.size, n_flat)
    is_open = (np.diagonal(triangle, axis1=-2, axis2=-1) == 0)[..., None]
    inverse = np.linalg.inv(triangle[..., :-1] + is_open * np.eye(n_flat)).mT
    effects = inverse @ responses
    is_unknown = (is_open & (np.abs(effects) > CANCELLED * (np.abs(inverse) @ np.abs(responses)))).any(
        axis=-2
    )
    means = np.where(is_unknown, np.nan, means - np.vecmat(triangle[..., -1], effects))
    return means, covariances + effects.mT @ effects


def state_moments(problem: Problem, cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation, as (series, state), over the whole posterior."""
    shares = cloud.weights.shares
    filters, shares = cloud.members.filters[shares > 0], shares[shares > 0]
    if isinstance(problem.exact, LinearSystem):
        means, covariances = _gaussians(problem, filters)
        variances = np.diagonal(covariances, axis1=2, axis2=3)
    else:
        values, chances = _atoms(problem, filters)
        means = np.einsum("msia,msa->msi", values, chances)
        variances = np.einsum("msia,msa->msi", np.square(values - means[..., None]), chances)
    mean = np.average(means, axis=0, weights=shares)
    return mean, np.sqrt(
        np.average(np.maximum(variances, 0) + np.square(means - mean), axis=0, weights=shares)
    )


def draw_states(problem: Problem, cloud: Cloud, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One draw from each of the `chosen` members, as (draw, series, state)."""
    members, owners = np.unique(chosen, return_inverse=True)
    filters = cloud.members.filters[members]
    if isinstance(problem.exact, LinearSystem):
        means, covariances = (part[owners] for part in _gaussians(problem, filters))
        covariances = covariances.reshape(-1, *covariances.shape[2:])
        return means + draw_noise(covariances, len(covariances), rng).reshape(means.shape)
    values, chances = _atoms(problem, filters)
    # Each filter's cumulative chances follow the last one's, so that one search serves them all.
    n_members, n_series, n_atoms = chances.shape
    numbers, cumulative = np.arange(n_members * n_series).reshape(-1, n_series), chances.cumsum(axis=2)
    cumulative = 2 * numbers[..., None] + cumulative / cumulative[..., -1:]
    points = 2 * numbers[owners] + 1 - rng.random((len(owners), n_series))
    picks = cumulative.ravel().searchsorted(points) % n_atoms
    return values[owners[:, None], np.arange(n_series), :, picks]

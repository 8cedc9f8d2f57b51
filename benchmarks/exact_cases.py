"""The problems on which exact likelihoods are timed."""

from dataclasses import dataclass

import numpy as np

from benchmarks.workloads import WORKLOADS

# phi = 0.75, sigma_v = 1 and sigma_e = 0.5 on PyMC's unconstrained scale, where gradients are compared.
KALMAN_POINT = np.array([2 * np.arctanh(0.75), 0.0, np.log(0.5)])

REGIME_MOVES = np.array([[0.95, 0.03, 0.02], [0.05, 0.90, 0.05], [0.02, 0.18, 0.80]])
REGIME_MEANS = np.array([-2.0, 0.0, 2.0])


@dataclass(frozen=True)
class LinearSystem:
    """x_t ~ N(phi rotation x_{t-1}, sigma_v^2 I), y_t ~ N(design x_t, sigma_e^2), x_0 ~ N(0, initial_cov)."""

    rotation: np.ndarray
    design: np.ndarray
    initial_cov: np.ndarray
    y: np.ndarray


def linear_system(workload: str, states: int) -> LinearSystem:
    y = WORKLOADS[workload].load()
    if states == 1:
        return LinearSystem(np.eye(1), np.eye(1), np.zeros((1, 1)), y)
    rng = np.random.default_rng(states)
    # Dense, so that neither side gains from zeros.
    rotation, _ = np.linalg.qr(rng.standard_normal((states, states)))
    return LinearSystem(rotation, rng.normal(0, states**-0.5, (1, states)), np.eye(states), y)


def regime_series(length: int) -> np.ndarray:
    rng = np.random.default_rng(7)
    regimes = [0]
    for _ in range(length):
        regimes.append(rng.choice(len(REGIME_MEANS), p=REGIME_MOVES[regimes[-1]]))
    return rng.normal(REGIME_MEANS[regimes[1:]])

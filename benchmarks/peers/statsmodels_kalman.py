"""statsmodels' Kalman filter, and its gradient by complex steps."""

import numpy as np
from statsmodels.tsa.statespace.mlemodel import MLEModel

from benchmarks.exact_cases import KALMAN_POINT, LinearSystem, linear_system
from benchmarks.harness.clock import seconds_per_call


class _Model(MLEModel):
    def __init__(self, system: LinearSystem):
        states = len(system.rotation)
        super().__init__(system.y, k_states=states)
        self.rotation, self.identity = system.rotation, np.eye(states)
        self.rotated_cov = system.rotation @ system.initial_cov @ system.rotation.T
        self["design"], self["selection"] = system.design, self.identity

    def update(self, params, **options):
        params = super().update(params, **options)
        phi, (state_variance, noise_variance) = np.tanh(params[0] / 2), np.exp(2 * params[1:])
        state_cov = state_variance * self.identity
        self["transition"], self["state_cov"] = phi * self.rotation, state_cov
        self["obs_cov", 0, 0] = noise_variance
        # statsmodels starts from x_1, one move after x_0.
        self.ssm.initialize_known(np.zeros(self.k_states), phi**2 * self.rotated_cov + state_cov)


def kalman(workload: str, states: int, budget: float) -> dict:
    model = _Model(linear_system(workload, states))
    return {
        "loglik": model.loglike(KALMAN_POINT),
        "gradient": model.score(KALMAN_POINT),
        "loglik_seconds": seconds_per_call(lambda: model.loglike(KALMAN_POINT), budget),
        "gradient_seconds": seconds_per_call(lambda: model.score(KALMAN_POINT), budget),
    }

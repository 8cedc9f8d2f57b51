"""hmmlearn's forward recursion, in the faster of its two implementations."""

import numpy as np
from hmmlearn.hmm import GaussianHMM

from benchmarks.exact_cases import REGIME_MEANS, REGIME_MOVES, regime_series
from benchmarks.harness.clock import seconds_per_call


def forward(length: int, budget: float) -> dict:
    y = regime_series(length)[:, None]

    def measure(implementation: str) -> dict:
        model = GaussianHMM(len(REGIME_MEANS), implementation=implementation)
        model.transmat_, model.means_ = REGIME_MOVES, REGIME_MEANS[:, None]
        model.covars_ = np.ones_like(model.means_)
        model.startprob_ = np.linalg.matrix_power(REGIME_MOVES, 1024)[0]
        return {"loglik": model.score(y), "loglik_seconds": seconds_per_call(lambda: model.score(y), budget)}

    return min(map(measure, ("scaling", "log")), key=lambda result: result["loglik_seconds"])

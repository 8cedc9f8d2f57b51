"""Ancestors are in range, alive, and as many on average as their weights say."""

import numba
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pmc_smc.machine.particles.job import Scheme
from pmc_smc.machine.particles.resampling import resample
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import floats, integers

KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, 4000)
WEIGHTS = st.lists(st.just(0.0) | st.floats(1e-300, 1), min_size=1, max_size=40).filter(any)


def _resample_at(ancestors, weights, n, total, scheme, scratch, key):
    resample(integers(ancestors), floats(weights), n, total, scheme, floats(scratch), key)


@pytest.fixture(scope="module")
def offspring():
    compiled = numba.njit(_resample_at)

    def count(weights, scheme, keys, total=None):
        n, weights = len(weights), np.array(weights)
        ancestors, scratch = np.empty((len(keys), n + 1), dtype=np.int64), np.empty(2 * n + 4 * WIDTH)
        for row, key in zip(ancestors, keys, strict=True):
            total = total or weights.sum()
            compiled(row.ctypes.data, weights.ctypes.data, n, total, int(scheme), scratch.ctypes.data, key)
        assert ((ancestors[:, :n] >= 0) & (ancestors[:, :n] < n)).all()
        return (ancestors[:, :n, None] == np.arange(n)).sum(axis=1)

    return count


@pytest.mark.parametrize("scheme", Scheme)
@given(weights=WEIGHTS)
@example(weights=[0.1] * 10 + [0.0])
@example(weights=[0.0, 1.0, 1.0, 1.0, 0.0, 3.0])
def test_a_particle_of_zero_weight_is_never_chosen(offspring, scheme, weights):
    weights = np.array(weights) / max(weights)
    counts, expected = offspring(weights, scheme, KEYS[:20]), len(weights) * weights / weights.sum()
    assert not counts[:, weights == 0].any()
    if scheme in (Scheme.SYSTEMATIC, Scheme.RESIDUAL):
        assert (counts >= np.floor(expected - 1e-9)).all()
    if scheme is Scheme.SYSTEMATIC:
        assert (counts <= np.ceil(expected + 1e-9)).all()


@pytest.mark.parametrize("scheme", Scheme)
def test_weights_that_sum_to_just_below_their_total_never_reach_a_dead_last_particle(offspring, scheme):
    # A key of -1 puts the systematic points as far to the right as they go.
    counts = offspring([0.25, 0.25, 0.5 - 1e-16, 0.0], scheme, [-1, 0, *KEYS], total=1.0)
    assert not counts[:, -1].any()


@pytest.mark.parametrize("scheme", Scheme)
def test_offspring_are_in_proportion_to_weight(offspring, scheme):
    weights = np.array([0.02, 1.0, 0.0, 0.37, 0.11, 0.6, 0.25, 0.9, 0.05])
    counts = offspring(weights, scheme, KEYS)
    error = counts.std(axis=0) / len(KEYS) ** 0.5
    assert (abs(counts.mean(axis=0) - len(weights) * weights / weights.sum()) <= 4 * error).all()

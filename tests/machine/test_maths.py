"""The vector maths over the whole float range, on this processor and on one without AVX2."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from pmc_smc.machine.simd import maths
from pmc_smc.symbolic.expr import Expr, Source, leaf
from tests.machine.lanes import in_lanes

X, Y = leaf(Source.STATE, 0), leaf(Source.STATE, 1)
EDGES = np.array(
    [0, 5e-324, 2.0**-1022, 1e-300, 0.5, 1 - 2.0**-53, 1, 2, 8, 708, 709.78, 745, 1e300, np.inf, np.nan]
)
SWEEP = np.concatenate(
    [
        EDGES,
        -EDGES,
        np.random.default_rng(0).integers(2**64, size=20_000, dtype=np.uint64).view(float),
        np.linspace(-760, 760, 20_001),
        np.linspace(-3, 10, 20_001),
    ]
)
# The reference, and the absolute error that is allowed beside a few units in the last place.
UNARY = {
    "exp": (np.exp, 1e-323),
    "expm1": (np.expm1, 0),
    "log": (np.log, 0),
    "log1p": (np.log1p, 0),
    "expit": (lambda x: np.where(x < -700, np.exp(x), special.expit(x)), 1e-323),
    "log_expit": (special.log_expit, 1e-323),
    "gammaln": (
        lambda x: np.where(
            abs(x) < 1e-300, -np.log(abs(x)), special.gammaln(np.where(np.isinf(x), np.inf, x))
        ),
        2e-14,
    ),
}


def assert_accurate(name, x):
    reference, slack = UNARY[name]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            in_lanes([Expr(name, (X,))], x)[0], reference(x), rtol=8 * 2.0**-52, atol=slack
        )


@pytest.mark.parametrize("name", UNARY)
def test_a_function_over_a_sweep_of_all_floats(name):
    assert_accurate(name, SWEEP)


@given(st.sampled_from(list(UNARY)), st.lists(st.floats(), min_size=1, max_size=17))
def test_a_function_whatever_the_other_lanes_hold(name, values):
    assert_accurate(name, np.array(values))


@pytest.mark.parametrize("name", ["maximum", "minimum", "power"])
def test_a_function_of_two_values(name):
    x, y = (axis.ravel() for axis in np.meshgrid(*[[*EDGES, *-EDGES[1:], 0.3, 3]] * 2))
    with np.errstate(all="ignore"):
        # A power inherits the rounding of its logarithm, which can be as large as 745.
        expected = getattr(np, name)(x, y)
    np.testing.assert_allclose(
        in_lanes([Expr(name, (X, Y))], x, y)[0], expected, rtol=2 * 745 * 2.0**-52, atol=1e-323
    )


def test_the_normal_quantile_out_to_the_last_uniform():
    tail = np.round(np.geomspace(1, 2.0**52, 20_000)) * 2.0**-53
    u = np.concatenate([tail, 1 - tail, np.linspace(0.001, 0.999, 20_000)])
    quantiles = in_lanes([maths.normal_at_depth(maths.tail_depth(X))], u)[0]
    np.testing.assert_allclose(quantiles, special.ndtri(u), rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_a_build_for_a_generic_processor_is_as_accurate():
    script = """
import numba
from tests.machine import test_maths as tests
assert numba.config.CPU_NAME == "generic"
for name in tests.UNARY:
    tests.assert_accurate(name, tests.SWEEP)
tests.test_the_normal_quantile_out_to_the_last_uniform()

import pmc_smc as smc
from tests import building, oracles
y = [0.3, -0.8, 1.1, 0.4]
model = building.model_of(smc.LGSS, 0.5, 1.0, 1.0, observed=y)
oracles.assert_unbiased(building.estimates(model, filter="bootstrap"), oracles.lgss(y, 0.5, 1.0, 1.0).loglik)
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)

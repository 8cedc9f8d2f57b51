"""Random expressions give the same values in machine code as in PyTensor, and the same derivatives."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile.mode import Mode

from pmc_smc.model.description import leaves
from pmc_smc.model.lowering.lower import Lowering
from pmc_smc.symbolic.calculus import is_affine, jacobian
from pmc_smc.symbolic.expr import Source
from tests.machine.lanes import in_lanes

AS_WRITTEN = Mode("py", "minimum_compile")
X = pt.vector(shape=(3,))
STATES = leaves(Source.STATE, 3)
POINTS = np.random.default_rng(0).uniform(-2, 2, (16, 3))

# Each maps a vector of three to another, stays in its domain and keeps moderate values moderate.
UNARY = [
    *(pt.neg, pt.abs, pt.sin, pt.tanh, pt.sigmoid, pt.softplus, pt.erf, pt.arctan, pt.cumsum),
    pt.special.softmax,
    lambda a: pt.exp(pt.clip(a, -3, 3)),
    lambda a: pt.log(pt.sigmoid(a)),
    lambda a: pt.log1p(pt.exp(-pt.abs(a))),
    lambda a: 1 - pt.exp(-pt.abs(a)),
    lambda a: pt.sqrt(1 + a**2),
    lambda a: pt.gammaln(1 + pt.abs(a)),
    lambda a: a[::-1],
    lambda a: a - a.max(),
    lambda a: np.arange(9.0).reshape(3, 3) / 8 @ a,
]
BINARY = [
    *(pt.add, pt.sub, pt.mul, pt.maximum, pt.minimum, pt.logaddexp),
    lambda a, b: a / (2 * pt.exp(pt.tanh(b))),
    lambda a, b: pt.log((1 + a**2) * pt.exp(pt.tanh(b))),
    lambda a, b: (1 + pt.abs(a)) ** pt.tanh(b),
    lambda a, b: pt.switch(X > 0, a, b),
    lambda a, b: a[1].set(b[2]),
    lambda a, b: a[pt.argmax(X)] * b,
]
EXPRESSIONS = st.recursive(
    st.sampled_from([X, X[[1, 2, 0]], X[[2, 0, 1]] * np.array([0.0, 1.0, -2.5])]),
    lambda inner: (
        st.builds(lambda f, a: f(a), st.sampled_from(UNARY), inner)
        | st.builds(lambda f, a, b: f(a, b), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=6,
)


@pytest.fixture(autouse=True, scope="module")
def interpreted_inner_graphs():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


@settings(max_examples=30)
@given(EXPRESSIONS)
def test_a_random_expression_matches_pytensor(expression):
    reference = pytensor.function([X], expression, mode=AS_WRITTEN)
    compiled = in_lanes(Lowering({X: STATES})(expression), *POINTS.T)
    np.testing.assert_allclose(compiled.T, list(map(reference, POINTS)), rtol=1e-10, atol=1e-12)


@settings(max_examples=30)
@given(EXPRESSIONS)
def test_derivatives_match_differences_and_are_constant_where_affine(expression):
    lowered = Lowering({X: STATES})(expression)
    outputs, step = [*lowered, *jacobian(lowered, STATES)[:, 0]], np.array([1e-6, 0, 0])
    above, centre, below = (in_lanes(outputs, *(POINTS + sign * step).T) for sign in (1, 0, -1))
    np.testing.assert_allclose(centre[3:], (above - below)[:3] / 2e-6, rtol=1e-5, atol=1e-6)
    if is_affine(lowered, {Source.STATE}):
        np.testing.assert_allclose(np.ptp(centre[3:], axis=1), 0, atol=1e-12)

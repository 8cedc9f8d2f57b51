"""The exact likelihoods as PyTensor Ops: broadcasting, gradients, and compiled code."""

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import NullTypeGradError

from pmc_smc.exact.forward import forward_filter
from pmc_smc.exact.kalman_states import kalman_filter
from pmc_smc.model.description import leaves
from pmc_smc.model.lowering.lower import Lowering
from pmc_smc.symbolic.evaluation import evaluate
from pmc_smc.symbolic.expr import Source
from pmc_smc.variables.exact.ops import ExactLoglik, forward_loglik, kalman_loglik
from pmc_smc.variables.named.stationary import SmallSolve, stationary

pytestmark = pytest.mark.filterwarnings("error:Numba will use object mode", "error:Cannot cache")

PYTHON = pytensor.compile.Mode("py", None)


def kalman_panel(n, p):
    """Three series of unequal length; some matrices are shared and some vary."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=(3, 6, p))
    y[1, 4:] = y[2, 1, 0] = np.nan
    A, c, C, d, m0 = (rng.normal(size=s) for s in [(3, 1, n, n), (1, 6, n), (3, 6, p, n), (1, 1, p), (3, n)])
    return [
        y,
        A,
        c,
        np.eye(n)[None, None],
        C,
        d,
        np.eye(p) * rng.uniform(1, 2, (3, 1, 1, 1)),
        m0,
        np.eye(n)[None],
    ]


def forward_panel():
    rng = np.random.default_rng(0)
    return [rng.normal(size=(3, 6, 2)), rng.dirichlet([3, 3], (1, 6, 2)), rng.dirichlet([3, 3], 3)]


def symbols(arrays, static=False):
    shapes = [x.shape if static else (None, None, *x.shape[2:]) for x in arrays]
    return [pt.tensor(shape=shape) for shape in shapes]


@pytest.mark.parametrize(
    ("loglik", "one_series", "arrays", "first", "static", "mode"),
    [
        (kalman_loglik, kalman_filter, kalman_panel(2, 2), 1, False, PYTHON),
        (kalman_loglik, kalman_filter, kalman_panel(1, 1), 1, True, PYTHON),
        (forward_loglik, forward_filter, forward_panel(), 0, False, "NUMBA"),
    ],
)
def test_weighted_panel(loglik, one_series, arrays, first, static, mode):
    inputs, weights = symbols(arrays, static), np.array([1.0, -2.0, 0.5])
    value = loglik(*inputs)
    function = pytensor.function(inputs, [value, *pt.grad(value @ weights, inputs[first:])], mode=mode)
    values, *gradients = function(*arrays)
    assert_allclose(values, [one_series(*(x[s % len(x)] for x in arrays)).loglik.sum() for s in range(3)])
    for i, gradient in enumerate(gradients, first):
        direction = np.random.default_rng(i).normal(size=arrays[i].shape)
        up, down = (
            function(*arrays[:i], arrays[i] + h * direction, *arrays[i + 1 :])[0] for h in (1e-6, -1e-6)
        )
        assert gradient.shape == direction.shape
        assert_allclose(np.sum(gradient * direction), (up - down) @ weights / 2e-6, rtol=1e-5, atol=1e-6)


def test_compiled_code_takes_any_layout_and_checks_shapes():
    arrays = kalman_panel(2, 2)
    inputs = symbols(arrays)
    value = kalman_loglik(*inputs)
    function = pytensor.function(inputs, value, mode="NUMBA")
    awkward = [np.repeat(x, 2, axis=-1)[..., ::2] for x in arrays]
    awkward[1].flags.writeable = False
    assert_allclose(function(*awkward), pytensor.function(inputs, value, mode=PYTHON)(*arrays), rtol=1e-14)
    assert len(value.owner.op.kernel(value.owner).signatures) == 1
    awkward[2] = awkward[2][:, :5]
    with pytest.raises(ValueError, match="every time step"):
        function(*awkward)


def test_recursion_runs_once_and_gradient_only_on_request():
    inputs = symbols(kalman_panel(2, 2), static=True)
    value = kalman_loglik(*inputs).sum()

    def forms(outputs):
        function = pytensor.function(inputs, outputs, mode=pytensor.compile.Mode("py", "fast_run"))
        return [
            n.op.with_gradient for n in function.maker.fgraph.apply_nodes if isinstance(n.op, ExactLoglik)
        ]

    assert forms(value) == [False]
    assert forms([value, pt.grad(value, inputs[1])]) == [True]
    with pytest.raises(NullTypeGradError):
        pt.grad(value, inputs[0])


def test_wrong_number_of_axes_is_named():
    log_emission, P, p0 = forward_panel()
    with pytest.raises(ValueError, match="P has 3 axes but needs 4"):
        forward_loglik(log_emission, P[0], p0)


def test_nutpie_recovers_a_conjugate_posterior():
    y, one, zero = np.array([1.0, 2.0, 4.0]), np.ones((1, 1, 1, 1)), np.zeros((1, 1, 1))
    with pm.Model() as model:
        start = pm.Normal("start", shape=(1, 1))
        pm.Potential(
            "y", kalman_loglik(y[None, :, None], one, zero, 0 * one, one, zero, one, start, zero).sum()
        )
    compiled = nutpie.compile_pymc_model(model)
    trace = nutpie.sample(compiled, chains=2, cores=1, seed=0, progress_bar=False)
    summary = pm.stats.summary(trace, round_to="none").iloc[0]
    assert abs(summary["mean"] - y.sum() / 4) < 4 * summary["mcse_mean"]
    assert abs(summary["sd"] - 0.5) < 4 * summary["mcse_sd"]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_small_solve_pivots_and_has_gradients_in_compiled_code(transposed):
    arrays = np.array([[0.0, 2, 1], [1, 0, 3], [4, 1, 0]]), np.array([1.0, -2, 0.5])
    matrix, right = pt.matrix(), pt.vector()

    def with_gradients(solution, mode):
        outputs = [solution, *pt.grad((solution**2).sum(), [matrix, right])]
        return pytensor.function([matrix, right], outputs, mode=mode)(*arrays)

    ours = with_gradients(SmallSolve(transposed)(matrix, right), "NUMBA")
    theirs = with_gradients(pt.linalg.solve(matrix.T if transposed else matrix, right), "FAST_COMPILE")
    for found, expected in zip(ours, theirs, strict=True):
        assert_allclose(found, expected)


def test_the_compiler_lowers_a_stationary_start_for_pmh():
    moves, values = pt.tensor(shape=(2, 2)), np.array([[0.9, 0.1], [0.3, 0.7]])
    start = Lowering({moves: leaves(Source.PARAMETER, (2, 2))})(stationary(moves, 2))
    assert_allclose(evaluate(start, lambda _, column: values.flat[column]), [0.75, 0.25])

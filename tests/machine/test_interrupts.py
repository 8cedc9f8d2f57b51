"""The exact kernels run signal handlers as they go. No clock is involved: the signal is already pending."""

import _thread
import operator
import signal
from functools import partial

import numpy as np
import pytest

from pmc_smc.exact.forward import forward_kernel
from pmc_smc.exact.kalman import kalman_kernel


def kalman(n_series, steps, n):
    matrix, vector = np.eye(n)[None, None], np.zeros((1, 1, n))
    system = (0.5 * matrix, vector, matrix, matrix, vector, matrix, vector[0], matrix[0])
    return kalman_kernel(scalar=n == 1), np.zeros((n_series, steps, n)), system


def forward(n_series, steps, n):
    return (
        forward_kernel(),
        np.zeros((n_series, steps, n)),
        (np.full((1, 1, n, n), 1 / n), np.full((1, n), 1 / n)),
    )


@pytest.fixture
def call_with_ctrl_c_pending(request):
    inherited = signal.getsignal(signal.SIGINT)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def call(handler, function, *arguments):
        signal.signal(signal.SIGINT, handler)
        # `map` runs no Python between the two calls, so only the kernel can notice the signal.
        return list(map(operator.call, [_thread.interrupt_main, partial(function, *arguments)]))[1]

    return call


@pytest.mark.parametrize(
    ("problem", "sizes"),
    [
        (kalman, (1, 3000, 20)),
        (kalman, (600, 10, 12)),
        (kalman, (6, 2**20, 1)),
        (forward, (1, 40_000, 40)),
        (forward, (5000, 8, 40)),
    ],
)
def test_a_handler_runs_part_way_and_what_it_raises_ends_the_call(problem, sizes, call_with_ctrl_c_pending):
    kernel, data, system = problem(*sizes)
    changed = data.copy()
    changed[-1, -1] = 1.0
    expected = kernel(changed, *system, False)[0]
    assert expected[-1] != kernel(data, *system, False)[0][-1]

    def change_both_ends(*_):
        data[0, 0] = data[-1, -1] = 1.0

    # The first row has been read by then, and the last has not.
    np.testing.assert_array_equal(
        call_with_ctrl_c_pending(change_both_ends, kernel, data, *system, False)[0], expected
    )
    with pytest.raises(KeyboardInterrupt):
        call_with_ctrl_c_pending(signal.default_int_handler, kernel, data, *system, False)


@pytest.mark.parametrize("problem", [kalman, forward])
def test_ctrl_c_in_a_short_call_is_no_system_error(problem, call_with_ctrl_c_pending):
    kernel, data, system = problem(1, 3, 2)
    kernel(data, *system, False)
    with pytest.raises(KeyboardInterrupt):
        call_with_ctrl_c_pending(signal.default_int_handler, kernel, data, *system, False)

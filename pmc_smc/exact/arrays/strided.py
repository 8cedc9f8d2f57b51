"""Kernels that take any float64 array, and are compiled once.

Numba specialises on each argument's layout and on whether it is writable, so nine arguments could
mean hundreds of compilations. Every array converts, with no copy, to a read-only strided one.
"""

import functools
import math
from typing import Any

import numpy as np
from numba import types

from pmc_smc.machine.jit import helper, inlined

Array = np.ndarray


@functools.cache
def for_any_layout(function: Any, ndims: tuple[int, ...]) -> Any:
    """Compile a kernel whose arguments are arrays with these numbers of axes, then one small integer."""
    arrays = (types.Array(types.float64, ndim, "A", readonly=True) for ndim in ndims)
    function.compile((*arrays, types.int64))
    function.disable_compile()
    return function


@inlined
def row(array: Array, index: int) -> int:
    """Where to find `index` along a leading axis that may have length 1 and broadcast."""
    return 0 if array.shape[0] == 1 else index


@inlined
def broadcasts(length: int, full: int) -> bool:
    return length == 1 or length == full


@helper
def all_finite(array: Array) -> bool:
    finite = True
    for value in array.flat:
        finite &= math.isfinite(value)
    return finite

"""Let compiled code call Python, so that one loop serves whether or not all its parts could be compiled.

An exception cannot unwind a routine. It stays pending, later callbacks do nothing, and Python raises it
when the routine returns. For that the routine must hold the GIL: call it through `holding_gil`.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from pmc_smc.machine.jit import inlined, native
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE, call, integers

_pending = types.ExternalFunction("PyErr_Occurred", types.intp())
_handle_signals = types.ExternalFunction("PyErr_CheckSignals", types.intc())
_call_object = types.ExternalFunction("PyObject_CallNoArgs", types.intp(types.intp))
_PROTOTYPE = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 3)


class Call(NamedTuple):
    """Compiled code makes it as `call(routine, argument, 0, 1)`, for as long as `owner` is kept."""

    routine: int
    argument: int
    owner: object


NO_CALL = Call(0, 0, None)


def call_table(calls: Sequence[Call]) -> np.ndarray:
    """For `make_call`. The calls must be kept beside it."""
    return np.array([each[:2] for each in calls], np.int64)


@inlined
def make_call(table: int, index: int) -> None:
    if integers(table)[2 * index]:
        call(integers(table)[2 * index], integers(table)[2 * index + 1], 0, 1)


@inlined
def is_interrupted() -> bool:
    """Whether a callback or Ctrl-C has raised an exception."""
    return _pending() != 0 or _handle_signals() != 0


def _call_back(function: int, _: int, __: int) -> None:
    if not _pending():
        _call_object(function)


def callback(function: Callable[[], None]) -> Call:
    return Call(native(_call_back, CALL_SIGNATURE).address, id(function), function)


def holding_gil(routine: Callable[[int, int, int], None]) -> Any:
    """Compile a routine, for Python to call."""
    return _PROTOTYPE(native(routine, CALL_SIGNATURE).address)

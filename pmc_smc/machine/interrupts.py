"""Ctrl-C inside a kernel that cannot be cut into pieces, because PyTensor's compiled code calls it.

The kernel runs Python's signal handlers now and then, and passes on whatever they raise. As with any
exception, Numba does not free the arrays of the call that it ends.

A kernel that returns arrays also polls just before it does. Numba runs Python to wrap them, and would turn a
Ctrl-C that arrived there into a SystemError.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pmc_smc.machine.jit import cgutils, inlined

_OPERATIONS_BETWEEN_POLLS = 2**25  # Some tens of milliseconds: a poll may wait for another thread's GIL.
_OPERATIONS_IN_ANY_STEP = 64


@intrinsic
def poll_now(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        python = context.get_python_api(builder)

        def is_set(function: str, returns: Any) -> Any:
            declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(returns, []), function)
            return cgutils.is_not_null(builder, builder.call(declared, []))

        # A thread that Python did not start, such as nutpie's, gets no signals.
        with builder.if_then(is_set("PyGILState_GetThisThreadState", cgutils.voidptr_t)):
            gil = python.gil_ensure()
            raised = is_set("PyErr_CheckSignals", cgutils.int32_t)
            python.gil_release(gil)
            with builder.if_then(raised):
                context.call_conv.return_exc(builder)

    return types.void(), generate


@inlined
def poll_interval(operations: int) -> int:
    """How many steps of this size may pass between polls: a power of two, which `poll` needs."""
    every = 1
    while every * (operations + _OPERATIONS_IN_ANY_STEP) < _OPERATIONS_BETWEEN_POLLS:
        every *= 2
    return every


@inlined
def poll(step: int, every: int) -> None:
    if step & (every - 1) == 0 and step > 0:
        poll_now()

"""Call a compiled kernel from other Numba code, without compiling it again.

Numba copies a callee's code into each caller and optimises it anew, which for a large kernel costs
seconds in every model. A call by symbol costs nothing and, unlike a call by address, can be cached.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba.core import cgutils
from numba.extending import intrinsic

from pmc_smc.machine.jit import source_stamp


def _symbol_name(function: Any) -> str:
    """A name that is the same in every process, and changes with the kernel's source."""
    stamp = source_stamp(Path(function.py_func.__code__.co_filename))
    return f"pmc_smc_{function.__name__}_{stamp}"


def caller_key(function: Any, caller: Path, variant: object) -> str:
    """A key for caching one variant of the code in the file `caller` that calls this kernel."""
    return hashlib.sha256(repr((_symbol_name(function), source_stamp(caller), variant)).encode()).hexdigest()


@functools.cache
def by_symbol(function: Any) -> Any:
    """Link a kernel that has one signature. Compiled code calls the result with a tuple of arguments.

    A process must call this before it loads such a caller from a cache.
    """
    (compiled,) = function.overloads.values()
    name, returns, takes = _symbol_name(function), compiled.signature.return_type, compiled.signature.args
    binding.add_symbol(name, compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], takes, strict=True)
        values = [context.cast(builder, value, source, target) for value, source, target in given]
        convention = context.call_conv
        callee_type = convention.get_function_type(returns, takes)
        callee = cgutils.get_or_insert_function(builder.module, callee_type, name)
        status, result = convention.call_function(builder, callee, returns, takes, values)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    @intrinsic
    def call(typing_context: Any, arguments: Any) -> Any:
        return returns(arguments), generate

    return call

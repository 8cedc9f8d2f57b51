"""How the library's code is compiled, cached and linked. Only this module uses Numba's private names.

Numba's own cache forgets a function when its file changes, but not when a function that it calls does.
Here a key holds a hash of the module and of each of the library's modules that it imports, so stale code
cannot be found.
"""

import functools
import hashlib
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.sigutils import normalize_signature
from numba.extending import intrinsic

from pmc_smc.machine import cache

_PACKAGE = Path(__file__).parents[1]
# Never the no-NaN or no-infinity flags: -inf is a legitimate log weight.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}
_libraries: dict[str, Any] = {}


@functools.cache
def source_stamp(path: Path) -> str:
    """A hash of a module, the library's modules that it imports, and the compiler's target."""
    source = path.read_text(encoding="utf-8")
    imported = re.findall(r"^from pmc_smc\.(\w+\.[\w.]+) import", source, re.MULTILINE)
    paths = (_PACKAGE / f"{name.replace('.', '/')}.py" for name in imported)
    stamps = [source_stamp(module) for module in paths if module.exists()]
    target = (numba.__version__, numba.config.CPU_NAME, numba.config.CPU_FEATURES, numba.config.BOUNDSCHECK)
    return hashlib.sha256(repr((source, stamps, target)).encode()).hexdigest()[:20]


class _Cache(NullCache):
    """Numba's interface to the cache of one function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _key(self, signature: Any, codegen: Any) -> str:
        code = self._function.__code__
        source = source_stamp(Path(code.co_filename)), self._function.__qualname__, code.co_firstlineno
        return repr((source, signature, codegen.magic_tuple(), sys.implementation.cache_tag))

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        stored = cache.load("kernels", self._key(signature, context.codegen()))
        return stored and CompileResult._rebuild(context, *stored)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # Those are addresses in this process.
            cache.store("kernels", self._key(signature, compiled.codegen), compiled._reduce())


def kernel(function: Callable[..., Any]) -> Any:
    """Compile, on first call, a function that Python calls and that may allocate arrays.

    Functions that differ only in their closure need different `__qualname__`s, which key the cache.
    """
    dispatcher = numba.njit(function, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)
    dispatcher._cache = _Cache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only other kernels call. It cannot allocate, and counts no references."""
    return numba.njit(function, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def inlined(function: Callable[..., Any]) -> Any:
    """A `helper` that is small enough to be copied into each caller."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return numba.njit(function, _nrt=False, forceinline=True, **options)


@functools.cache
def native(function: Callable[..., Any], signature: str) -> Any:
    """Compile a plain function for calls through its `.address`, or from Python through `.ctypes`.

    A caller that holds only the address does not compile the function again into itself.
    """
    compiled: Any = CFunc(function, normalize_signature(signature), {}, {"_nrt": False, **_OPTIONS})
    compiled._cache = _Cache(function)
    compiled.compile()
    return compiled


def compile_library[Call](
    key: str, define: Callable[[ir.Module], Iterable[Call]], link: Callable[[Call], object]
) -> Callable[[str], int]:
    """Compile the LLVM functions that `define` adds to a module. The result gives each one's address by name.

    `define` returns the outside functions that they call. If the code comes from the cache, `link` is given
    each of those to make it known in this process.
    """
    with global_compiler_lock:
        codegen = cpu_target.target_context.codegen()
        key = repr((key, codegen.magic_tuple()))
        if key in _libraries:
            library = _libraries[key]
        elif stored := cache.load("models", key):
            calls, code = stored
            for call in calls:
                link(call)
            library = codegen.unserialize_library(code)
        else:
            library = codegen.create_library(key)
            library.enable_object_caching()
            calls = define(module := library.create_ir_module("routines"))
            library.add_ir_module(module)
            library.finalize()
            cache.store("models", key, (calls, library.serialize_using_object_code()))
        _libraries[key] = library
    return global_compiler_lock(library.get_pointer_to_function)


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

    Numba copies a callee's code into each caller and optimises it anew, which for a large kernel costs
    seconds in every model. A call by symbol costs nothing and, unlike a call by address, can be cached.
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

"""How the library's own kernels are compiled and cached.

Numba invalidates a cached function when its own file changes, but not when a function that it
calls does. Here the cache folder is named by a hash of the module and of every kernel module that
it imports, so a stale kernel cannot be found.
"""

import atexit
import functools
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching

_PACKAGE = Path(__file__).parents[1]
# Never the no-NaN or no-infinity flags: -inf is a legitimate log weight.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}


@functools.cache
def cache_root() -> Path:
    """The folder for compiled code, or one that lasts for this process if that is read-only."""
    root = Path(os.environ.get("PMC_SMC_CACHE_DIR") or platformdirs.user_cache_dir("pmc_smc"))
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:
        root = Path(tempfile.mkdtemp(prefix="pmc_smc"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


@functools.cache
def source_stamp(path: Path) -> str:
    """A hash of a module, the library's modules that it imports, and the compiler's target."""
    source = path.read_text(encoding="utf-8")
    imported = re.findall(r"^from pmc_smc\.(\w+\.[\w.]+) import", source, re.MULTILINE)
    paths = (_PACKAGE / f"{name.replace('.', '/')}.py" for name in imported)
    stamps = [source_stamp(module) for module in paths if module.exists()]
    target = (numba.__version__, numba.config.CPU_NAME, numba.config.CPU_FEATURES)
    return hashlib.sha256(repr((source, stamps, target)).encode()).hexdigest()[:20]


class _Locator(caching.InTreeCacheLocator):
    def get_cache_path(self) -> str:
        return str(cache_root() / self.get_source_stamp())

    def get_source_stamp(self) -> str:
        return source_stamp(Path(self._py_file))


class _CacheFiles(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _Cache(caching.FunctionCache):
    _impl_class = _CacheFiles


def kernel(function: Callable[..., Any]) -> Any:
    """Compile, on first call, a function that Python calls and that may allocate arrays."""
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
    from numba.core.ccallback import CFunc
    from numba.core.sigutils import normalize_signature

    compiled: Any = CFunc(function, normalize_signature(signature), {}, {"_nrt": False, **_OPTIONS})
    compiled._cache = _Cache(function)
    compiled.compile()
    return compiled

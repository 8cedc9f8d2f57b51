"""The stated limits, and the check that refuses a request before it takes the machine's memory."""

import psutil

MAX_PARTICLES = 10_000_000
MAX_STEPS = 100_000_000
_ALWAYS_FITS = 2**26


def require_memory(n_bytes: float, request: str, count: int = 0, limit: int = 0) -> None:
    """Refuse `request` if its `count` is past `limit`, or if `n_bytes` are not free."""
    needs = f"{request} needs {n_bytes / 1e9:,.1f} GB"
    if count > limit:
        raise ValueError(f"{needs}, and is past the limit of {limit:,}. Ask for fewer.")
    if n_bytes > _ALWAYS_FITS and n_bytes > (free := psutil.virtual_memory().available):
        raise MemoryError(f"{needs}, but {free / 1e9:,.1f} GB are free. Ask for less.")

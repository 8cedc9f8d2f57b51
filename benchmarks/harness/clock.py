"""CPU time, which other load on the machine disturbs less than wall time."""

import resource
import statistics
import time
from collections.abc import Callable


def cpu_seconds() -> float:
    """Of this process and its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed[T](call: Callable[[], T], clock: Callable[[], float] = cpu_seconds) -> tuple[T, float]:
    start = clock()
    result = call()
    return result, clock() - start


def seconds_per_call(call: Callable[[], object], budget: float, batches: int = 5) -> float:
    """The median over batches that together take about `budget` seconds, after a call to warm up."""

    def mean_of(count: int) -> float:
        start = cpu_seconds()
        for _ in range(count):
            call()
        return (cpu_seconds() - start) / count

    call()
    count = max(1, round(budget / batches / max(mean_of(1), 1e-6)))
    return statistics.median(mean_of(count) for _ in range(batches))

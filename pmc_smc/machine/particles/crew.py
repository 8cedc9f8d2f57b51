"""Share the particles of a filter's step among threads.

A particle's move depends only on its own state and its own noise. So any thread may make it, and a run gives
the same bits for any number of threads. Resampling stays with the thread that runs the filter.

A step takes microseconds, far less than waking a thread does. So each assistant spins on a slot of its own,
in which the filter offers it a slice of the particles. The filter takes back an offer that nobody has taken
up, so it never waits for an assistant that is asleep or absent.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pmc_smc.machine.jit import helper, inlined, native
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import (
    CALL_SIGNATURE,
    address_of,
    atomic_load,
    call,
    integers,
    offset,
    swap_if,
)
from pmc_smc.machine.simd.routine import FRAME_LENGTH
from pmc_smc.symbolic.expr import PER_PARTICLE

SHORTEST_SLICE = 2e3  # Nanoseconds. Handing one to another core takes a few hundred.
_MOST_THREADS = 16  # Resampling is serial, so more would gain nothing.
_SPINS = 200_000  # About a tenth of a millisecond, which spans the serial part of a step.
_NAP = 1e-3  # Seconds, after which an idle assistant looks for work again.

# The crew is a table of words. Row 0 is its head, and row k the slot of assistant k.
_ROW = 32  # A whole number of cache lines, so that no two threads spin on one.
_SIZE, _IN_USE, _YIELD = 0, WIDTH, 2 * WIDTH
_STATUS, _ROUTINE, _STEP, _COUNT, _FRAME = range(5)
_FREE, _OFFERED, _TAKEN = range(3)
_SLICED = tuple(sorted(2 * int(source) for source in PER_PARTICLE))
assert _FRAME + FRAME_LENGTH <= _ROW

_memory = np.zeros((_MOST_THREADS + 1) * _ROW, np.int64)
CREW = _memory[-_memory.ctypes.data // 8 % _ROW :]
_give_way = (
    ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
)
CREW[_SIZE], CREW[_YIELD] = 1, ctypes.cast(_give_way, ctypes.c_void_p).value
_hired = threading.Lock()


@inlined
def _serve(slot: Any) -> bool:
    """Run the slice that is on offer, unless another thread has taken it."""
    if atomic_load(slot) != _OFFERED or not swap_if(slot, _OFFERED, _TAKEN):
        return False
    call(slot[_ROUTINE], address_of(offset(slot, _FRAME)), slot[_STEP], slot[_COUNT])
    return swap_if(slot, _TAKEN, _FREE)


@helper
def _share(job: Any, frame: Any, routine: int, step: int, count: int) -> None:
    crew, blocks = integers(job.crew), job.width // WIDTH
    slices = min(atomic_load(crew), job.width // job.fewest_in_slice, blocks)
    if slices < 2 or not swap_if(offset(crew, _IN_USE), 0, 1):
        call(routine, address_of(frame), step, count)
        return
    further_steps, first = count - job.width, job.width
    for k in range(slices - 1, 0, -1):
        slot, stop = offset(crew, k * _ROW), first
        first = (blocks * k + slices - 1) // slices * WIDTH
        slot[_ROUTINE], slot[_STEP], slot[_COUNT] = routine, step, further_steps + stop - first
        for i in range(FRAME_LENGTH):
            slot[_FRAME + i] = frame[i]
        for i in _SLICED:
            slot[_FRAME + i] += 8 * first
        swap_if(slot, _FREE, _OFFERED)
    call(routine, address_of(frame), step, further_steps + first)
    for k in range(1, slices):
        _serve(offset(crew, k * _ROW))
    for k in range(1, slices):
        spins = 0
        while atomic_load(offset(crew, k * _ROW)) != _FREE:
            spins += 1
            if spins > _SPINS:  # The assistant may be waiting for this very core.
                call(crew[_YIELD], 0, 0, 0)
    swap_if(offset(crew, _IN_USE), 1, 0)


@inlined
def call_on_particles(job: Any, frame: Any, routine: int, step: int, count: int) -> None:
    """As `call`, for a routine that loops over all of a job's particles."""
    if job.width < 2 * job.fewest_in_slice:
        call(routine, address_of(frame), step, count)
    else:
        _share(job, frame, routine, step, count)


def assist(address: int, index: int, _: int) -> None:
    """Serve one slot until it has been idle for a while, or the crew has been dismissed."""
    crew, spins = integers(address), 0
    while spins < _SPINS and index < atomic_load(crew):
        spins = 0 if _serve(offset(crew, index * _ROW)) else spins + 1


@contextmanager
def assisted(threads: int) -> Iterator[None]:
    """Within this, filters with enough particles run on so many threads. A process has one crew."""
    threads, dismissed = min(threads, _MOST_THREADS), threading.Event()
    if threads < 2 or not _hired.acquire(blocking=False):
        yield
        return

    def work(index: int) -> None:
        serve(CREW.ctypes.data, index, 0)
        while not dismissed.wait(_NAP):
            serve(CREW.ctypes.data, index, 0)

    started = []
    try:
        serve, CREW[_SIZE] = native(assist, CALL_SIGNATURE).ctypes, threads
        for index in range(1, threads):
            (thread := threading.Thread(target=work, args=(index,), daemon=True)).start()
            started.append(thread)
        yield
    finally:
        CREW[_SIZE] = 1
        dismissed.set()
        _hired.release()
        for thread in started:
            thread.join()

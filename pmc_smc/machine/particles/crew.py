"""Share the particles of a filter's step among threads.

A particle's move depends only on its own state and noise, and that noise only on its index. So any thread may
make it, and a run gives the same bits for any number of threads. Resampling stays with the filter's thread.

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
from pmc_smc.machine.particles.job import job_at
from pmc_smc.machine.particles.noise import fill_slice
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
from pmc_smc.machine.simd.routine import FRAME_LENGTH, NEXT_STEP
from pmc_smc.symbolic.expr import PER_PARTICLE, Source

SHORTEST_SLICE = 2e3  # Nanoseconds. Handing one to another core takes a few hundred.
_MOST_THREADS = 16  # Resampling is serial, so more would gain nothing.
_SPINS = 500_000  # A few tenths of a millisecond, which spans the serial part of a step.
_FIRST_SPINS = 20_000  # After a nap. They span a step, and leave the core to other work if none comes.
_NAP = 1e-3  # Seconds, after which an idle assistant looks for work again.

# The crew is a table of words. Row 0 is its head, and each other row the slot for a slice.
_ROW = 64  # A whole number of cache lines, so that no two threads spin on one.
_SIZE, _SHARE, _YIELD, _IN_USE = 0, 1, 2, _ROW // 2
_STATUS, _JOB, _SPAN, _KEY, _FIRST, _STOP = range(6)
_FRAME = _ROW - FRAME_LENGTH
_NORMAL, _UNIFORM = 2 * Source.NORMAL, 2 * Source.UNIFORM
_FREE, _OFFERED, _TAKEN = range(3)
_SLICED = tuple(sorted(2 * int(source) for source in PER_PARTICLE))

_memory = np.zeros((_MOST_THREADS + 2) * _ROW, np.int64)
CREW = _memory[-_memory.ctypes.data // 8 % _ROW :]
if sys.platform == "win32":
    _give_way = ctypes.windll.kernel32.SwitchToThread
else:
    _give_way = ctypes.CDLL(None).sched_yield
CREW[_SIZE], CREW[_YIELD] = 1, ctypes.cast(_give_way, ctypes.c_void_p).value or 0
_hired = threading.Lock()


@inlined
def has_help(job: Any) -> bool:
    return job.width >= 2 * job.fewest_in_slice and atomic_load(integers(job.crew)) > 1


@inlined
def share_moves(job: Any, address: int, step: int, steps: int, key: int) -> None:
    """Move the particles through steps with no resampling between them. The job must have had help."""
    call(integers(job.crew)[_SHARE], address, step + steps * NEXT_STEP, key)


@helper
def _move_slice(frame: Any, address: int, span: int, key: int, first: int, stop: int) -> None:
    """`frame` becomes the job's, for these particles. `span` holds the first step and their number."""
    job, (steps, start) = job_at(address), divmod(span, NEXT_STEP)
    for i in range(FRAME_LENGTH):
        frame[i] = integers(address)[i]
    frame[_NORMAL], frame[_UNIFORM] = job.normal_buffer, job.uniform_buffer
    for i in _SLICED:
        frame[i] += 8 * first
    for step in range(start, start + steps):
        fill_slice(job, step, first, stop - first, key)
        call(job.move, address_of(frame), step, stop - first)


@inlined
def _slot(crew: Any, index: int) -> Any:
    return offset(crew, (1 + index) * _ROW)


@inlined
def _serve(slot: Any) -> bool:
    """Move the slice that is on offer, unless another thread has taken it."""
    if atomic_load(slot) != _OFFERED or not swap_if(slot, _OFFERED, _TAKEN):
        return False
    _move_slice(offset(slot, _FRAME), slot[_JOB], slot[_SPAN], slot[_KEY], slot[_FIRST], slot[_STOP])
    return swap_if(slot, _TAKEN, _FREE)


def share(address: int, span: int, key: int) -> None:
    """Offer a slice to each assistant, move the first, and then see that all are done."""
    job = job_at(address)
    crew, blocks, stop = integers(job.crew), job.width // WIDTH, job.width
    if not swap_if(offset(crew, _IN_USE), 0, 1):  # A filter in another thread has the crew.
        _move_slice(integers(address), address, span, key, 0, stop)
        return
    slices = min(atomic_load(crew), job.width // job.fewest_in_slice, blocks)
    for k in range(slices - 1, 0, -1):
        slot, first = _slot(crew, k), (blocks * k + slices - 1) // slices * WIDTH
        slot[_JOB], slot[_SPAN], slot[_KEY], slot[_FIRST], slot[_STOP] = address, span, key, first, stop
        swap_if(slot, _FREE, _OFFERED)
        stop = first
    _move_slice(offset(_slot(crew, 0), _FRAME), address, span, key, 0, stop)
    for k in range(1, slices):
        _serve(_slot(crew, k))
    for k in range(1, slices):
        spins = 0
        while atomic_load(_slot(crew, k)) != _FREE:
            spins += 1
            if spins > _SPINS:  # The assistant may be waiting for this very core.
                call(crew[_YIELD], 0, 0, 0)
    swap_if(offset(crew, _IN_USE), 1, 0)


def assist(address: int, index: int, _: int) -> None:
    """Serve one slot until it has been idle for a while, or the crew has been dismissed."""
    crew, spins = integers(address), _SPINS - _FIRST_SPINS
    while spins < _SPINS and index < atomic_load(crew):
        spins = 0 if _serve(_slot(crew, index)) else spins + 1


def crew_size() -> int:
    """The threads that `assisted` now allows."""
    return int(CREW[_SIZE])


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
        serve, CREW[_SHARE] = native(assist, CALL_SIGNATURE).ctypes, native(share, CALL_SIGNATURE).address
        CREW[_SIZE] = threads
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

"""A progress bar that appears only once a call has proved long."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import MofNCompleteColumn, Progress

type Advance = Callable[[int], None]

PATIENCE_SECONDS = 0.5


@contextmanager
def progress(description: str, total: int, shown: bool) -> Iterator[Advance]:
    """Gives a function to call with each amount of work done."""
    if not shown:
        yield lambda _: None
        return
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn())
    task, due = bar.add_task(description, total=total), time.monotonic() + PATIENCE_SECONDS

    def advance(done: int) -> None:
        bar.advance(task, done)
        if not bar.live.is_started and time.monotonic() >= due:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()

"""What a long fit says while it runs. The clock decides only what is said, never what is computed.

Messages go to PyMC's logger, so they show with the progress bar off, and `quiet=True` silences them.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 3.0  # Seconds before the first message, and twice as many if it cannot tell the time.
_WORTH_SAYING = 10.0  # With fewer seconds than this to go, a message would be stale before it was read.
_SOONEST, _LATEST = 15.0, 900.0  # Between these, each silence is as long as all the time before it.
_REVISED, _HASTE = 2.0, 5.0  # A forecast that was out by the first factor is corrected so much sooner.
_TICK = 0.5
_BENEFIT_OF_DOUBT = 0.02  # Seconds for which the cost model is taken to have been right.

logger = logging.getLogger("pymc")
now = time.monotonic


def in_words(seconds: float) -> str:
    """To two digits at most, in a unit that gives at least 2."""
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{float(f'{seconds / length:.2g}'):.0f} {unit}"
    return f"{max(5, 5 * round(seconds / 5))} seconds"


class Pace:
    """How long work takes on this machine, as busy as it is, against what the cost model expects."""

    def __init__(self) -> None:
        self._taken = self._expected = _BENEFIT_OF_DOUBT
        self._began = now() - self._taken

    @contextmanager
    def timing(self, nanoseconds: float) -> Iterator[None]:
        began = now()
        yield
        self._taken, self._expected = self._taken + now() - began, self._expected + nanoseconds / 1e9

    def seconds(self, nanoseconds: float) -> float:
        return nanoseconds / 1e9 * self._taken / self._expected

    def untimed(self) -> float:
        """The seconds so far that went on other work, for which there is no cost model."""
        return now() - self._began - self._taken


class Narrator:
    """`status` gives what is going on, and the seconds that are left if it can tell."""

    def __init__(self, subject: str, status: Callable[[], tuple[str, float | None]], shown: bool) -> None:
        self._subject, self._status, self._began = subject, status, now()
        self._due = self._began + _PATIENCE if shown else float("inf")
        self._spoke_at, self._promised = -float("inf"), 1.0
        self._said = ""

    def speak_if_due(self) -> None:
        if (moment := now()) < self._due:
            return
        doing, left = self._status()
        self._due = moment + _TICK
        if left is None and doing != self._said and moment - self._began >= 2 * _PATIENCE:
            self._said = doing
            logger.info("%s: %s.", self._subject, doing)
        elif left is not None and left >= _WORTH_SAYING and self._is_news(moment, left):
            self._spoke_at, self._promised = moment, left
            logger.info("%s: %s; about %s to go.", self._subject, doing, in_words(left))

    def _is_news(self, moment: float, left: float) -> bool:
        silence = moment - self._spoke_at
        is_revised = not 1 / _REVISED < (silence + left) / self._promised < _REVISED
        usual = min(max(self._spoke_at - self._began, _SOONEST), _LATEST)
        return silence >= (max(_PATIENCE, usual / _HASTE) if is_revised else usual)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Speak from a thread, during work that has no regular pauses."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_TICK):
                self.speak_if_due()

        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

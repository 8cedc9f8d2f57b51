"""Workers import this, so it stays clear of PyMC."""

import os

import distributed


class EndOnce(distributed.WorkerPlugin):
    """Ends the first worker that starts its third task, and leaves `marker` to say so."""

    def __init__(self, marker):
        self.marker, self.started = marker, 0

    def transition(self, key, start, finish, **_):
        self.started += finish == "executing"
        if self.started == 3:
            try:
                self.marker.touch(exist_ok=False)
            except FileExistsError:
                return
            os._exit(1)

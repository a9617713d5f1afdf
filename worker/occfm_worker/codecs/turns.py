"""Lets one thread decode the next step's messages while another computes this step."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """A step uses the decoders too, to name features, and what it is told must not depend on timing.

    So the two threads use the decoders in turn, under `lock`. And decoding that could change a decoder or the
    signature, or that asks the model, first waits for the step to end.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._stepping_thread: int | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        """Compute a step on this thread."""
        self._stepping_thread = threading.get_ident()
        try:
            yield
        finally:
            with self.lock:
                self._stepping_thread = None
                self.lock.notify_all()

    def await_step(self) -> None:
        """Return once no other thread is computing a step. Meanwhile, that thread may have the lock."""
        with self.lock:
            self.lock.wait_for(lambda: self._stepping_thread in (None, threading.get_ident()))

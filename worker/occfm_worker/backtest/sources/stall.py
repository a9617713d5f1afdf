"""A live worker waits out any outage. A backtest has someone waiting for it, so it gives up."""

import time

from occfm_worker.kafka.admin import BrokerUnavailable

_LONGEST_STALL_S = 90.0
"""Longer than the broker takes to abort the transaction of a worker that died."""
_LONGEST_WAIT_S = 30.0
"""A longer time between two checks counts as this, since it was spent on other work, such as compiling."""


class StallTimeout:
    """Gives up when a position, such as a sum of offsets, has stopped moving."""

    def __init__(self) -> None:
        self._position = -1
        self._checked_s = time.monotonic()
        self._stalled_s = 0.0

    def check(self, position: int, topic: str) -> None:
        """Raises `BrokerUnavailable` if the position has stood still for too long."""
        now_s = time.monotonic()
        self._stalled_s += min(now_s - self._checked_s, _LONGEST_WAIT_S)
        self._checked_s = now_s
        if position != self._position:
            self._position = position
            self._stalled_s = 0.0
        elif self._stalled_s > _LONGEST_STALL_S:
            raise BrokerUnavailable(f"gave up on {topic}: nothing could be read for {_LONGEST_STALL_S:.0f} s")

    def pause_and_check(self, position: int, topic: str) -> None:
        """As `check`, for a loop that never blocks: it sleeps a moment if the position has not moved."""
        if position == self._position:
            time.sleep(0.002)
        self.check(position, topic)

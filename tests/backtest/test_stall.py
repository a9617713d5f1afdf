from types import SimpleNamespace

import pytest

from occfm_worker.backtest.sources import stall
from occfm_worker.kafka.admin import BrokerUnavailable


def test_only_waiting_counts_toward_giving_up(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(stall, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    timeout = stall.StallTimeout()

    def check_after(seconds, position):
        clock.now_s += seconds
        timeout.check(position, "events")

    check_after(0, 5)
    check_after(300, 5)  # As long as a first compile on a busy machine.
    check_after(1, 6)
    for _ in range(90):
        check_after(1, 6)
    with pytest.raises(BrokerUnavailable, match="gave up on events"):
        check_after(1, 6)

"""Statuses of workers that are not running, for the tests of what reads them."""

from dataclasses import replace

import numpy as np

from occfm.solvers.learner import Summary
from occfm_worker.engine.statistics import CALIBRATION_EDGES, LABEL_DELAY_BOUNDS_S, JoinOutcome, Statistics
from occfm_worker.monitoring.status import FixedSettings

FIXED = FixedSettings(
    "ads", "classification", "adaptive", shards=2, max_pending=1000, checkpoint_interval_s=300
)


def statistics(events=0, **changes):
    """After that many events, each with its label."""
    delays = np.zeros(len(LABEL_DELAY_BOUNDS_S) + 1, np.int64)
    delays[2] = events
    usual = Statistics(
        events=events,
        labels=events,
        examples=events,
        learned=events,
        join={outcome.name.lower(): 0 for outcome in JoinOutcome} | {"matched": events},
        pending=10,
        open_events=5,
        labels_silent=False,
        silence_limit_s=300.0,
        pending_features=100,
        frozen=False,
        weight=float(events),
        loss={"model": 0.25 * events, "linear": 0.5 * events},
        constant_loss=0.5 * events,
        label_sum=0.25 * events,
        prediction_sum=0.25 * events,
        recent_auc=None,
        label_delay_counts=delays,
        label_delay_sum_s=0.5 * events,
        recent_calibration=np.zeros((len(CALIBRATION_EDGES) + 1, 3)),
        model=Summary(events, features=7, evictions=0, rank=2, nuclear_norm=1.0, radius=2.0),
    )
    return replace(usual, **changes)

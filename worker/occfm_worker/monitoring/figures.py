"""Turns a shard's sums into the figures that people read, in `occfm status` and in the log."""

import math
from typing import Any

from occfm.solvers.learner import Task
from occfm_worker.formats.health import Counts, Health, OutcomeSums
from occfm_worker.settings.section import rough_duration
from occfm_worker.wording import UNKNOWN, counted, figure

LOSS_NAMES = {"classification": "log loss", "regression": "RMSE"}


def accuracy(sums: OutcomeSums, task: Task) -> dict[str, Any]:
    """The mean losses, the mean prediction and label, and their ratio. What is not known is None."""
    total_losses = {"model": sums.model_loss, "linear": sums.linear_loss, "constant": sums.constant_loss}
    return {
        "examples": sums.examples,
        "loss": {name: _mean_loss(total, sums.weight, task) for name, total in total_losses.items()},
        "predicted": ratio(sums.predicted, sums.weight),
        "observed": ratio(sums.observed, sums.weight),
        "calibration": ratio(sums.predicted, sums.observed),
    }


def labelled_share(counts: Counts) -> float | None:
    """The events that met a label, over those scored. Labels for events before the period count too."""
    return ratio(min(counts.matched, counts.events), counts.events)


def ratio(dividend: float, divisor: float) -> float | None:
    """The quotient, or None if that is no finite number or the divisor is not positive."""
    quotient = dividend / divisor if divisor > 0 else math.nan
    return quotient if math.isfinite(quotient) else None


def duration(seconds: float | None) -> str:
    """A duration in whole seconds, or in a larger unit to one decimal."""
    if seconds is None:
        return UNKNOWN
    return rough_duration(1000 * round(seconds)) if round(seconds) else "0s"


def status_line(health: Health, task: Task, lag_records: int, now_ms: int) -> str:
    """A shard's health on one line."""
    counts = health.counts
    parts = [
        f"{figure(ratio(counts.events, health.period_s), ',.1f')} events/s",
        f"{figure(labelled_share(counts), '.1%')} labelled",
        counted(counts.dead_letters, "dead letter"),
    ]
    if health.recent.examples:
        recent = accuracy(health.recent, task)
        model, linear, constant = (figure(loss, ".4g") for loss in recent["loss"].values())
        parts.append(f"{LOSS_NAMES[task]} {model} (linear {linear}, constant {constant})")
        parts.append(f"calibration {figure(recent['calibration'], '.2f')}")
    else:
        parts.append("no outcomes")

    present = [f"lag {lag_records:,}"]
    if health.checkpoint_ms is None:
        present.append("no checkpoint yet")
    else:
        present.append(f"checkpoint {duration((now_ms - health.checkpoint_ms) / 1000)} ago")
    conditions = {"paused": health.paused, "frozen": health.frozen, "guard tripped": bool(health.alarms)}
    present += [name for name, holds in conditions.items() if holds]
    return f"last {duration(health.period_s)}: {', '.join(parts)}; now: {', '.join(present)}"


def _mean_loss(total: float, weight: float, task: Task) -> float | None:
    mean = ratio(max(total, 0.0), weight)
    return math.sqrt(mean) if mean is not None and task == "regression" else mean

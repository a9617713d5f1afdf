"""`occfm model compare`: where the challengers stand, from the last entry of each shard's journal."""

from collections.abc import Iterable, Sequence
from typing import Any

from occfm_worker.engine.monitors.comparison import Standing
from occfm_worker.formats.journal import Entry
from occfm_worker.kafka.command_sender import last_entries
from occfm_worker.settings.root import Settings


def compare_challengers(settings: Settings) -> dict[str, Any]:
    """Each running challenger's loss against the model's, over all shards."""
    entries = last_entries(settings.kafka, settings.application, settings.topic_names, settings.shards)
    return {
        "loss": "log_loss" if settings.task == "classification" else "squared_error",
        "versions": {str(shard): entry.step for shard, entry in entries.items()},
        "challengers": pooled_standings(entries.values()),
    }


def pooled_standings(entries: Iterable[Entry]) -> dict[str, dict[str, Any]]:
    """The figures of each challenger, given one journal entry of each shard."""
    standings_by_name: dict[str, list[Standing]] = {}
    for entry in entries:
        for name, standing in entry.standings.items():
            standings_by_name.setdefault(name, []).append(standing)
    return {name: _pooled(standings) for name, standings in standings_by_name.items()}


def _pooled(shards: Sequence[Standing]) -> dict[str, Any]:
    """One challenger's figures, as means over the shards by their examples' weight."""
    standings = [standing for standing in shards if standing.weight]
    pooled: dict[str, Any] = {
        "examples": sum(standing.examples for standing in standings),
        "loss": None,
        "model_loss": None,
        "difference": None,
        "relative": None,
        "interval": None,
        "finding": "undecided",
    }
    if not standings:
        return pooled
    weights = [standing.weight for standing in standings]

    def mean(values: Iterable[float]) -> float:
        return sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights)

    model_loss = mean(standing.model_loss for standing in standings)
    difference = mean(standing.difference for standing in standings)
    pooled.update(
        loss=model_loss + difference,
        model_loss=model_loss,
        difference=difference,
        relative=difference / model_loss if model_loss else None,
    )
    radii = [radius for standing in standings if (radius := standing.radius()) is not None]
    if len(radii) < len(standings):
        return pooled
    # Shards see the same hours, so their errors may be correlated: radii are averaged, not their squares.
    radius = mean(radii)
    pooled["interval"] = [difference - radius, difference + radius]
    if difference < -radius:
        pooled["finding"] = "better"
    elif difference > radius:
        pooled["finding"] = "worse"
    return pooled

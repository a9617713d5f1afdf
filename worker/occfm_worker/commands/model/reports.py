"""`list`, `show` and `explain`: each as a JSON object, and as text."""

import json
import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from occfm.analysis.explain import explain, spectrum
from occfm.features.rows import rows_of
from occfm.solvers.losses import sigmoid
from occfm_worker.avro.features import named_features
from occfm_worker.avro.mapping import mapping_digest, sources_of
from occfm_worker.avro.rejects import BadRecord
from occfm_worker.commands.model.stored import StoredModel, store_of, warn
from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import Manifest
from occfm_worker.settings.root import Settings

Report = dict[str, Any]

_EIGENVALUES = 8


def listing(settings: Settings, shard: int | None) -> Report:
    shards = range(settings.shards) if shard is None else [shard]
    return {
        "checkpoints": [
            {"shard": number} | _facts(manifest)
            for number in shards
            for manifest in store_of(settings, number).manifests(warn)
        ]
    }


def print_listing(report: Report, settings: Settings) -> None:
    if not report["checkpoints"]:
        print(f"The application {settings.application} has no checkpoint in {settings.checkpoint.store}.")
        return
    _print_table(
        ["Shard", "Version", "Written", "Examples", "Features", "Size"],
        (
            [
                c["shard"],
                c["version"],
                c["created"],
                f"{c['examples']:,}",
                f"{c['features']:,}",
                decimal(c["bytes"]),
            ]
            for c in report["checkpoints"]
        ),
    )


def description(model: StoredModel) -> Report:
    learner = model.learner()
    summary = {
        key: value if math.isfinite(value) else None for key, value in learner.summary()._asdict().items()
    }
    return {
        **(_facts(model.manifest) if model.manifest else {}),
        "task": learner.options.task,
        "solver": learner.options.solver,
        **summary,
        "eigenvalues": spectrum(learner.factors(), _EIGENVALUES).tolist(),
    }


def print_description(report: Report) -> None:
    for key, value in report.items():
        items = value if isinstance(value, list) else [value]
        text = "  ".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)
        print(f"{key.replace('_', ' '):14}{'none' if value is None else text}")


def explanation(settings: Settings, model: StoredModel, event_json: str) -> Report:
    """The event is a record of the features topic as JSON, and becomes features as it would there."""
    learner = model.learner()
    if model.manifest:
        model.manifest.require(learner.options.task, mapping_digest(settings.input))
    try:
        features = named_features(json.loads(event_json), settings.input.features)
    except json.JSONDecodeError as error:
        raise UsageError(f"the event is not JSON: {error}") from None
    except BadRecord as error:
        raise UsageError(f"the event would be a dead letter: {error}") from None
    if not features:
        fields = ", ".join(".".join(source.path) for source in sources_of(settings.input.features))
        raise UsageError(f"the event has no features: they are read from the fields {fields}")
    names = {feature.key: feature.name for feature in features}
    found = explain(learner, rows_of([[(feature.key, feature.value) for feature in features]]))
    terms = [([names[key]], amount) for key, amount in found.features]
    terms += [([names[first], names[second]], amount) for first, second, amount in found.pairs]
    return {
        "version": model.manifest.version if model.manifest else None,
        "score": found.score,
        "probability": sigmoid(found.score) if learner.options.task == "classification" else None,
        "bias": found.bias,
        "contributions": [
            {"features": named, "contribution": amount}
            for named, amount in sorted(terms, key=lambda term: -abs(term[1]))
        ],
    }


def print_explanation(report: Report, top: int) -> None:
    terms, probability = report["contributions"], report["probability"]
    rows = [("bias", report["bias"]), *((" × ".join(t["features"]), t["contribution"]) for t in terms[:top])]
    if rest := terms[top:]:
        rows.append((f"{len(rest)} more", sum(term["contribution"] for term in rest)))
    rows.append(
        ("score" if probability is None else f"score (probability {probability:.4f})", report["score"])
    )
    _print_table(["Term", "Contribution"], ([_printable(name), f"{amount:+.4f}"] for name, amount in rows))


def _facts(manifest: Manifest) -> Report:
    return {
        "version": manifest.version,
        "created": f"{datetime.fromtimestamp(manifest.time_ms / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "examples": manifest.examples,
        "features": manifest.features,
        "bytes": manifest.bytes,
        "model": manifest.model_url,
    }


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    first, *others = header
    columns = [Column(first, overflow="fold"), *(Column(name, justify="right") for name in others)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, emoji=False, highlight=False).print(table)

"""Our own schemas' records as JSON: times in milliseconds, bytes in base64, and unions as their values."""

import base64
import io
from datetime import UTC, datetime, timedelta
from typing import Any

import fastavro
import numpy as np
from pydantic_core import from_json, to_json

from occfm.features.timestamps import milliseconds_of
from occfm.solvers.learner import Task
from occfm.solvers.losses import probabilities
from occfm_worker.codecs.avro.schemas import SchemaName, parsed_schema
from occfm_worker.engine.records import Predictions

_EPOCH = datetime.fromtimestamp(0, UTC)
_COPIES = fastavro.parse_schema({"type": "map", "values": "string"})


def json_of_avro(name: SchemaName, body: bytes) -> bytes:
    """The JSON of a record that is written in one of our schemas."""
    record = fastavro.schemaless_reader(io.BytesIO(body), parsed_schema(name), None)
    return to_json(_plain(record), inf_nan_mode="null")


def record_of_json(name: SchemaName, text: bytes) -> dict[str, Any]:
    """The record as fastavro would give it. Raises ValueError if the text is no such record."""
    try:
        return dict(_typed(from_json(text), parsed_schema(name)))
    except (KeyError, TypeError) as error:
        raise ValueError(f"it is no {name}: {error!r}") from None


def json_predictions(predictions: Predictions, task: Task, version: int, shard: int) -> list[bytes]:
    """The value of each prediction's message, as `json_of_avro` would give it."""
    scores = np.ascontiguousarray(predictions.score)
    chances = probabilities(scores).tolist() if task == "classification" else [None] * len(scores)
    columns = (predictions.time_ms.tolist(), scores.tolist(), chances, predictions.warming_up.tolist())
    records = [
        {
            "event_id": event_id,
            "event_time": time_ms,
            "score": score,
            "probability": chance,
            "warming_up": is_warming_up,
            "model_version": version,
            "shard": shard,
        }
        for event_id, time_ms, score, chance, is_warming_up in zip(
            predictions.ids.tolist(), *columns, strict=True
        )
    ]
    if predictions.copied is not None:
        for record, copied in zip(records, predictions.copied.tolist(), strict=True):
            record["copied"] = fastavro.schemaless_reader(io.BytesIO(copied), _COPIES, None)
    return list(map(to_json, records))


def _plain(value: Any) -> Any:
    match value:
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list():
            return list(map(_plain, value))
        case bytes():
            return base64.b64encode(value).decode()
        case datetime():
            return milliseconds_of(value)
    return value


def _typed(value: Any, node: Any) -> Any:
    match node:
        case ["null", inner]:
            return None if value is None else _typed(value, inner)
        case "bytes":
            return base64.b64decode(value)
        case {"logicalType": "timestamp-millis"}:
            return _EPOCH + timedelta(milliseconds=value)
        case {"type": "array", "items": items}:
            return [_typed(item, items) for item in value]
        case {"type": "record", "fields": fields}:
            return {field["name"]: _typed(value[field["name"]], field["type"]) for field in fields}
    return value

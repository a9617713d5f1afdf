"""One schema for all that a shop logs: ranked lists, clicks on their items, and views that nobody wants."""

import io
import json

import fastavro

SCHEMA = {
    "type": "record",
    "name": "Activity",
    "fields": [
        {"name": "kind", "type": "string"},
        {"name": "request", "type": "string"},
        {"name": "at", "type": "long"},
        {"name": "user", "type": "string"},
        {
            "name": "items",
            "type": {
                "type": "array",
                "items": {"type": "record", "name": "Item", "fields": [{"name": "ad", "type": "string"}]},
            },
        },
    ],
}
_PARSED = fastavro.parse_schema(SCHEMA)


def input_settings(folder):
    """The `input` table that makes events of the lists' items, and labels of the clicks'."""
    path = folder / "activity.avsc"
    path.write_text(json.dumps(SCHEMA))
    shared = {"schema_file": str(path), "explode": "items", "id": ["request", "items.ad"], "time": "at"}
    return {
        "features": shared | {"where": {"kind": ["list"]}, "fields": ["user", "items.ad"]},
        "labels": shared | {"where": {"kind": ["click"]}},
    }


def activity(kind, request, time_ms, ads=(), partitions=1):
    record = {"kind": kind, "request": str(request), "at": time_ms, "user": f"u{request % 7}"}
    value = io.BytesIO()
    fastavro.schemaless_writer(value, _PARSED, record | {"items": [{"ad": f"a{ad}"} for ad in ads]})
    return {"value": value.getvalue(), "partition": request % partitions, "timestamp": time_ms}


def session(request, time_ms, partitions=1):
    """A list of `request % 8` items, three views, and for every other list a click on its first two."""
    ads = range(request % 8)
    records = [activity("list", request, time_ms, ads, partitions)]
    records += [activity("view", request, time_ms + 1, [0], partitions)] * 3
    return records + [activity("click", request, time_ms + 2, ads[:2], partitions)] * (request % 2)


def counts(requests):
    """The events and the labels that these sessions give."""
    return sum(n % 8 for n in requests), sum(min(n % 8, 2) for n in requests if n % 2)

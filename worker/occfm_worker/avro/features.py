"""The features of a decoded record, by the library's definition, with its refusals as dead letters."""

from collections.abc import Iterable, Iterator
from typing import Any

from occfm.features import named
from occfm.features.mapping import MappedField
from occfm_worker.avro.mapping import sources_of
from occfm_worker.avro.rejects import BadRecord, Reason
from occfm_worker.settings.avro import EventInput


def named_features(record: Any, settings: EventInput) -> list[named.Feature]:
    """The features of a record from fastavro or from JSON. Raises `BadRecord`, which is a ValueError."""
    return list(features_of(record, sources_of(settings)))


def features_of(record: Any, sources: Iterable[MappedField]) -> Iterator[named.Feature]:
    try:
        yield from named.features_of(record, sources)
    except named.FeatureError as error:
        raise BadRecord(Reason.BAD_FEATURE, str(error)) from None

"""`occfm model explain`: an event's score as the sum of the bias, its features and their pairs."""

import json
from typing import Any

from occfm.analysis.contributions import contributions
from occfm.features.encoding import names_by_key
from occfm.features.mapper import MappedRecords, Record, RecordMapper
from occfm.features.rows import Rows
from occfm.features.signature import Signature
from occfm.features.values import FeatureError
from occfm.solvers.learner import Learner
from occfm.solvers.losses import sigmoid
from occfm_worker.codecs.mapping import feature_mapping, sources_of
from occfm_worker.control.models import StoredModel
from occfm_worker.errors import UsageError
from occfm_worker.settings.root import Settings


def explain_record(settings: Settings, model: StoredModel, record_json: str) -> dict[str, Any]:
    """Explains a record of the features topic, given as JSON. It becomes features as it would there."""
    learner = model.learner()
    signature = Signature.restore(model.state.values.get("signature"))
    mapper = RecordMapper.of_mapping(
        feature_mapping(settings.input),
        ignore=model.state.values.get("ignore", ()),
        signature=signature,
        knows=learner.has_feature,
    )
    mapped = _one_event(record_json, mapper, settings)
    row = signature.presence.mark(mapped.events.joined())
    version = model.manifest.version if model.manifest else None
    return {"version": version, **_contributions(learner, row, names_by_key(mapped.named()[0]))}


def explain_published(settings: Settings, event_id: str) -> dict[str, Any]:
    """Explains the prediction that a worker published for an event, with the model that made it."""
    # Only this needs Kafka and the shard, which are slow to import.
    from occfm_worker.control.published import repeat_prediction

    record, learner, event = repeat_prediction(settings, event_id)
    return {
        "version": record["model_version"],
        "shard": record["shard"],
        "published": record["score"],
        **_contributions(learner, event.row, event.names),
    }


def _contributions(learner: Learner, row: Rows, names: dict[int, str]) -> dict[str, Any]:
    explanation = contributions(learner, row, names)
    is_classifier = learner.options.task == "classification"
    return {"probability": sigmoid(explanation["score"]) if is_classifier else None, **explanation}


def _one_event(record_json: str, mapper: RecordMapper, settings: Settings) -> MappedRecords:
    try:
        record = json.loads(record_json)
        records: list[Record] = [record if isinstance(record, dict) else {}]
        mapped = mapper.map(records).checked()
    except json.JSONDecodeError as error:
        raise UsageError(f"the event is not JSON: {error}") from None
    except FeatureError as error:
        raise UsageError(f"the event would be a dead letter: {error}") from None
    if mapped.events.own.size != 1:
        raise UsageError(f"each item of {settings.input.features.explode} is an event, so give just one")
    if not mapped.columns:
        fields = ", ".join(".".join(source.path) for source in sources_of(settings.input.features))
        raise UsageError(f"the event has no features: they are read from the fields {fields}")
    completed = mapper.with_defaults(records)
    return mapper.map(*completed).checked() if completed else mapped

"""Shows how each field would be read, and points out those that are probably read wrongly."""

from collections import defaultdict
from collections.abc import Iterator

from occfm.features.id_names import says_id
from occfm.features.signature import ID, Kind, Signature
from occfm.features.tags import field_and_value
from occfm.features.words import is_free_text
from occfm_worker.checks.findings import Finding
from occfm_worker.codecs.mapping import paths_never_met
from occfm_worker.engine.fields import FieldTree
from occfm_worker.engine.records import Events
from occfm_worker.settings.input import EventInput
from occfm_worker.wording import counted

_FIELDS_SHOWN = 60
_EVENTS_READ = 100


def check_absent_fields(settings: EventInput, events: Events) -> Iterator[Finding]:
    """Points out the paths that may be misspelt, where no schema can tell."""
    met = FieldTree()
    met.note(events)
    if absent := paths_never_met(settings, met):
        advice = "check their spelling in input.features, unless they are that rare"
        yield Finding("warning", f"no recent event has a value for {', '.join(absent)}", advice)


def check_fields(signature: Signature, events: Events) -> Iterator[Finding]:
    """`signature` has been shown these events, which are the newest."""
    fields = signature.named()
    if not fields:
        return
    lines = []
    for field in fields[:_FIELDS_SHOWN]:
        remarks = [field.describe()]
        if field.form == ID:
            remarks.append("since its name is that of an id")
        if not signature.is_usual(field):
            remarks.append("usually absent")
        lines.append(f"{field.name}: {', '.join(remarks)}")
    if len(fields) > _FIELDS_SHOWN:
        lines.append(f"and {len(fields) - _FIELDS_SHOWN:,} more")
    yield Finding("ok", f"the signature has {counted(len(fields), 'field')}", details=lines)

    amounts = [field for field in fields if field.kind is Kind.NUMBER and not field.is_list]
    if like_ids := [field.name for field in amounts if says_id(field.name)]:
        yield Finding(
            "warning",
            f"these are named like ids, and are read as amounts: {', '.join(like_ids[:_FIELDS_SHOWN])}",
            "if they are ids, list them in input.features.categorical",
        )
    if texts := _free_texts(signature, events):
        yield Finding(
            "warning",
            f"these hold free text, and each whole text is one category: {', '.join(texts[:_FIELDS_SHOWN])}",
            'to learn from their words, list each as { path = "...", tokens = "words" }',
        )


def _free_texts(signature: Signature, events: Events) -> list[str]:
    values: dict[str, list[str]] = defaultdict(list)
    for row in range(len(events))[-_EVENTS_READ:]:
        for key, name in events.feature_names(row).items():
            field, value = field_and_value(key, name)
            values[field].append(value)
    categories = (field.name for field in signature.named() if field.kind is Kind.CATEGORY)
    return [name for name in categories if is_free_text(values[name])]

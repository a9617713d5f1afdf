"""Shows how each field would be read, and points out those that are probably read wrongly."""

from collections.abc import Iterator

from occfm.features.id_names import says_id
from occfm.features.signature import ID, Kind, Signature
from occfm_worker.checks.findings import Finding
from occfm_worker.wording import counted

_FIELDS_SHOWN = 60


def check_fields(signature: Signature) -> Iterator[Finding]:
    """`signature` has been shown the newest events."""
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

"""`occfm model forget`: from values such as `user.id=710` to commands that carry only their hashes."""

import csv
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from occfm.features.conforming import Misfit, conformed
from occfm.features.keys import category_key
from occfm.features.signature import EVERY_OTHER, Field, Kind, Signature, prefixes_of, wildcard_of
from occfm.features.words import words_of
from occfm.scoring.version import KnownKeys
from occfm_worker.charset import read_text
from occfm_worker.control.models import store_of
from occfm_worker.errors import UsageError
from occfm_worker.formats.command import MOST_KEYS, Command, packed_keys
from occfm_worker.settings.root import Settings

_MOST_NAMED = 20


class Erasure(NamedTuple):
    """The commands that forget some values."""

    commands: list[Command]
    values: int
    known: int | None
    """How many of the values the newest checkpoint of shard 0 has learned. None if there is no checkpoint."""


def erasure_of(settings: Settings, given: Sequence[str], file: Path | None) -> Erasure:
    """Raises `UsageError` for an entry that can be no category of the model, and so would erase nothing."""
    entries = [(f"argument {number}", text) for number, text in enumerate(given, start=1)]
    entries += _entries_in(file) if file else []
    if not entries:
        raise UsageError("give the values to forget, as in user.id=710, or a --file of them")
    store = store_of(settings, 0)
    model = store.model_at(None)[1] if store.checkpoints.manifests() else None
    signature = Signature.restore(model.values.get("signature") if model else None)
    keys_of_values = {frozenset(_keys_of(place, text, signature)) for place, text in entries}

    known = None
    if model:
        has = KnownKeys(model).has
        known = sum(any(map(has, keys)) for keys in keys_of_values)
    keys = sorted({key for keys in keys_of_values for key in keys})
    now_ms = time.time_ns() // 1_000_000
    commands = [
        Command("forget", keys=packed_keys(keys[start : start + MOST_KEYS]), until_ms=now_ms)
        for start in range(0, len(keys), MOST_KEYS)
    ]
    return Erasure(commands, len(keys_of_values), known)


def _entries_in(file: Path) -> Iterator[tuple[str, str]]:
    try:
        lines = read_text(file).split("\n")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
    for number, line in enumerate(map(str.strip, lines), start=1):
        is_quoted_cell = line.startswith('"') and line.endswith('"')
        if line:
            yield f"{file}, line {number}", next(csv.reader([line]))[0] if is_quoted_cell else line


def _keys_of(place: str, text: str, signature: Signature) -> list[int]:
    """No message gives the value, since a command's output is often kept."""
    name, equals, value = text.partition("=")
    name = name.strip()
    if not (name and equals and value.strip()):
        raise UsageError(f"{place} is not FIELD=VALUE, such as user.id=710")
    field = _field_named(name, signature)
    if field is None:
        names = [each.name for each in signature.named() if each.kind not in (Kind.NUMBER, Kind.TIME)]
        raise UsageError(f"{place}: the model has no field {name!r}. It has {', '.join(names[:_MOST_NAMED])}")
    if field.kind in (Kind.NUMBER, Kind.TIME):
        raise UsageError(
            f"{place}: {name} is read as an amount, so the model keeps nothing for any one value"
        )
    categories = {value, value.strip()}
    if field.kind is not Kind.ANY:
        try:
            categories.add(conformed(value.strip(), field)[1] or value)
        except Misfit as misfit:
            raise UsageError(f"{place}: the value {misfit}") from None
    if field.kind is Kind.WORDS:
        categories = set(words_of(value))
    return [category_key(name, category) for category in categories]


def _field_named(name: str, signature: Signature) -> Field | None:
    """A model with no signature, or a map that has outgrown its own, may have any field."""
    wildcards = [EVERY_OTHER, *map(wildcard_of, ("", *prefixes_of(name)))]
    is_open = not len(signature) or any(map(signature.get, wildcards))
    return signature.get(name) or (Field(name, Kind.ANY) if is_open else None)

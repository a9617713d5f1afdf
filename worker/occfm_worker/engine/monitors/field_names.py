"""The names of a model's fields by their tags, and what to call a feature whose value has not been kept."""

from collections.abc import Mapping
from typing import Any

from occfm.features.keys import CATEGORY, INDEXED, MAX_INDEX
from occfm.features.mapper import RecordMapper
from occfm.features.signature import Signature
from occfm.features.tags import UNKNOWN, tag_of

_ENTRIES_NAMED = 1024
"""Of a vector, whose length a signature does not hold."""


def field_names(signature: Signature, mapping: Mapping[str, Any] | None = None) -> dict[int, str]:
    """The names that a model's signature and mapping give, by tag."""
    names = [field.name for field in RecordMapper.of_mapping(mapping).fields or () if field.name]
    for field in signature.named():
        names.append(field.name)
        if field.is_vector:
            names += [f"{field.name}.{entry}" for entry in range(_ENTRIES_NAMED)]
    return {tag_of(name): name for name in names}


def hashed_field_name(key: int, tag: int, field_names: Mapping[int, str]) -> str:
    """The field of the feature with this key and tag: its name, its index, or else `#` and the tag."""
    if key >> 62 == INDEXED:
        return str(key & MAX_INDEX)
    return field_names.get(tag, f"#{tag:08x}")


def hashed_name(key: int, tag: int, field_names: Mapping[int, str]) -> str:
    """A feature's name with a short hash in the place of its value, such as `country=#1f0c77e2`."""
    field = hashed_field_name(key, tag, field_names)
    return f"{field}=#{key & UNKNOWN:08x}" if key >> 62 == CATEGORY else field

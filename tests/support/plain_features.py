"""The rules for features, one value at a time. The mapper, which works by column, must agree."""

from collections.abc import Mapping

import numpy as np

from occfm.features.encoding import Feature
from occfm.features.id_names import names_id
from occfm.features.keys import MAX_INDEX, category_key, index_key, numeric_key
from occfm.features.mapper import RecordMapper
from occfm.features.mapping import MappedField, child_name, mapped_fields, pair_key
from occfm.features.rows import LARGEST
from occfm.features.timestamps import part_of
from occfm.features.values import FeatureError, as_float, as_text, is_number, unwrapped

ARRAYS = (list, tuple, np.ndarray)


def mapped_features(record, **mapping):
    """What the product's own mapper makes of a record with one event."""
    (features,) = RecordMapper.of_mapping(mapping).map([record]).checked().named()
    return features


def unmapped_rows(records):
    """What it makes of records whose every entry is a feature."""
    return RecordMapper().map(records).checked().events.joined()


def plain_features(record, mapping=None):
    """Of one event, with each value read by its type, but for ids. Raises `FeatureError`."""
    if mapping is None:
        pieces = [
            (each, False) for key, value in record.items() for each in _pair("", key, value, MappedField())
        ]
    else:
        fields = mapped_fields(mapping.get("fields", ()), mapping.get("categorical", ()))
        pieces = [(each, field.categorical) for field in fields for each in _of_field(record, field)]
    return [_feature(name, value, categorical) for (name, value), categorical in pieces if value == value]


def _is_id(name, value):
    return type(value) is int and isinstance(name, str) and names_id(name)


def _feature(name, value, categorical):
    categorical = categorical or _is_id(name, value)
    if isinstance(name, str) and (categorical or not is_number(value)) and as_text(value) is not None:
        return Feature(category_key(name, as_text(value)), f"{name}={as_text(value)}", 1.0)
    if not (is_number(value) and abs(as_float(value)) <= LARGEST):
        raise FeatureError(name)
    return Feature(index_key(name) if isinstance(name, int) else numeric_key(name), str(name), float(value))


def _of_field(record, field):
    if field.keyed_by:
        keys, values = (
            [item for each in _at(record, path) for item in each] for path in (field.keyed_by, field.path)
        )
        for key, value in zip(keys, values, strict=True):
            yield from _pair(field.name, key, value, field)
        return
    for value in _at(record, field.path):
        yield from _singles(
            field.name, part_of(value, field.part, field.zone) if field.part else value, field
        )


def _at(value, path):
    if value is not None and not path:
        yield value
    elif isinstance(value, Mapping):
        yield from _at(value.get(path[0]), path[1:])
    elif isinstance(value, ARRAYS):
        for item in value:
            yield from _at(item, path)


def _singles(name, value, field):
    value = unwrapped(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _singles(child_name(name, key), item, field)
    elif isinstance(value, ARRAYS):
        for position, item in enumerate(map(unwrapped, value)):
            if isinstance(item, Mapping) and (key := pair_key(item, field)):
                yield from _pair(name, item[key], item[field.pair_value], field)
            elif not (field.categorical or _is_id(name, item)) and (
                is_number(item) or isinstance(item, ARRAYS)
            ):
                yield from _singles(child_name(name, position), item, field)
            else:
                yield from _singles(name, item, field)
    elif value is not None:
        yield name, value


def _pair(name, key, value, field):
    if isinstance(key, str):
        yield from _singles(child_name(name, key), value, field)
    elif type(key) is not int or not 0 <= key <= MAX_INDEX:
        raise FeatureError(name)
    elif value is not None:
        yield key, unwrapped(value)

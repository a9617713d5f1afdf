import random
from collections import OrderedDict

import numpy as np
import pytest

from occfm.features.mapper import RecordMapper
from occfm.features.signature import Signature
from occfm.features.values import FeatureError
from occfm.scoring.requests import map_request
from tests.support.plain_features import plain_features


def random_column(rng, depth=2):
    """Makes values that are mostly of one kind, as those of a field are."""
    scalars = [
        lambda: rng.choice(["", "a", "7", "東京", "\ud83d", "a=b"]),
        lambda: rng.choice([0, 7, -3, 2**70]),
        lambda: rng.choice([0.0, 7.0, -0.1, 3e38, 5]),
        lambda: rng.random() < 0.5,
    ]
    odd = [
        None,
        None,
        "a\0b",
        np.float32(2),
        np.str_("a"),
        b"\1",
        ("a",),
        1e39,
        float("nan"),
        10**400,
        {},
        [],
    ]
    usual, oddity = rng.choice(scalars), rng.choice([0, 0, 0, 0.2])
    if depth and (kind := rng.random()) < 0.5:
        inner = {name: random_column(rng, depth - 1) for name in rng.sample("xyz", 2)}
        item = random_column(rng, depth - 1)

        def usual():
            if kind < 0.15:
                return [item() for _ in range(rng.randint(0, 3))]
            return {name: make() for name, make in inner.items() if rng.random() < 0.9}

    return lambda: rng.choice([*odd, scalars[0](), scalars[1]()]) if rng.random() < oddity else usual()


@pytest.mark.parametrize("is_mapped", [True, False])
def test_columns_give_what_the_rules_give_for_each_value(is_mapped):
    refused = 0
    for seed in range(400):
        rng = random.Random(seed)
        columns = {name: random_column(rng) for name in "abcd"}
        records = [{name: make() for name, make in columns.items()} for _ in range(rng.randint(1, 8))]
        records[0] = OrderedDict(records[0]) if seed % 20 == 0 else records[0]
        mapping = {"fields": ["a", "b.x", {"path": "b.y", "name": ""}], "categorical": ["c"]}
        ignored = rng.choice([(), ("a",), ("a.x", "c", "y")])
        mapper = RecordMapper.of_mapping(
            mapping if is_mapped else None, ignore=ignored, signature=Signature.by_type()
        )
        expected, starts = [], tuple(f"{name}{after}" for name in ignored for after in ".=")
        try:
            for record in records:
                found = plain_features(record, mapping if is_mapped else None)
                kept = [each for each in found if not f"{each.name}.".startswith(starts)]
                expected.append(sorted((key, float(np.float32(value))) for key, _, value in kept))
        except FeatureError:
            with pytest.raises(ValueError, match=f"record {len(expected)}, field") as caught:
                map_request(mapper, records, None)
            refused += caught.value.field[0] in columns
            continue
        bounds, keys, values, _ = map_request(mapper, records, None).events.joined()
        spans = map(slice, bounds, bounds[1:])
        assert [
            sorted(zip(keys[at].tolist(), values[at].tolist(), strict=True)) for at in spans
        ] == expected, seed
    assert 20 < refused < 200


def test_each_bad_record_of_a_batch_is_found_and_the_others_keep_their_features():
    records = [{"a": 1}, {"a": 2, "b": float("inf")}, {"b": 3}, {"a": object()}]
    mapped = RecordMapper().map(records)
    assert [(fault.event, fault.error.field) for fault in mapped.faults] == [(1, "b"), (3, "a")]
    assert [(each.name, each.value) for each in mapped.named()[2]] == [("b", 3)]


@pytest.mark.parametrize("mapping", [None, {"categorical": ["items"]}, {"fields": ["loop.x"]}])
def test_a_record_that_holds_itself_is_refused(mapping):
    record, loop = {}, []
    record |= {"items": [{"parent": record}] * 3, "loop": loop}
    loop += [loop] * 3
    with pytest.raises(FeatureError, match="nested too deeply"):
        RecordMapper.of_mapping(mapping).map([record]).checked()


def test_a_decimal_is_a_number_under_any_name_but_not_as_a_whole_record():
    decimal = {"scale": 2, "value": b"k"}
    (found,) = RecordMapper.of_mapping({"fields": [{"path": "f", "name": ""}]}).map([{"f": decimal}]).named()
    assert [(each.name, each.value) for each in found] == [("", 1.07)]
    assert [each.name for each in RecordMapper().map([decimal]).named()[0]] == ["scale", "value=6b"]


def test_a_name_that_is_ignored_covers_the_fields_within_it_and_digits_cover_an_index():
    record = {"user": {"age": 3}, "username": "a", 17: 0.5, 170: 2.0}
    (found,) = RecordMapper(ignore=["user", "17"]).map([record]).named()
    assert [each.name for each in found] == ["username=a", "170"]

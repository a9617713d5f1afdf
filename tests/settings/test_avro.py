import json
from typing import get_args

import pytest
from pydantic import ValidationError

from occfm_worker.codecs.avro.schemas import SchemaName, schema_text
from occfm_worker.settings.input import EventInput
from occfm_worker.settings.registry import RegistrySettings


def fields_in(node):
    if isinstance(node, dict):
        yield from node.get("fields", [])
    for part in node.values() if isinstance(node, dict) else node if isinstance(node, list) else []:
        yield from fields_in(part)


@pytest.mark.parametrize("name", get_args(SchemaName))
def test_every_field_of_our_schemas_is_documented(name):
    schema = json.loads(schema_text(name))
    assert all(part["doc"].endswith(".") for part in [schema, *fields_in(schema)])


@pytest.mark.parametrize(
    ("mapping", "words"),
    [
        ({"fields": ["outcome"], "label": "outcome.clicked"}, "give the label away"),
        ({"categorical": ["id"], "id": "id"}, "give the id away"),
        ({"fields": ["user"], "categorical": ["user.id"]}, "which contains it"),
        ({"fields": ["a"], "categorical": ["a"]}, "listed twice"),
        ({"fields": ["user..id"]}, "joined by dots"),
        ({"schema_file": ["a", "b"]}, "only one file"),
        ({"framing": "confluent", "schema_file": "a"}, "from the registry"),
        ({"id": "@key.order"}, 'key_format = "avro"'),
        ({"key_format": "avro"}, "key_schema_file"),
        ({"key_format": "integer", "id": "order"}, "no use"),
    ],
)
def test_mappings_that_cannot_work(mapping, words):
    with pytest.raises(ValidationError, match=words):
        EventInput(**mapping)


@pytest.mark.parametrize(
    ("registry", "words"),
    [
        ({"url": "https://me:hunter2@registry"}, "username and password"),
        ({"url": "registry:8081"}, "http://"),
        ({"password": "hunter2"}, "go together"),
        ({"username": "me", "password": "hunter2", "token": "hunter2"}, "either"),
        ({"key_password": "hunter2"}, "certificate_file"),
    ],
)
def test_wrong_registry_settings_show_no_secret(registry, words):
    with pytest.raises(ValidationError, match=words) as raised:
        RegistrySettings(**registry)
    assert "hunter2" not in str(raised.value)

"""The real registry client, and confluent-kafka's own serializer, against Apicurio and a stand-in."""

import base64
import contextlib
import ctypes
import json
import ssl
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import confluent_kafka
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from occfm_worker.codecs.registry import Registry, RegistryUnavailable
from occfm_worker.engine.records import FOREVER
from occfm_worker.errors import UsageError
from occfm_worker.settings.registry import RegistrySettings
from tests.codecs.topics import (
    LATEST_MS,
    accepted,
    assert_features,
    events,
    message,
    record,
    refused,
    written,
)
from tests.support.apicurio import RegistryApi
from tests.support.oauth import CLIENT_ID, CLIENT_SECRET, TokenEndpoint
from tests.support.registry import StandInRegistry
from tests.support.secure_broker import Authority
from tests.support.topics import new_topic, produce, read_topic, unique_name

FIRST = record("shop.View", id="string", price="float")
SECOND = record("shop.View", device=["null", "string"], price="double", id="string")
PASSWORD = "correct horse"


@pytest.fixture
def registry():
    with StandInRegistry() as running:
        yield running


@pytest.fixture(params=["apicurio", "registry"], ids=["apicurio", "stand-in"])
def either(request):
    return request.getfixturevalue(request.param)


def decoder_for(registry, settings=None, **mapping):
    mapping = {"framing": "confluent", "id": "id", "fields": ["price"]} | mapping
    return events(registry={"url": registry.url, **(settings or {})}, **mapping)


def serialized(registry, schema, datum, part=MessageField.VALUE, headers=None, topic="topic"):
    config = {"subject.name.strategy.type": "TOPIC"}
    if headers is not None:
        config["schema.id.serializer"] = header_schema_id_serializer
    serializer = AvroSerializer(SchemaRegistryClient({"url": registry.url}), json.dumps(schema), conf=config)
    return serializer(datum, SerializationContext(topic, part, headers))


def framed(version, body=None):
    return message(b"\0" + version["id"].to_bytes(4) + (body or written(FIRST, {"id": "a", "price": 1})))


def uses(subject, name, version=1):
    return {"name": name, "subject": subject, "version": version}


def unique(schema, mark):
    """Apicurio takes two schemas with one text for the same, whatever their references."""
    return schema | {"doc": mark}


def test_the_stand_in_answers_as_apicurio_does(apicurio):
    def conversation(url):
        api, place, view = RegistryApi(url), unique_name(), unique_name()
        first, second = (record("shop.Place", **{place.replace("-", "_"): kind}) for kind in ("int", "long"))
        answers = [api.call("POST", f"/subjects/{place}", {"schema": json.dumps(first)})]
        ids = [api.register(place, schema)["id"] for schema in (first, first, second)]
        ids.append(
            api.register(
                view, unique(record("shop.View", at="shop.Place"), view), [uses(place, "shop.Place")]
            )["id"]
        )
        answers.append(api.call("POST", f"/subjects/{place}", {"schema": json.dumps(second)}))
        about_ids = (f"{ids[3]}", f"{ids[3]}?subject=other-value", f"{ids[3]}/versions", "99999", "-5")
        paths = [f"/schemas/ids/{each}" for each in about_ids] + [f"/schemas/guids/{uuid.UUID(int=1)}"]
        paths += [
            f"/subjects/{name}/versions{number}" for name in (place, "none") for number in ("", "/2", "/3")
        ]
        answers += [api.call("GET", path) for path in paths]
        text = json.dumps([(status, what_we_read(body)) for status, body in answers])
        text = text.replace(place, "place").replace(place.replace("-", "_"), "field").replace(view, "view")
        return [ids.index(each) for each in ids], json.loads(text)

    def what_we_read(body):
        if isinstance(body, list):
            return body
        code = body.get("error_code", 0)
        return [code if code > 40_000 else None, body.get("schema"), body.get("references")]

    with StandInRegistry(has_guids=False) as stand_in:
        assert conversation(stand_in.url) == conversation(apicurio.url)


def test_a_schema_evolves_mid_batch(either, caplog):
    old = message(serialized(either, FIRST, {"id": "a", "price": 1}))
    new = message(serialized(either, SECOND, {"id": "b", "price": 2, "device": "tv"}))
    decoder = decoder_for(either, fields=["price", "device"])

    assert_features(decoder, old, {"price": 1})
    assert "no field device; shop.View has the fields id, price" in decoder.misfits()[0]
    assert "no field device" in caplog.text
    found = accepted(decoder, old, new, old, new)
    assert found.ids.tolist() == [b"a", b"b", b"a", b"b"]
    assert found.features.bounds.tolist() == [0, 1, 3, 4, 6]
    assert_features(decoder, new, {"price": 2, "device=tv": 1})
    assert decoder.misfits() == []


def test_a_schema_is_asked_for_once(registry):
    sent, decoder = framed(registry.register("v", FIRST)), decoder_for(registry)
    for _ in range(2):
        accepted(decoder, sent, sent)
    assert [each for each in registry.requests if "/ids/" in each] == ["GET /schemas/ids/1"]
    assert len(registry.requests) <= 3, "the subject is looked at for each new schema, and not each batch"


@pytest.mark.parametrize(("id_path", "price"), [("id", "price"), ("request", "cost")])
def test_a_renamed_field_is_found_under_its_old_name_or_its_new_one(either, id_path, price):
    topic, renamed = unique_name(), record("shop.View", request="string", cost="float")
    for field, alias in zip(renamed["fields"], ("id", "price"), strict=True):
        field["aliases"] = [alias]
    old = message(serialized(either, FIRST, {"id": "a", "price": 1}, topic=topic))
    new = message(serialized(either, renamed, {"request": "b", "cost": 2}, topic=topic))
    decoder = decoder_for(either, topic=topic, id=id_path, fields=[price])
    assert accepted(decoder, old, new).ids.tolist() == [b"a", b"b"]
    assert_features(decoder, old, {price: 1})
    assert_features(decoder, new, {price: 2})


@pytest.mark.parametrize("key", [b"\x01\xfe", bytes(range(200))], ids=["short", "long"])
def test_a_key_of_plain_bytes_has_no_length(either, key):
    framed_key = serialized(either, "bytes", key, MessageField.KEY)
    assert framed_key[5:] == key
    sent = message(serialized(either, FIRST, {"id": "a", "price": 1}), framed_key)
    assert accepted(decoder_for(either, id="@key", key_format="avro"), sent).ids.tolist() == [
        key.hex().encode()
    ]


def test_shards_that_register_a_schema_at_once_all_get_its_id(apicurio):
    shards = [Registry(RegistrySettings(url=apicurio.url, auto_register=True)) for _ in range(4)]

    def frame(registry, topic):
        for _ in range(10):
            with contextlib.suppress(RegistryUnavailable):  # A shard would ask again.
                return registry.own_frame("prediction", topic)
        return registry.own_frame("prediction", topic)

    with ThreadPoolExecutor(len(shards)) as pool:
        for topic in (unique_name() for _ in range(5)):
            assert len(set(pool.map(frame, shards, [topic] * len(shards)))) == 1


def test_a_stray_record_that_starts_like_a_guid_is_a_reject(apicurio, registry):
    stray = message(b"\1" + b"seventeen bytes or more")
    with StandInRegistry(has_guids=False) as older:
        for server, reason in (apicurio, "framing"), (older, "framing"), (registry, "unknown_schema"):
            sound = message(serialized(server, FIRST, {"id": "a", "price": 1}))
            decoded = decoder_for(server).decode([stray, sound], LATEST_MS)
            assert ([reject.reason for reject in decoded.rejects], decoded.accepted.tolist()) == (
                [reason],
                [1],
            )
    with pytest.raises(RegistryUnavailable, match="whole address"):
        decoder_for(RegistryApi(f"{apicurio.url}/wrong")).decode([stray], LATEST_MS)


def test_of_two_references_with_one_name_the_first_wins(either):
    place, user = unique_name(), unique_name()
    either.register(place, record("shop.Place", city="string"))
    either.register(place, record("shop.Place", city="string", zip="int"))
    either.register(
        user, unique(record("shop.User", home="shop.Place"), user), [uses(place, "shop.Place", 2)]
    )
    view = unique(record("shop.View", id="string", at="shop.Place", user="shop.User"), user)
    version = either.register(unique_name(), view, [uses(place, "shop.Place"), uses(user, "shop.User")])
    body = b"".join(written("string", part) for part in ("a", "Oslo", "Rome"))
    decoder = decoder_for(either, topic=unique_name(), fields=["at", "user"])
    assert_features(decoder, framed(version, body), {"at.city=Oslo": 1, "user.home.city=Rome": 1})


def test_an_id_and_its_references_are_looked_up_in_the_topics_context(registry):
    registry.register("place", record("shop.Place", zip="int"))
    other = registry.register("other-value", record("shop.Refund", order="string"))
    registry.register(":.staging:place", record("shop.Place", city="string"))
    view = record("shop.View", id="string", at="Place")
    version = registry.register(":.staging:topic-value", view, [uses("place", "shop.Place")])
    assert version["id"] == other["id"]
    body = written("string", "a") + written("string", "Oslo")
    assert_features(decoder_for(registry, fields=["at"]), framed(version, body), {"at.city=Oslo": 1})


def test_ids_in_headers_and_avro_keys_through_a_real_broker(registry, bootstrap):
    # The first field's byte is zero, as a prefix's would be.
    datum, headers, topic = {"device": None, "price": 2, "id": "b"}, [("trace", b"1")], new_topic(bootstrap)
    in_headers = {
        "value": serialized(registry, SECOND, datum, headers=headers),
        "key": serialized(registry, "string", "first", MessageField.KEY, headers),
        "headers": headers,
    }
    in_prefixes = {
        "value": serialized(registry, SECOND, datum),
        "key": serialized(registry, "string", "second", MessageField.KEY),
    }
    broken = in_headers | {"headers": [("__value_schema_id", b"\1short")]}
    tombstone = in_headers | {"value": None}
    produce(bootstrap, topic, [in_headers, in_prefixes, broken, tombstone])

    decoder = decoder_for(registry, id="@key", key_format="avro")
    decoded = decoder.decode(read_topic(bootstrap, topic, 4), FOREVER)
    assert decoded.records.ids.tolist() == [b"first", b"second"]
    assert decoded.records.features.values.tolist() == [2, 2]
    assert [reject.reason for reject in decoded.rejects] == ["framing", "tombstone"]


def test_a_header_name_that_is_not_utf8_does_not_crash_the_client(registry, bootstrap):
    # Python's producer cannot send such a name, so this goes through the C library that it has loaded.
    library, topic = ctypes.CDLL(confluent_kafka.cimpl.__file__), new_topic(bootstrap)
    library.rd_kafka_conf_new.restype = library.rd_kafka_new.restype = ctypes.c_void_p
    library.rd_kafka_producev.argtypes = [ctypes.c_void_p]
    config, size = ctypes.c_void_p(library.rd_kafka_conf_new()), ctypes.c_size_t
    library.rd_kafka_conf_set(config, b"bootstrap.servers", bootstrap.encode(), None, size(0))
    producer = ctypes.c_void_p(library.rd_kafka_new(0, config, None, size(0)))
    value = framed(registry.register("v", FIRST)).value()
    end, to_topic, with_value, with_header = 0, 1, 4, 9
    for name in (b"fine", b"\xff", b"fine"):
        parts = to_topic, topic.encode(), with_value, value, size(len(value)), with_header, name, b"", size(0)
        assert library.rd_kafka_producev(producer, *parts, end) == 0
    assert library.rd_kafka_flush(producer, 120_000) == 0
    library.rd_kafka_destroy(producer)

    messages, decoder = read_topic(bootstrap, topic, 3), decoder_for(registry)
    for _ in range(2):
        assert decoder.decode(messages, FOREVER).accepted.tolist() == [0, 1, 2]
    assert [len(one.headers()) for one in messages] == [1, 0, 1]


def test_references_that_nest_repeat_and_were_deleted(registry):
    def using(*names):
        return [uses(name, f"shop.{name}") for name in names]

    registry.deleted.add(registry.register("Place", record("shop.Place", city="string"))["id"])
    registry.register("User", record("shop.User", home="Place"), using("Place"))
    view = registry.register(
        "v", record("shop.View", id="string", user="User", at="Place"), using("User", "Place")
    )
    body = b"".join(written("string", part) for part in ("a", "Oslo", "Rome"))
    decoder = decoder_for(registry, fields=["user", "at.city"])
    assert_features(decoder, framed(view, body), {"user.home.city=Oslo": 1, "at.city=Rome": 1})

    orphan = registry.register("v", record("shop.View", id="string", user="Gone"), using("Gone"))
    assert "version 1 of Gone" in refused(decoder, framed(orphan)).detail
    loop = registry.register("Loop", record("shop.Loop", x="int"), using("Loop"))
    assert refused(decoder, framed(loop)).reason == "mapping"


def test_schemas_that_cannot_be_used_are_rejects(either):
    good = framed(either.register(unique_name(), FIRST))
    bad = [
        framed({"id": 99_999}),
        framed({"id": 99_999}),
        framed(either.register(unique_name(), 'syntax = "proto3"; message A {}', kind="PROTOBUF")),
        framed(either.register(unique_name(), record("shop.Refund", order="string"))),
        message(written(FIRST, {"id": "raw", "price": 1})),
        message(b"\0\0"),
    ]
    decoded = decoder_for(either).decode([*bad, good], LATEST_MS)
    assert decoded.accepted.tolist() == [6]
    assert [reject.reason for reject in decoded.rejects] == ["unknown_schema"] * 2 + ["mapping"] * 2 + [
        "framing"
    ] * 2
    assert "no field id; A has the fields" in decoded.rejects[2].detail
    assert "no field id; shop.Refund has the fields order" in decoded.rejects[3].detail


def test_an_unknown_id_is_asked_for_once_a_batch(registry):
    decoder = decoder_for(registry)
    registry.requests.clear()
    decoder.decode([framed({"id": 99})] * 5, LATEST_MS)
    assert registry.requests == ["GET /schemas/ids/99"] * 2  # With the subject, and without.


@pytest.mark.parametrize(
    "outage",
    [
        (500, {"error_code": 50001, "message": "store"}),
        (429, b""),
        (403, {"error_code": 40301, "message": "denied"}),
        (404, b"<h1>No such page</h1>"),
        (404, {"error_code": 404, "message": "HTTP 404 Not Found"}),
        (422, {"error_code": 42201, "message": "invalid"}),
        (200, b"<h1>Please sign in</h1>"),
        (200, b""),
        (200, {"status": "ok"}),
    ],
)
@pytest.mark.parametrize("by_guid", [False, True])
def test_an_outage_is_never_a_reject_and_passes(registry, outage, by_guid):
    version, decoder = registry.register("v", FIRST), decoder_for(registry)
    sent = framed(version)
    if by_guid:
        sent = message(b"\1" + uuid.UUID(version["guid"]).bytes + sent.value()[5:])
    registry.outage = outage
    with pytest.raises(RegistryUnavailable, match=registry.url):
        decoder.decode([sent], LATEST_MS)
    registry.outage = None
    assert len(accepted(decoder, sent)) == 1


def test_known_schemas_outlive_the_registry():
    with StandInRegistry() as registry:
        sent, decoder = framed(registry.register("v", FIRST)), decoder_for(registry)
        accepted(decoder, sent)
    assert len(accepted(decoder, sent)) == 1
    with pytest.raises(RegistryUnavailable, match="refused"):
        decoder.decode([framed({"id": 2})], LATEST_MS)


def test_credentials_come_from_variables_or_files_and_are_never_shown(tmp_path, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    encoded = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    monkeypatch.setenv("REGISTRY_PASSWORD", PASSWORD)
    (tmp_path / "token").write_text("t0ken\n")
    basic, bearer = (
        {"username": "me", "password": {"env": "REGISTRY_PASSWORD"}},
        {"token": {"file": tmp_path / "token"}},
    )
    for header, right, wrong in (f"Basic {encoded}", basic, bearer), ("Bearer t0ken", bearer, basic):
        with StandInRegistry(header) as registry:
            sent = framed(registry.register("v", FIRST))
            assert len(accepted(decoder_for(registry, right), sent)) == 1
            with pytest.raises(RegistryUnavailable, match="refused the credentials") as raised:
                decoder_for(registry, wrong).decode([sent], LATEST_MS)
        shown = "".join(traceback.format_exception(raised.value)) + caplog.text
        assert not any(secret in shown for secret in (PASSWORD, encoded, "t0ken"))


def test_a_refused_token_is_read_again(tmp_path):
    (token := tmp_path / "token").write_text("first")
    with StandInRegistry("Bearer first") as registry:
        versions = [registry.register("v", FIRST) for _ in range(3)]
        decoder = decoder_for(registry, {"token": {"file": token}})
        accepted(decoder, framed(versions[0]))
        registry.authorization = "Bearer second"
        token.write_text("second")
        accepted(decoder, framed(versions[1]))

        registry.authorization = "Bearer third"
        token.unlink()
        with pytest.raises(RegistryUnavailable, match=r"registry\.token: cannot read"):
            decoder.decode([framed(versions[2])], LATEST_MS)
        token.write_text("third")
        accepted(decoder, framed(versions[2]))


def test_oauth_gets_a_new_token_when_the_last_is_refused():
    class Guarded(StandInRegistry):
        def answer(self, *request):
            good = [token for token in endpoint.issued if token not in revoked]
            self.authorization = f"Bearer {good[-1] if good else 'none'}"
            return super().answer(*request)

    revoked = []
    with TokenEndpoint() as endpoint, Guarded() as registry:
        first, second, third = (framed(registry.register("v", FIRST)) for _ in range(3))
        oauth = {"oauth_url": endpoint.url, "oauth_client_id": CLIENT_ID, "oauth_scope": "schemas"}
        decoder = decoder_for(registry, oauth | {"oauth_client_secret": CLIENT_SECRET})
        accepted(decoder, first, second)
        revoked += endpoint.issued
        accepted(decoder, third)
        assert endpoint.scopes == ["schemas", "schemas"]

        with pytest.raises(RegistryUnavailable, match="gave no token") as raised:
            decoder_for(registry, oauth | {"oauth_client_secret": "mistyped"}).decode([first], LATEST_MS)
    assert "Basic" not in "".join(traceback.format_exception(raised.value))


def test_mutual_tls_with_a_private_authority(tmp_path):
    authority = Authority(tmp_path / "ca.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.path)
    tls.load_cert_chain(authority.issue("registry", tmp_path / "server.pem"))
    tls.verify_mode = ssl.CERT_REQUIRED
    trust = {"ca_file": authority.path}
    client = {"certificate_file": authority.issue("worker", tmp_path / "client.pem", PASSWORD)}
    unlocked = client | {"key_password": PASSWORD}
    with StandInRegistry(tls=tls) as registry:
        sent = framed(registry.register("v", FIRST))
        assert len(accepted(decoder_for(registry, trust | unlocked), sent)) == 1
        with pytest.raises(RegistryUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
            decoder_for(registry, unlocked).decode([sent], LATEST_MS)
        with pytest.raises(RegistryUnavailable):
            decoder_for(registry, trust).decode([sent], LATEST_MS)
        with pytest.raises(UsageError, match="key's password"):
            decoder_for(registry, trust | client)
        with pytest.raises(UsageError, match=r"registry\.ca_file"):
            decoder_for(registry, {"ca_file": tmp_path / "absent"})


def test_confluent_framing_needs_an_address():
    with pytest.raises(UsageError, match=r"registry\.url"):
        events(framing="confluent")

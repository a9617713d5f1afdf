import codecs
import json
import logging
import math
import re
from contextlib import closing
from http.client import HTTPConnection

import jsonschema
import pytest

import occfm
from occfm.features.mapper import RecordMapper
from occfm.features.signature import Signature
from occfm.scoring.follower import Fixed, Follower
from occfm.scoring.version import Version
from occfm_worker.errors import UsageError
from occfm_worker.monitoring import http_server
from occfm_worker.serving.server import run_server
from occfm_worker.settings.root import Settings
from tests.support.java import CHECKOUT, LIGHT_JVM, run_to_end
from tests.support.serving import save_with, serving

LIMITS = {"serve": {"max_instances": 300, "max_body_bytes": 400_000}, "limits": {"max_features": 5000}}
RECORDS = [{"user": n % 7, "ad": f"a{n % 5}", "price": 1.0 + n % 3} for n in range(200)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    named = [each | {"user": str(each["user"])} for each in RECORDS]
    model = occfm.OCCFMClassifier().fit(named * 3, [(n % 7 + n % 5) % 2 for n in range(200)] * 3)
    mapping = {"fields": ["ad", "price", "more", "shop"], "categorical": ["user"]}
    signature = Signature()
    mapped = RecordMapper.of_mapping(mapping).map([*RECORDS, {"shop": {"stock": 1}}])
    signature.add(mapped.new_fields)
    signature.observe(mapped.events.joined())
    path = tmp_path_factory.mktemp("serve") / "model"
    save_with(model._learner, path, mapping=mapping, version=41, signature=signature.stored())
    return path


@pytest.fixture(scope="module")
def client(path):
    with serving(Settings(application="clicks", **LIMITS), Fixed(Version.at(str(path), {}))) as client:
        yield client


def described(client, path, body=None):
    """The answer, which must be as the OpenAPI description says."""
    status, answer = client.ask(path, body)
    route = re.sub(r"/versions/\d+", "/versions/{version}", path)
    (operation,) = client.ask("/openapi.json")[1]["paths"][route].values()
    jsonschema.validate(answer, operation["responses"][str(status)]["content"]["application/json"]["schema"])
    return status, answer


def test_it_predicts_as_the_library_does(client, path):
    expected = {"predictions": occfm.Scorer.load(path).score(RECORDS).tolist(), "model_version": 41}
    request = {"instances": RECORDS, "signature_name": "serving_default"}
    assert described(client, f"{client.model}:predict", request) == (200, expected)
    assert (
        client.ask(f"{client.model}:predict", codecs.BOM_UTF8 + json.dumps(request).encode())[1] == expected
    )
    _, answer = client.predict([{"ad": "a0", "price": 1}, {"ad": "a2", "price": 2}], context={"user": 0})
    assert answer["predictions"] == pytest.approx([expected["predictions"][n] for n in (0, 7)], abs=1e-6)
    assert client.predict([]) == (200, {"predictions": [], "model_version": 41})
    large = client.predict([RECORDS[0] | {"unmapped": '\\"[' * 50_000}])
    assert large[1]["predictions"] == expected["predictions"][:1]


def test_it_reranks_as_the_library_does(client, path):
    request = {"instances": [{"ad": f"a{n}"} for n in range(8)], "context": {"user": 3}}
    route = f"{client.model}:rerank"
    body = client.ask("/openapi.json")[1]["paths"][route]["post"]["requestBody"]
    takes = body["content"]["application/json"]["schema"]["properties"]
    for options in ({"k": 3, "seed": 5}, {"explore": False}, {"explore": 2.5, "seed": 2**63, "k": None}):
        jsonschema.validate(options, {"properties": takes, "additionalProperties": False})
        ranking = occfm.Scorer.load(path).rerank(request["instances"], request["context"], **options)
        expected = {name: array.tolist() for name, array in ranking._asdict().items()}
        assert described(client, route, request | options) == (200, expected | {"model_version": 41})
    for key, value in [("k", -1), ("k", "3"), ("explore", "yes"), ("seed", 0.5), ("top_k", 3)]:
        status, answer = described(client, route, request | {key: value})
        assert status == 400 and key in answer["error"]
    assert client.ask(f"{client.model}:predict", request | {"k": 3})[0] == 400
    assert client.ask(route, {"instances": []})[1]["order"] == []


def test_javas_default_client_gets_its_scores(java, client, tmp_path):
    (tmp_path / "body").write_text(json.dumps({"instances": RECORDS}))
    url = f"http://127.0.0.1:{client.port}{client.model}:predict"
    printed = run_to_end(
        ["java", *LIGHT_JVM, CHECKOUT / "tests/serving/JavaClient.java", url, tmp_path / "body"]
    )
    assert [json.loads(line) for line in printed.splitlines()] == [client.predict(RECORDS)[1]] * 3


def test_a_path_may_name_the_version_in_use_and_no_other(client):
    request = {"instances": RECORDS[:2]}
    for end, body in [(":predict", request), (":explain", request), ("/metadata", None)]:
        assert described(client, f"{client.model}/versions/41{end}", body) == (
            200,
            client.ask(client.model + end, body)[1],
        )
        status, answer = described(client, f"{client.model}/versions/40{end}", body)
        assert status == 404 and "41" in answer["error"]
    assert [described(client, f"{client.model}/versions/{number}")[0] for number in (41, 410)] == [200, 404]
    _, about = described(client, f"{client.model}/metadata")
    assert about["model_spec"] == {"name": "clicks", "signature_name": "", "version": "41"}
    assert list(about["metadata"]["signature_def"]["signature_def"]["serving_default"]["outputs"]) == [
        "predictions"
    ]


def test_explanations_add_up_to_the_predictions(client):
    request = {"instances": [{"ad": "a1", "price": 2}, {"ad": "<b>"}], "context": {"user": 3}}
    _, answer = described(client, f"{client.model}:explain", request)
    for prediction, each in zip(answer["predictions"], answer["explanations"], strict=True):
        total = each["bias"] + sum(term["contribution"] for term in each["contributions"])
        assert 1 / (1 + math.exp(-total)) == pytest.approx(prediction, abs=1e-5)
    assert {"ad=a1", "user=3"} in [
        set(term["features"]) for term in answer["explanations"][0]["contributions"]
    ]
    assert {"features": ["ad=<b>"], "contribution": 0} in answer["explanations"][1]["contributions"]


def test_the_model_route_and_the_description_show_the_signature(client):
    fields = described(client, client.model)[1]["signature"]
    assert [(field["name"], field["kind"], field["usually_present"]) for field in fields] == [
        ("ad", "category", True),
        ("price", "number", True),
        ("shop.stock", "number", False),
        ("user", "category", True),
    ]
    schema = client.ask("/openapi.json")[1]["components"]["schemas"]["Record"]
    assert schema["x-signature"] == fields
    jsonschema.validate(RECORDS[0] | {"shop": {"stock": 2}}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"shop": {"stock": "none"}}, schema)


def test_the_zero_of_an_optional_number_is_explained_as_a_category(client):
    _, answer = client.ask(f"{client.model}:explain", {"instances": [{"ad": "a1", "price": 0}]})
    (explanation,) = answer["explanations"]
    assert ["price=0"] in [term["features"] for term in explanation["contributions"]]
    assert 1 / (1 + math.exp(-explanation["score"])) == pytest.approx(answer["predictions"][0])


def test_the_status_is_that_of_both_protocols(client):
    _, status = described(client, client.model)
    assert (status["name"], status["ready"], status["model_version"]) == ("clicks", True, 41)
    assert [(each["version"], each["state"]) for each in status["model_version_status"]] == [
        ("41", "AVAILABLE")
    ]
    assert described(client, "/v1/models") == (200, {"models": ["clicks"]})
    assert described(client, "/healthz")[0] == described(client, "/readyz")[0] == 200
    for path, body, code in [
        ("/v1/models/other:predict", "{}", 404),
        ("/v2", None, 404),
        ("/healthz", "", 405),
    ]:
        status, answer = client.ask(path, body)
        assert status == code and answer["error"]


@pytest.mark.parametrize(
    ("request_", "index", "field"),
    [
        ({"instances": [*RECORDS, {"ad": "private", "price": math.inf}]}, 200, "price"),
        ({"instances": [{"price": "private"}]}, 0, "price"),
        ({"instances": [{"ad": "a1"}, {"add": "private"}], "context": {"user": 1}}, 1, None),
        ({"instances": [{"ad": "private", "price": 10**400}]}, 0, "price"),
        ({"instances": [{}, {"more": [{"index": -1, "value": 1}]}]}, 1, "more"),
        ({"instances": [{}, ["private"]]}, 1, None),
        ({"instances": [{"features": {"ad": "private"}}]}, 0, None),
        ({"instances": [{}], "context": {"price": 1e39}}, None, "price"),
        ({"instances": [{}], "context": "private"}, None, None),
        ({"instances": [{}, {"ad": "private"}], "context": {"ad": "a1"}}, 1, "ad"),
        ({"instances": [{}, {"more": ["private"] * 5001}]}, 1, None),
    ],
)
def test_a_bad_record_is_named_and_not_logged(client, caplog, request_, index, field):
    caplog.set_level(logging.INFO)
    status, answer = described(client, f"{client.model}:predict", request_)
    assert (status, answer["index"], answer["field"]) == (400, index, field)
    assert "private" not in answer["error"] + caplog.text


@pytest.mark.parametrize(
    ("verb", "body", "status", "cause"),
    [
        ("predict", "", 400, "not JSON"),
        ("predict", b'{"instances": ["\xff"]}', 400, "not JSON"),
        ("predict", "[]", 400, '"instances"'),
        ("predict", {"inputs": {"ad": ["a1"]}}, 400, '"instances"'),
        ("predict", '{"instances": [{"ad": "a1"},' + '{"more": ' * 64 + "1" + "}" * 64 + "]}", 200, ""),
        ("predict", '{"instances": [' + '{"more": ' * 65 + "1" + "}" * 65 + "]}", 400, "max_depth"),
        ("predict", {"instances": [], "top_k": 3}, 400, "unknown key 'top_k'"),
        ("predict", "[" * 300_000, 400, "max_depth"),
        ("predict", {"instances": [{}] * 301}, 413, "max_instances"),
        ("predict", {"instances": [{}] * 300, "context": {"more": ["a"] * 4000}}, 413, "1,000,000"),
        ("explain", {"instances": [{"ad": "a1", "more": [1] * 500}]}, 413, "100,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_limits_and_bad_bodies(client, verb, body, status, cause):
    found, answer = described(client, f"{client.model}:{verb}", body)
    assert found == status and cause in answer.get("error", "")


@pytest.mark.parametrize(
    ("header", "sent"),
    [(("content-length", 400_001), b""), (("transfer-encoding", "chunked"), b"61a81\r\n" + b" " * 400_001)],
    ids=["announced", "chunked"],
)
def test_a_large_body_is_refused_before_it_has_ended(client, header, sent):
    with closing(HTTPConnection("127.0.0.1", client.port, timeout=60)) as connection:
        connection.putrequest("POST", f"{client.model}:predict")
        connection.putheader(*header)
        connection.endheaders(sent)
        assert connection.getresponse().status == 413


def test_a_body_that_stalls_gets_a_408(client, monkeypatch):
    monkeypatch.setattr(http_server, "STALL_S", 0.5)
    with closing(HTTPConnection("127.0.0.1", client.port, timeout=60)) as connection:
        connection.request("POST", f"{client.model}:predict", b"{", {"content-length": 2})
        reply = connection.getresponse()
        assert (reply.status, reply.will_close) == (408, True)


def test_a_token_guards_the_model_and_the_metrics_count(path):
    with serving(Settings(serve={"token": "s3cret"}), Fixed(Version.at(str(path), {}))) as client:
        predict, body = f"{client.model}:predict", {"instances": [RECORDS[0], {"ad": "new"}]}
        for wrong in (
            {},
            {"authorization": "Bearer s3cre"},
            {"authorization": "Basic s3cret"},
            {"authorization": "Bearer é"},
        ):
            assert client.ask(predict, body, **wrong)[0] == 401
            for end in ("", "/metadata", "/versions/41"):
                assert client.ask(client.model + end, **wrong)[0] == 401
        assert client.ask(predict, body, authorization="bearer s3cret")[0] == 200
        lines = client.ask("/metrics")[1].replace('application="occfm"', "").splitlines()
        assert not re.search("s3cret|price", json.dumps(client.ask("/openapi.json")[1]))
        assert "price" in json.dumps(client.ask("/openapi.json", authorization="Bearer s3cret")[1])
    assert {
        'occfm_serve_requests_total{,code="200"} 1.0',
        'occfm_serve_requests_total{,code="401"} 4.0',
        "occfm_serve_request_duration_seconds_count{} 1.0",
        "occfm_serve_features_total{} 4.0",
        "occfm_serve_unknown_features_total{} 1.0",
        "occfm_serve_model_version{} 41.0",
    } <= set(lines)


def test_it_is_alive_but_not_ready_until_there_is_a_model(tmp_path):
    with serving(Settings(), Follower(str(tmp_path), "occfm", {})) as client:
        assert [described(client, path)[0] for path in ("/healthz", "/readyz", client.model)] == [
            200,
            503,
            503,
        ]
        assert client.predict(RECORDS)[0] == 503
        assert 'occfm_serve_model_loaded{application="occfm"} 0' in client.ask("/metrics")[1]


def test_what_keeps_it_from_starting_is_named(client, path):
    for serve, model, cause in [
        ({"port": client.port}, path, "cannot listen on 127.0.0.1"),
        ({"port": 0}, path.with_name("absent"), "absent does not exist"),
        ({"port": 0}, __file__, "not an occfm model"),
        ({"port": 0, "token": " "}, path, "serve.token is empty"),
    ]:
        with pytest.raises(UsageError, match=cause):
            run_server(Settings(serve=serve), str(model), None)

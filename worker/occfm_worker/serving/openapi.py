"""The OpenAPI description of the routes."""

from importlib import metadata

from occfm.features.signature import Kind
from occfm.ranking.policy import STRONGEST
from occfm.scoring.version import Version
from occfm_worker.serving.record_schema import Schema, record_schema
from occfm_worker.settings.root import Settings


def _object(*optional: str, **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _json(about: str, schema: Schema) -> Schema:
    return {"description": about, "content": {"application/json": {"schema": schema}}}


_TEXT, _NUMBER, _ANY_INTEGER = {"type": "string"}, {"type": "number"}, {"type": ["integer", "null"]}
_RECORD = {"type": "object", "description": "A record in the shape of the features topic."}
_PREDICTIONS = {"predictions": _list(_NUMBER), "model_version": _ANY_INTEGER}
_POLICY = {
    "k": _ANY_INTEGER | {"minimum": 0, "description": "How many instances to choose. By default, all."},
    "explore": {
        "type": ["boolean", "number", "null"],
        "minimum": 0,
        "maximum": STRONGEST,
        "default": True,
        "description": "Whether to explore, or how strongly, where true is 1.",
    },
    "seed": _ANY_INTEGER | {"minimum": 0, "description": "Repeats a draw. Each request needs another."},
}
_RANKING = _object(
    order=_list({"type": "integer"}) | {"description": "The indices of the instances to show, in order."},
    scores=_list(_NUMBER) | {"description": "One for each instance, as `:predict` gives them."},
    propensities=_list(_NUMBER) | {"description": "For each entry of `order`, its chance of that place."},
    model_version=_ANY_INTEGER,
)
_TERM = _object(features=_list(_TEXT), contribution=_NUMBER)
_EXPLANATION = _object(score=_NUMBER, bias=_NUMBER, contributions=_list(_TERM))
_ERROR = _object("index", "field", error=_TEXT, index=_ANY_INTEGER, field={"type": ["string", "null"]})
_FIELD = _object(
    name=_TEXT,
    kind={"enum": list(Kind)},
    unit={"type": ["string", "null"]},
    list={"type": "boolean"},
    usually_present={"type": "boolean"},
)
_STATUS = _object(
    *("model_version", "task", "age_seconds", "shard", "signature"),
    name=_TEXT,
    ready={"type": "boolean"},
    model_version_status=_list(_object(version=_TEXT, state=_TEXT, status={"type": "object"})),
    model_version=_ANY_INTEGER,
    task={"enum": ["classification", "regression"]},
    age_seconds=_NUMBER,
    shard=_ANY_INTEGER,
    signature=_list(_FIELD),
)
_METADATA = _object(
    model_spec=_object(name=_TEXT, signature_name=_TEXT, version=_TEXT),
    metadata=_object(signature_def={"type": "object"}),
)
_VERSION = {"name": "version", "in": "path", "required": True, "schema": {"type": "integer", "minimum": 0}}


def description(settings: Settings, version: Version | None) -> Schema:
    """The document that /openapi.json gives. With a `version`, it describes that model's records."""
    record = _RECORD if version is None else record_schema(version.mapper) | _RECORD
    model = f"/v1/models/{settings.application}"
    probe = _object(status=_TEXT)
    security: list[Schema] = [{"token": []}] if settings.serve.token else []
    unauthorized = {"401": _json("The bearer token is missing or wrong.", _ERROR)}
    a_record = {"$ref": "#/components/schemas/Record"}
    instances = _list(a_record) | {"maxItems": settings.serve.max_instances}
    no_model = {"503": _json("There is no model yet.", _ERROR)}
    refusals = {
        **unauthorized,
        **no_model,
        "400": _json("A bad body or record. A record's `index` is null for the context.", _ERROR),
        "408": _json("The body did not arrive in time.", _ERROR),
        "413": _json("The request is past a limit.", _ERROR),
    }

    def post(name: str, about: str, answer: Schema, **own_keys: Schema) -> Schema:
        optional = {"context": a_record, **own_keys, "signature_name": _TEXT}
        keys = _object(*optional, instances=instances, **optional)
        question = _json("`context` has what the instances share.", keys | {"additionalProperties": False})
        body = question | {"required": True}
        responses = {"200": _json(about, answer)} | refusals
        return {
            "post": {"operationId": name, "security": security, "requestBody": body, "responses": responses}
        }

    def get(name: str, responses: Schema) -> Schema:
        needed = security if "401" in responses else []
        return {"get": {"operationId": name, "security": needed, "responses": responses}}

    explained = _object(**_PREDICTIONS, explanations=_list(_EXPLANATION))
    status = {"200": _json("The model in use.", _STATUS), "503": _json("There is none yet.", _STATUS)}
    about = {"200": _json("The model's name, version and signature.", _METADATA)}
    of_the_model = {
        ":predict": post("predict", "A score for each instance.", _object(**_PREDICTIONS)),
        ":rerank": post("rerank", "The instances to show, chosen with exploration.", _RANKING, **_POLICY),
        ":explain": post("explain", "Each score, split among features and pairs.", explained),
        "": get("status", status | unauthorized),
        "/metadata": get("metadata", about | unauthorized | no_model),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "occfm serve", "version": metadata.version("occfm")},
        "components": {
            "schemas": {"Record": record},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "paths": {
            **{f"{model}{end}": route for end, route in of_the_model.items()},
            **{
                f"{model}/versions/{{version}}{end}": _versioned(route) for end, route in of_the_model.items()
            },
            "/v1/models": get(
                "models", {"200": _json("Its name.", _object(models=_list(_TEXT)))} | unauthorized
            ),
            "/healthz": get("health", {"200": _json("The server answers.", probe)}),
            "/readyz": get(
                "ready", {"200": _json("It has a model.", probe), "503": _json("Not yet.", probe)}
            ),
            "/metrics": get("metrics", {"200": {"description": "Metrics for Prometheus."}}),
        },
    }


def _versioned(route: Schema) -> Schema:
    """The same route, for a path that names the model's version."""
    ((method, operation),) = route.items()
    changes = {
        "operationId": f"{operation['operationId']}_version",
        "parameters": [_VERSION],
        "responses": operation["responses"] | {"404": _json("Another version is in use.", _ERROR)},
    }
    return {method: operation | changes}

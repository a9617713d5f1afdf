"""The OpenAPI description of the routes."""

from collections.abc import Mapping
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
_VERSIONS = {"type": "object", "additionalProperties": _ANY_INTEGER, "description": "By application."}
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
    *("model_version", "task", "age_seconds", "shard", "signature", "model_versions", "formula"),
    name=_TEXT,
    model_versions=_VERSIONS,
    formula=_TEXT,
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


_UNAUTHORIZED = {"401": _json("The bearer token is missing or wrong.", _ERROR)}
_NO_MODEL = {"503": _json("There is no model yet.", _ERROR)}
_REFUSALS = {
    **_UNAUTHORIZED,
    **_NO_MODEL,
    "400": _json("A bad body or record. A record's `index` is null for the context.", _ERROR),
    "408": _json("The body did not arrive in time.", _ERROR),
    "413": _json("The request is past a limit.", _ERROR),
}


def description(settings: Settings, versions: Mapping[str, Version | None]) -> Schema:
    """The document that /openapi.json gives. It describes the records of the applications with a version."""
    # The first application's names are plain, so that a generated client outlasts the adding of others.
    suffixes = {name: f"_{name}" for name in (*versions, *settings.serve.values)} | {next(iter(versions)): ""}
    records: Schema = {
        f"Record{suffixes[name]}": _RECORD if version is None else record_schema(version.mapper) | _RECORD
        for name, version in versions.items()
    }
    references = {name: {"$ref": f"#/components/schemas/Record{suffixes[name]}"} for name in versions}
    for name, formula in settings.serve.formulas.items():
        records[f"Record{suffixes[name]}"] = {"allOf": [references[each] for each in formula.applications]}
        references[name] = {"$ref": f"#/components/schemas/Record{suffixes[name]}"}

    paths: Schema = {}
    for name, suffix in suffixes.items():
        for end, route in _routes_of(settings, name, references[name], suffix).items():
            paths[f"/v1/models/{name}{end}"] = route
            paths[f"/v1/models/{name}/versions/{{version}}{end}"] = _versioned(route)
    probe = _object(status=_TEXT)
    names = {"200": _json("Their names.", _object(models=_list(_TEXT)))}
    ready = {"200": _json("It has every model.", probe), "503": _json("Not yet.", probe)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "occfm serve", "version": metadata.version("occfm")},
        "components": {
            "schemas": records,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "paths": {
            **paths,
            "/v1/models": _get(settings, "models", names | _UNAUTHORIZED),
            "/healthz": _get(settings, "health", {"200": _json("The server answers.", probe)}),
            "/readyz": _get(settings, "ready", ready),
            "/metrics": _get(settings, "metrics", {"200": {"description": "Metrics for Prometheus."}}),
        },
    }


def _routes_of(settings: Settings, name: str, record: Schema, suffix: str) -> Schema:
    """The routes of one application or value, by what follows its name."""
    is_value = name in settings.serve.values
    instances = _list(record) | {"maxItems": settings.serve.max_instances}

    def post(operation: str, about: str, answer: Schema, **own_keys: Schema) -> Schema:
        if is_value:
            answer = answer | {"properties": answer["properties"] | {"model_versions": _VERSIONS}}
        optional = {"context": record, **own_keys, "signature_name": _TEXT}
        keys = _object(*optional, instances=instances, **optional)
        question = _json("`context` has what the instances share.", keys | {"additionalProperties": False})
        described = {
            "operationId": operation + suffix,
            "security": _security(settings),
            "requestBody": question | {"required": True},
            "responses": {"200": _json(about, answer)} | _REFUSALS,
        }
        return {"post": described}

    explained = _object(**_PREDICTIONS, explanations=_list(_EXPLANATION))
    status = {"200": _json("The model in use.", _STATUS), "503": _json("There is none yet.", _STATUS)}
    about = {"200": _json("The model's name, version and signature.", _METADATA)}
    routes = {
        ":predict": post("predict", "A score for each instance.", _object(**_PREDICTIONS)),
        ":rerank": post("rerank", "The instances to show, chosen with exploration.", _RANKING, **_POLICY),
        ":explain": post("explain", "Each score, split among features and pairs.", explained),
        "": _get(settings, f"status{suffix}", status | _UNAUTHORIZED),
        "/metadata": _get(settings, f"metadata{suffix}", about | _UNAUTHORIZED | _NO_MODEL),
    }
    if is_value:
        del routes[":explain"]
    return routes


def _get(settings: Settings, operation: str, responses: Schema) -> Schema:
    needed = _security(settings) if "401" in responses else []
    return {"get": {"operationId": operation, "security": needed, "responses": responses}}


def _security(settings: Settings) -> list[Schema]:
    return [{"token": []}] if settings.serve.token else []


def _versioned(route: Schema) -> Schema:
    """The same route, for a path that names the model's version."""
    ((method, operation),) = route.items()
    changes = {
        "operationId": f"{operation['operationId']}_version",
        "parameters": [_VERSION],
        "responses": operation["responses"] | {"404": _json("Another version is in use.", _ERROR)},
    }
    return {method: operation | changes}

"""The server's routes."""

import asyncio
import hmac
import time
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from aiohttp.web import Request, Response
from prometheus_client import CollectorRegistry, ProcessCollector
from pydantic_core import to_json

from occfm.scoring.follower import Source
from occfm.scoring.requests import RecordError
from occfm.scoring.value import Valuation
from occfm.scoring.version import Version
from occfm_worker.errors import UsageError
from occfm_worker.monitoring import http_server
from occfm_worker.monitoring.server import scrape
from occfm_worker.serving.answers import (
    Answer,
    Model,
    Refusal,
    explanations,
    load_kernels,
    predictions,
    ranking,
    versions_of,
)
from occfm_worker.serving.measures import EveryApplication, Measures
from occfm_worker.serving.openapi import description
from occfm_worker.settings.root import Settings

Work = Callable[[bytes, Model, Settings], Answer]

_LARGEST_AT_ONCE_BYTES = 256_000
"""A smaller body is scored sooner than a thread could be handed it. A larger one would hold others up."""


class Routes:
    """Answers HTTP requests with whichever version each application's source has at the time."""

    def __init__(self, settings: Settings, sources: Mapping[str, Source]) -> None:
        self._settings = settings
        self._sources = sources
        self._formulas = settings.serve.formulas
        self._applications_of = {name: (name,) for name in sources} | {
            name: formula.applications for name, formula in self._formulas.items()
        }
        """For each name that is served."""
        secret = settings.serve.token
        self._token = None if secret is None else secret.reveal("serve.token").strip().encode()
        if self._token == b"":
            raise UsageError("serve.token is empty")
        self._measures = {name: Measures(name, source) for name, source in sources.items()}
        self._registry = CollectorRegistry()
        self._registry.register(EveryApplication(list(self._measures.values())))
        ProcessCollector(registry=self._registry)
        load_kernels(settings)

    def app(self) -> web.Application:
        """The aiohttp application."""
        app = web.Application(
            middlewares=[_errors_as_json], client_max_size=self._settings.serve.max_body_bytes
        )
        for model in ("/v1/models/{name}", "/v1/models/{name}/versions/{version:[0-9]+}"):
            app.router.add_post(f"{model}:predict", self._predict)
            app.router.add_post(f"{model}:rerank", self._rerank)
            app.router.add_post(f"{model}:explain", self._explain)
            app.router.add_get(f"{model}/metadata", self._metadata)
            app.router.add_get(model, self._status)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/readyz", self._readiness)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/openapi.json", self._description)
        app.router.add_get("/", self._health)
        return app

    async def _predict(self, request: Request) -> Response:
        return await self._answer(request, predictions)

    async def _rerank(self, request: Request) -> Response:
        return await self._answer(request, ranking)

    async def _explain(self, request: Request) -> Response:
        return await self._answer(request, explanations)

    async def _answer(self, request: Request, work: Work) -> Response:
        began_s = time.perf_counter()
        status = HTTPStatus.INTERNAL_SERVER_ERROR
        # A request for a name that is not served counts for the first application.
        applications = self._applications_of.get(request.match_info["name"], tuple(self._sources)[:1])
        measures = [self._measures[name] for name in applications]
        try:
            self._admit(request)
            body = await self._body(request)
            model = self._model(request)

            def respond() -> tuple[Answer, Response]:
                try:
                    answer = work(body, model, self._settings)
                except RecordError as error:
                    where = {"index": error.index, "field": error.field}
                    raise Refusal(HTTPStatus.BAD_REQUEST, str(error), **where) from None
                return answer, _json(answer.body)

            is_quick = work is not explanations and len(body) * len(measures) <= _LARGEST_AT_ONCE_BYTES
            answer, response = respond() if is_quick else await asyncio.to_thread(respond)
            for each, counts in zip(measures, answer.counts, strict=True):
                each.features += counts.features
                each.unknown += counts.unknown
            status = HTTPStatus.OK
            return response
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            for each in measures:
                each.note_request(status, time.perf_counter() - began_s)

    def _admit(self, request: Request) -> None:
        """Refuse a request with a wrong token, or for another model."""
        if not self._is_authorized(request):
            raise Refusal(HTTPStatus.UNAUTHORIZED, "the request needs serve.token as its bearer token")
        served = list(self._applications_of)
        if request.match_info.get("name", served[0]) not in served:
            lead = "the only model here is" if len(served) == 1 else "the models here are"
            raise Refusal(HTTPStatus.NOT_FOUND, f"{lead} {', '.join(served)}")

    def _is_authorized(self, request: Request) -> bool:
        if self._token is None:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_ours = hmac.compare_digest(token.strip().encode(errors="surrogateescape"), self._token)
        return scheme.lower() == "bearer" and is_ours

    def _current(self, name: str) -> Model | None:
        """What a served name stands for now. None while some application of it has no model."""
        found = {each: self._sources[each].current for each in self._applications_of[name]}
        versions = {each: version for each, version in found.items() if version is not None}
        if len(versions) < len(found):
            return None
        return Valuation(self._formulas[name], versions) if name in self._formulas else versions[name]

    def _lacking(self, applications: Iterable[str]) -> list[str]:
        return [name for name in applications if self._sources[name].current is None]

    def _model(self, request: Request) -> Model:
        """The model in use. Refuses a request that names another version, since no other is kept."""
        name = request.match_info["name"]
        model = self._current(name)
        if model is None:
            whose = (
                f" of {', '.join(self._lacking(self._applications_of[name]))}"
                if name in self._formulas
                else ""
            )
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"there is no model{whose} yet: the log says why")
        served = _name_of(model)
        if request.match_info.get("version", served).lstrip("0") != served.lstrip("0"):
            problem = f"the only version here is {served}. Leave /versions out to get whichever is current"
            raise Refusal(HTTPStatus.NOT_FOUND, problem)
        return model

    async def _body(self, request: Request) -> bytes:
        most = request.client_max_size
        too_large = f"the body is larger than serve.max_body_bytes = {most}"
        if (request.content_length or 0) > most:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large)
        try:
            async with asyncio.timeout(http_server.STALL_S):
                return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large) from None
        except TimeoutError:
            problem = f"the body did not arrive within {http_server.STALL_S:g} s"
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, problem) from None
        except (OSError, HttpProcessingError, web.RequestPayloadError):
            raise Refusal(HTTPStatus.BAD_REQUEST, "the body was cut short") from None

    async def _status(self, request: Request) -> Response:
        """`name` and `ready` are KServe's, and `model_version_status` is TensorFlow Serving's."""
        self._admit(request)
        name = request.match_info["name"]
        status: dict[str, Any] = {"name": name, "ready": False}
        if self._current(name) is None:
            return _json(status | {"model_version_status": []}, HTTPStatus.SERVICE_UNAVAILABLE)
        model = self._model(request)
        fine = {"error_code": "OK", "error_message": ""}
        available = {"version": _name_of(model), "state": "AVAILABLE", "status": fine}
        status |= {"ready": True, "model_version_status": [available], **versions_of(model)}
        if isinstance(model, Version):
            head = self._sources[name].head
            status |= {
                "task": model.task,
                "age_seconds": round(model.age_s, 3),
                "shard": head.shard if head else None,
                "signature": model.signature.described(),
            }
        else:
            oldest_s = max(version.age_s for version in model.versions.values())
            status |= {"formula": self._settings.serve.values[name], "age_seconds": round(oldest_s, 3)}
        return _json(status)

    async def _metadata(self, request: Request) -> Response:
        """The model's name, version and signature, in TensorFlow Serving's form."""
        self._admit(request)
        version = _name_of(self._model(request))
        spec = {"name": request.match_info["name"], "signature_name": "", "version": version}
        any_length = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
        scores = {"name": "predictions", "dtype": "DT_DOUBLE", "tensor_shape": any_length}
        signature = {
            "inputs": {},  # An instance is a record of any shape, and no tensor.
            "outputs": {"predictions": scores},
            "method_name": "tensorflow/serving/predict",
        }
        signatures = {"signature_def": {"serving_default": signature}}
        return _json({"model_spec": spec, "metadata": {"signature_def": signatures}})

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        return _json({"models": list(self._applications_of)})

    async def _health(self, _: Request) -> Response:
        return _json({"status": "alive"})

    async def _readiness(self, _: Request) -> Response:
        """A stale model is still ready: all replicas grow stale together, and an old score beats none."""
        if self._lacking(self._sources):
            return _json({"status": "waiting for a model"}, HTTPStatus.SERVICE_UNAVAILABLE)
        return _json({"status": "ready"})

    async def _metrics(self, request: Request) -> Response:
        return scrape(self._registry, request)

    async def _description(self, request: Request) -> Response:
        """Anyone may read the routes, but the model's fields are for those who may ask for scores."""
        is_authorized = self._is_authorized(request)
        versions = {name: source.current if is_authorized else None for name, source in self._sources.items()}
        return _json(description(self._settings, versions))


def _name_of(model: Model) -> str:
    """A version as TensorFlow Serving's routes name it. That of a value, or of a file without one, is 0."""
    return str(versions_of(model)["model_version"] or 0)


@web.middleware
async def _errors_as_json(request: Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:  # The router has no such path, or no such method for it.
        response = _json({"error": f"{error.reason}: see /openapi.json"}, error.status)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    except Refusal as refusal:
        response = _json(refusal.body, refusal.status)
        if refusal.status == HTTPStatus.UNAUTHORIZED:
            response.headers["WWW-Authenticate"] = "Bearer"
        if not request.content.is_eof():
            response.force_close()
        return response


def _json(body: object, status: int = HTTPStatus.OK) -> Response:
    return Response(body=to_json(body, inf_nan_mode="null"), status=status, content_type="application/json")

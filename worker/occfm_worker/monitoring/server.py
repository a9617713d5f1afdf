"""Serves /metrics, /healthz and /readyz from a thread of its own."""

import errno
import json
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from occfm_worker.errors import UsageError
from occfm_worker.monitoring.collector import new_registry
from occfm_worker.monitoring.http_server import answering, listen, url_of
from occfm_worker.monitoring.status import FixedSettings, WorkerStatus
from occfm_worker.monitoring.views import WorkerView
from occfm_worker.settings.monitoring import MetricsSettings

log = logging.getLogger(__name__)

_MOST_CONNECTIONS = 128
_DEFAULT_PORTS = 16


@contextmanager
def serve(metrics: MetricsSettings, fixed: FixedSettings, status: WorkerStatus) -> Iterator[str | None]:
    """Listen until the block ends. Yields the base URL, or None if the endpoints are turned off."""
    if not metrics.enabled:
        yield None
        return
    try:
        listener = _listen(metrics)
    except OSError as error:
        raise UsageError(
            f"cannot serve metrics on {metrics.host}, port {metrics.port}: {error.strerror}. "
            "Change metrics.host or metrics.port (0 takes any free port), or set metrics.enabled = false"
        ) from None
    url = url_of(metrics.host, listener)
    with listener, answering(_Routes(metrics, fixed, status).app(), listener, _MOST_CONNECTIONS):
        log.info("serving metrics at %s/metrics", url)
        yield url


def _listen(metrics: MetricsSettings) -> socket.socket:
    """A port that is set must be had, since Prometheus looks there. The default one gives way."""
    last_port = metrics.port if "port" in metrics.model_fields_set else metrics.port + _DEFAULT_PORTS - 1
    port = metrics.port
    while True:
        try:
            listener = listen(metrics.host, port)
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port == last_port:
                raise
            port += 1
    if port != metrics.port:
        log.warning(
            "port %d is taken, so metrics are on port %d. Set metrics.port to choose", metrics.port, port
        )
    return listener


def scrape(registry: CollectorRegistry, request: web.Request) -> web.Response:
    """The registry's metrics, in the format that the request asks for."""
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return web.Response(body=encode(registry), headers={"Content-Type": content_type})


class _Routes:
    def __init__(self, metrics: MetricsSettings, fixed: FixedSettings, status: WorkerStatus) -> None:
        self._stall_after_s = metrics.stall_after.total_seconds()
        self._fixed = fixed
        self._status = status
        self._registry = new_registry(fixed, status)

    def app(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/readyz", self._readiness)
        app.router.add_get("/{other:.*}", self._other)
        return app

    async def _metrics(self, request: web.Request) -> web.Response:
        return scrape(self._registry, request)

    async def _health(self, _: web.Request) -> web.Response:
        """An outage is no failure here: a restart would not end it, and would add a recovery."""
        age_s = WorkerView(self._fixed, self._status).loop_age_s
        healthy = age_s < self._stall_after_s
        return _probe_reply(
            healthy, state="alive" if healthy else "stalled", loop_age_seconds=round(age_s, 3)
        )

    async def _readiness(self, _: web.Request) -> web.Response:
        """A standby is ready, or a rolling update would wait for ever on a pod that has no shard."""
        worker = WorkerView(self._fixed, self._status)
        return _probe_reply(
            worker.state in ("running", "standby"),
            state=worker.state,
            shards={number: shard.phase_now for number, shard in worker.shards.items()},
            outages=sorted(worker.outages),
        )

    async def _other(self, _: web.Request) -> web.Response:
        return web.Response(status=HTTPStatus.NOT_FOUND, text="Try /metrics, /healthz or /readyz.\n")


def _probe_reply(good: bool, **body: object) -> web.Response:
    status = HTTPStatus.OK if good else HTTPStatus.SERVICE_UNAVAILABLE
    return web.Response(
        status=status, body=json.dumps(body).encode() + b"\n", content_type="application/json"
    )

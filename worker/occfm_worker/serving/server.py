"""Finds the model, opens the port, and answers on it."""

import logging
import threading
from contextlib import ExitStack, closing

from occfm.scoring.follower import Fixed, Follower, Source
from occfm.scoring.version import Version
from occfm_worker.errors import UsageError
from occfm_worker.monitoring.http_server import answering, listen, url_of
from occfm_worker.serving.app import Routes
from occfm_worker.settings.root import Settings

log = logging.getLogger(__name__)

MOST_CONNECTIONS = 4096


def run_server(settings: Settings, model: str | None, stop: threading.Event) -> None:
    """Serve the model file at `model`, or else follow the published models, until `stop` is set."""
    serve = settings.serve
    if model is not None and (serve.applications or serve.values):
        # The worker's own settings file may well have them.
        log.warning("--model serves one file, so serve.applications and serve.values have no effect")
        settings = settings.model_copy(
            update={"serve": serve.model_copy(update={"applications": (), "values": {}})}
        )
    try:
        listener = listen(serve.host, serve.port)
    except OSError as error:
        raise UsageError(f"cannot listen on {serve.host}, port {serve.port}: {error.strerror}") from None
    with listener, ExitStack() as opened:
        sources = {
            name: opened.enter_context(closing(_source(settings, name, model)))
            for name in settings.served_applications
        }
        app = Routes(settings, sources).app()
        for source in sources.values():
            source.start()
        for name in (*sources, *settings.serve.values):
            log.info("serving at %s/v1/models/%s", url_of(serve.host, listener), name)
        with answering(app, listener, MOST_CONNECTIONS):
            stop.wait()


def _source(settings: Settings, application: str, model: str | None) -> Source:
    store = settings.checkpoint
    try:
        if model is not None:
            is_alike = "://" in model and model.partition("://")[0] == store.store.partition("://")[0]
            return Fixed(Version.at(model, store.revealed_options() if is_alike else {}))
        return Follower(store.store, application, store.revealed_options())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot use the {'store' if model is None else 'model file'}: {error}") from None

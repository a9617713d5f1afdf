"""The app of `occfm serve` on a thread of this process, and a client for it."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from occfm.solvers.saving import model_state
from occfm.storage.model_file import write_state
from occfm_worker.monitoring.http_server import answering, listen
from occfm_worker.serving.app import Routes
from occfm_worker.serving.server import MOST_CONNECTIONS, run_server
from tests.support.waiting import free_port, wait_for


def save_with(learner, path, **values):
    """A model file with what a worker adds to one, such as `mapping` and `version`."""
    state = model_state(learner)
    write_state(state._replace(values=state.values | values), path)


class Client:
    def __init__(self, port, application):
        self.port, self.model = port, f"/v1/models/{application}"

    def ask(self, path, body=None, **headers):
        """The status, and the answer as JSON or else as text. A dictionary is sent as JSON."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        return reply.status, json.loads(text) if "json" in reply.headers["content-type"] else text

    def predict(self, instances, **more):
        return self.ask(f"{self.model}:predict", {"instances": instances, **more})


@contextmanager
def serving(settings, source=None, **sources):
    app = Routes(settings, sources or {settings.application: source}).app()
    with listen("127.0.0.1", 0) as listener, answering(app, listener, MOST_CONNECTIONS):
        yield Client(listener.getsockname()[1], settings.application)


@contextmanager
def running_server(settings):
    """All that `occfm serve` does with these settings, on a free port."""
    port, stop = free_port(), threading.Event()
    settings = settings.model_copy(update={"serve": settings.serve.model_copy(update={"port": port})})

    def listens():
        assert not running.done(), running.result()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_server, settings, None, stop)
        try:
            wait_for(listens, "the server to listen")
            yield Client(port, settings.application)
        finally:
            stop.set()

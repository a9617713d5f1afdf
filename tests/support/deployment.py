"""An application of a test's own: its topics, its settings file, and `occfm` commands as child processes."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from occfm_worker.kafka.topics import needed_topics
from occfm_worker.service import Worker
from occfm_worker.settings.kafka import TopicSettings, topic_names
from occfm_worker.settings.root import load_settings
from tests.support import messages
from tests.support.java import CHECKOUT
from tests.support.topics import create_topics, produce, read_topic, unique_name
from tests.support.waiting import free_port, wait_for

OCCFM = (sys.executable, "-m", "occfm_worker")


def now_ms():
    return time.time_ns() // 1_000_000


class Deployment(ExitStack):
    """A context manager that ends the workers it started. `settings` has dotted keys."""

    def __init__(self, bootstrap, folder, settings=None):
        super().__init__()
        self.bootstrap = bootstrap
        self.folder = Path(folder)
        self.config = self.folder / "occfm.toml"
        self.settings = {
            "application": unique_name(),
            "kafka.bootstrap_servers": bootstrap,
            "checkpoint.store": str(self.folder / "checkpoints"),
        }
        self.configure(settings or {})

    def configure(self, changes):
        """Rewrites the settings file. None removes a key."""
        self.settings = {key: value for key, value in (self.settings | changes).items() if value is not None}
        self.config.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in self.settings.items()))
        self.application = self.settings["application"]
        named = {role: self.settings.get(f"topics.{role}") for role in TopicSettings.model_fields}
        self.topics = topic_names(TopicSettings(**named), self.application)
        return self

    def create_topics(self, input_partitions=None):
        needed = needed_topics(self.topics, self.settings.get("shards", 1))
        counts = {topic.name: topic.partitions for topic in needed}
        if input_partitions:
            counts |= {name: input_partitions for each in self.topics.inputs.values() for name in each.names}
        create_topics(self.bootstrap, counts)
        return self

    def send(self, events=(), labels=()):
        """Produces records made by tests.support.messages."""
        produce(self.bootstrap, self.topics.features, events)
        produce(self.bootstrap, self.topics.labels, labels)

    def predictions(self, at_least=0):
        found = read_topic(self.bootstrap, self.topics.predictions, at_least)
        return [messages.decode("prediction", message.value()) for message in found]

    def occfm(self, *arguments, env=None):
        """Runs a command to its end with `--config`, as in `occfm("model", "list")`."""
        return subprocess.run(
            [*OCCFM, *map(str, arguments), "--config", self.config],
            cwd=CHECKOUT,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=600,
        )

    def start(self, *overrides, env=None, wait=True, release=None):
        """Starts `occfm run` with these flags or KEY=VALUE settings, and waits until it is ready.

        `release` is the folder of an earlier release to run instead.
        """
        worker = RunningWorker(self.config, overrides, env, release)
        self.callback(worker.kill)
        if wait:
            worker.wait_until_ready()
        return worker

    def start_here(self, *overrides, accept_gap=False):
        """The same worker on a thread of this process, which saves loading its kernels again."""
        worker = ThreadedWorker(load_settings(self.config, ["metrics.enabled=false", *overrides]), accept_gap)
        self.callback(worker.end)
        return worker


class ThreadedWorker:
    """A worker on a thread of the test's own process."""

    def __init__(self, settings, accept_gap):
        worker = Worker(settings, accept_gap=accept_gap)
        self._stop = threading.Event()
        pool = ThreadPoolExecutor(1)
        self.status = worker.status
        self._running = pool.submit(worker.run, self._stop)
        pool.shutdown(wait=False)

    def total(self, name):
        """A count of the statistics, or an outcome of the join, over the shards that are running."""
        every = filter(None, (shard.statistics for shard in self.status.shards.copy().values()))
        return sum(each.join[name] if name in each.join else getattr(each, name) for each in every)

    def wait_for(self, condition, what):
        def holds():
            assert not self._running.done(), f"the worker ended: {self._running.result()}"
            return condition()

        return wait_for(holds, what, timeout=300)

    def wait_for_total(self, name, at_least):
        self.wait_for(lambda: self.total(name) >= at_least, f"{name} to reach {at_least}")

    def failure(self):
        """Waits for it to end by itself."""
        return self._running.exception(300)

    def end(self):
        self._stop.set()
        return self.failure()

    def stop(self):
        assert self.end() is None


class RunningWorker:
    """`occfm run` as a child process, with its log in a file and its endpoints on a free port."""

    def __init__(self, config, overrides=(), env=None, release=None):
        self.port = free_port()
        self.log = config.with_name(f"worker-{self.port}.log")
        all_overrides = (f"metrics.port={self.port}", *overrides)
        flags = [each if each.startswith("--") else f"--set={each}" for each in all_overrides]
        release_path = {"PYTHONPATH": str(release / "worker")} if release else {}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*OCCFM, "run", "--config", config, *flags],
                cwd=release or CHECKOUT,
                env=os.environ | release_path | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def get(self, path):
        """The status and body of an endpoint; (None, "") while nothing listens."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        except ConnectionError:
            return None, ""
        finally:
            connection.close()

    def metric(self, name, **labels):
        """The sum of a metric's series that have these labels."""
        # Parsing the whole page would take most of the time of those that poll.
        lines = [line for line in self.get("/metrics")[1].splitlines() if line.startswith(name)]
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait_for(self, condition, what, timeout=600.0, every=0.1):
        """Fails at once, showing the log, if the worker ends first."""

        def holds():
            if self.process.poll() is not None:
                raise RuntimeError(f"the worker ended with {self.process.returncode}:\n{self._log_tail()}")
            return condition()

        try:
            return wait_for(holds, what, timeout, every)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self._log_tail()}") from None

    def wait_until_ready(self):
        self.wait_for(lambda: self.get("/readyz")[0] == 200, "the worker to be ready")

    def wait_for_metric(self, name, at_least, **labels):
        self.wait_for(lambda: self.metric(name, **labels) >= at_least, f"{name} to reach {at_least}")

    def stop(self):
        """Sends SIGTERM, and expects a clean end."""
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(120) == 0, self._log_tail()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _log_tail(self):
        return self.log.read_text(errors="replace")[-4000:]


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, default=str)

"""A real Apache Kafka broker on loopback. `python -m tests.support.broker` runs one until interrupted."""

import argparse
import base64
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.java import LIGHT_JVM, classpath, run_to_end, why_no_java
from tests.support.waiting import free_port, wait_for

_READY = "Kafka Server started"

_FLAGS = (
    "-Xms128m",
    "-Xmx768m",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
)

_ONE_SMALL_NODE = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
    "group.initial.rebalance.delay.ms": 0,
    # A restarted node is refused until its earlier registration has lapsed.
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 500,
    "auto.create.topics.enable": "false",
    # Otherwise records with old timestamps vanish whenever the retention check happens to run.
    "log.retention.ms": -1,
    "log.index.size.max.bytes": 1 << 20,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "num.network.threads": 2,
    "num.io.threads": 2,
    "background.threads": 2,
}


def new_cluster_id():
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


class Broker:
    """One KRaft node. It keeps its ports and its data in `folder` across restarts."""

    def __init__(
        self,
        folder,
        *,
        port=None,
        properties=None,
        listeners=None,
        format_flags=(),
        jvm=LIGHT_JVM,
        classes=(),
        cluster_id=None,
    ):
        """`listeners` adds to the plaintext one: it maps a security protocol to a port."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "broker.log"
        self.process = None
        ports = {"PLAINTEXT": port or free_port(), **(listeners or {})}
        self.bootstrap = f"127.0.0.1:{ports['PLAINTEXT']}"
        self._java = ["java", *jvm, *_FLAGS, "-cp", ":".join([classpath(), *map(str, classes)])]
        self._properties = self.folder / "server.properties"
        self._write_properties(ports, properties or {})
        storage_flags = [
            f"--cluster-id={cluster_id or new_cluster_id()}",
            "--config",
            self._properties,
            *format_flags,
        ]
        run_to_end([*self._java, "kafka.tools.StorageTool", "format", *storage_flags])

    def _write_properties(self, ports, extra):
        voters = extra.get("controller.quorum.voters") or f"1@127.0.0.1:{free_port()}"
        controller = dict(voter.split("@") for voter in voters.split(","))[str(extra.get("node.id", 1))]
        advertised = ",".join(f"{protocol}://127.0.0.1:{port}" for protocol, port in ports.items())
        protocols = [f"{protocol}:{protocol}" for protocol in ports]
        properties = _ONE_SMALL_NODE | {
            "log.dirs": self.folder / "data",
            "controller.quorum.voters": voters,
            "listeners": f"{advertised},CONTROLLER://{controller}",
            "advertised.listeners": advertised,
            "listener.security.protocol.map": ",".join([*protocols, "CONTROLLER:PLAINTEXT"]),
        }
        self._properties.write_text(
            "".join(f"{key}={value}\n" for key, value in (properties | extra).items())
        )

    def launch(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self._java, "kafka.Kafka", self._properties],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def start(self):
        """Waits until it serves, launching it unless that has been done."""
        if not self.process:
            self.launch()
        try:
            wait_for(self._has_started, "the broker to start", timeout=600, every=0.2)
        except BaseException:
            self.stop()
            raise
        return self

    def _has_started(self):
        log = self.log.read_text(errors="replace")
        if self.process.poll() is not None:
            raise RuntimeError(f"the broker ended while starting:\n{log[-3000:]}")
        return _READY in log

    def stop(self, *, gracefully=False):
        """By default with SIGKILL, which is quicker, and loses nothing: the page cache outlives it."""
        if self.process:
            self.process.send_signal(signal.SIGTERM if gracefully else signal.SIGKILL)
            self.process.wait()
            self.process = None

    def restart(self, *, gracefully=False):
        self.stop(gracefully=gracefully)
        self.start()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()


@contextmanager
def any_broker(**options):
    """The address in OCCFM_TEST_BOOTSTRAP, or else that of a broker that lasts as long as the block."""
    if address := os.environ.get("OCCFM_TEST_BOOTSTRAP"):
        yield address
        return
    with tempfile.TemporaryDirectory(prefix="occfm-kafka-") as folder, Broker(folder, **options) as broker:
        yield broker.bootstrap


def main():
    parser = argparse.ArgumentParser(description="Run a Kafka broker whose data is deleted when it ends.")
    parser.add_argument("--port", type=int, default=9092)
    port = parser.parse_args().port
    if reason := why_no_java():
        sys.exit(f"The broker {reason}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="occfm-kafka-") as folder,
        Broker(folder, port=port) as broker,
    ):
        print(f"Kafka is listening on {broker.bootstrap}. Ctrl-C stops it and deletes its data.", flush=True)
        sys.exit(broker.process.wait())


if __name__ == "__main__":
    main()

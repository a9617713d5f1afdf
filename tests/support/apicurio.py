"""A real Schema Registry on loopback: Apicurio, through its API for Confluent's clients."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.java import LIGHT_JVM, apicurio_jar
from tests.support.waiting import free_port, wait_for


class RegistryApi:
    """What tests do to any registry, real or not, as a producer would."""

    def __init__(self, url):
        self.url = url

    def call(self, method, path, body=None):
        """The status and the parsed answer."""
        headers = {"Content-Type": "application/vnd.schemaregistry.v1+json"}
        request = Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=120) as answer:
                return answer.status, json.load(answer)
        except OSError as error:
            return (error.code, json.load(error)) if hasattr(error, "code") else (None, None)

    def register(self, subject, schema, references=(), kind="AVRO"):
        """Returns a dict with its `id`."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        body = {"schema": text, "schemaType": kind, "references": list(references)}
        status, answer = self.call("POST", f"/subjects/{subject}/versions", body)
        assert status == 200, answer
        return answer


class Apicurio(RegistryApi):
    """It keeps its schemas in memory."""

    def __init__(self, folder):
        self._port, self._folder = free_port(), Path(folder)
        super().__init__(f"http://127.0.0.1:{self._port}/apis/ccompat/v6")

    def __enter__(self):
        address = ("-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self._port}")
        log = self._folder / "registry.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                ["java", *LIGHT_JVM, "-Xmx384m", *address, "-jar", apicurio_jar()],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

        def answers():
            assert self.process.poll() is None, log.read_text(errors="replace")[-3000:]
            with suppress(ValueError):
                return self.call("GET", "/subjects")[0] == 200

        try:
            wait_for(answers, "the registry to start", timeout=240, every=0.3)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


@contextmanager
def any_registry():
    """The Apicurio at OCCFM_TEST_REGISTRY, or else one that lasts as long as the block."""
    if url := os.environ.get("OCCFM_TEST_REGISTRY"):
        yield RegistryApi(url)
        return
    with tempfile.TemporaryDirectory(prefix="occfm-registry-") as folder, Apicurio(folder) as registry:
        yield registry

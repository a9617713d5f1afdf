"""The real Prometheus and its tools, on loopback."""

import json
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import free_port, wait_for

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run_tool(name, *arguments, **options):
    """The standard output of a program that must succeed. Skips the test if it is not installed."""
    done = subprocess.run([_find(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def get(url):
    """The status and the body, or (None, "") while nothing listens."""
    try:
        with _DIRECT.open(url, timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as reply:
        return reply.code, reply.read().decode()
    except OSError:
        return None, ""


def samples(base_url):
    families = text_string_to_metric_families(get(f"{base_url}/metrics")[1])
    return [sample for family in families for sample in family.samples]


def reading(base_url, name, **labels):
    """The sum of a metric's series that have these labels, or None if there are none."""
    found = [s.value for s in samples(base_url) if s.name == name and labels.items() <= s.labels.items()]
    return sum(found) if found else None


class Prometheus:
    def __init__(self, url):
        self.url = url

    def api(self, path, **parameters):
        status, body = get(f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        assert status == 200, (parameters, body)
        return json.loads(body)["data"]

    def query(self, expression, **parameters):
        """Pairs of labels and value."""
        result = self.api("query", query=expression, **parameters)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def value(self, expression):
        """The value of the only series, or None if there is none."""
        result = self.query(expression)
        assert len(result) <= 1, result
        return result[0][1] if result else None


@contextmanager
def prometheus(folder, config):
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [
        _find("prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'series'}",
        f"--web.listen-address={address}",
        "--log.level=warn",
    ]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: process.poll() or get(f"http://{address}/-/ready")[0] == 200, "Prometheus")
            assert process.poll() is None
            yield Prometheus(f"http://{address}")
        finally:
            process.kill()


def _find(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")

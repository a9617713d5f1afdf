"""A stand-in for the part of Schema Registry's REST API that we use, on loopback.

It is for what Apicurio cannot show: outages, credentials, and Confluent's GUIDs, contexts and soft deletion.
A test holds the rest of its behaviour to Apicurio's.
"""

import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class StandInRegistry:
    """`authorization` is the header that it demands, and `tls` a server's SSLContext."""

    def __init__(self, authorization=None, tls=None, has_guids=True):
        self.versions = []
        self.deleted = set()
        self.requests = []
        self.outage = None
        """A status and a body to answer every request with."""
        self.authorization = authorization
        self._has_guids = has_guids
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.registry = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def register(self, subject, schema, references=(), kind="AVRO"):
        """Returns the version, with its `id` and `guid`. Each context counts its own ids."""
        number = 1 + sum(_context(version["subject"]) == _context(subject) for version in self.versions)
        self.versions.append(
            {
                "id": number,
                "guid": str(uuid.UUID(int=len(self.versions) + 1 << 64)),
                "subject": subject,
                "version": 1 + sum(version["subject"] == subject for version in self.versions),
                "schema": schema if isinstance(schema, str) else json.dumps(schema),
                "schemaType": kind,
                "references": list(references),
            }
        )
        return self.versions[-1]

    def answer(self, method, target, authorization, body):
        path, query = unquote(urlsplit(target).path), parse_qs(urlsplit(target).query)
        self.requests.append(f"{method} {path}")
        if self.outage:
            return self.outage
        if authorization != self.authorization:
            return 401, {"error_code": 401, "message": f"Unauthorized: {authorization}"}
        if path == "/subjects":
            return 200, sorted({version["subject"] for version in self.versions})
        if self._has_guids and (found := re.fullmatch(r"/schemas/guids/(.+)", path)):
            return self._first(40403, lambda version: version["guid"] == found[1])
        if found := re.fullmatch(r"/schemas/ids/(-?\d+)(/versions)?", path):
            status, version = self._by_id(int(found[1]), query.get("subject", [""])[0])
            listed = found[2] and status == 200
            return status, [{key: version[key] for key in ("subject", "version")}] if listed else version
        if method == "GET" and (found := re.fullmatch(r"/subjects/([^/]+)/versions", path)):
            numbers = [version["version"] for version in self.versions if version["subject"] == found[1]]
            return (200, numbers) if numbers else (404, {"error_code": 40401, "message": "Not found"})
        if found := re.fullmatch(r"/subjects/([^/]+)/versions/(\d+)", path):
            hidden = () if query.get("deleted") in (["true"], ["True"]) else self.deleted
            place = (found[1], int(found[2]))
            return self._first(
                40402, lambda v: (v["subject"], v["version"]) == place and v["id"] not in hidden
            )
        if method == "POST" and (found := re.fullmatch(r"/subjects/([^/]+)(/versions)?", path)):
            wanted = (found[1], json.loads(body["schema"]))
            status, known = self._first(40401, lambda v: (v["subject"], json.loads(v["schema"])) == wanted)
            if status == 404 and found[2]:
                return 200, self.register(found[1], body["schema"], body.get("references") or ())
            return status, known
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}

    def _by_id(self, number, subject):
        """As Confluent's does: under that subject in any context, or else in the default context."""
        same = [version for version in self.versions if version["id"] == number]
        under = [each for each in same if each["subject"].removeprefix(_context(each["subject"])) == subject]
        chosen = under or [each for each in same if not _context(each["subject"])]
        return self._first(40403, lambda version: version in chosen)

    def _first(self, error_code, matches):
        found = next(filter(matches, self.versions), None)
        return (200, found) if found else (404, {"error_code": error_code, "message": "Not found"})


class Gateway(StandInRegistry):
    """Stands before a real registry, so that a test can cut it off with `outage`."""

    def __init__(self, real):
        super().__init__()
        self._real = real

    def answer(self, method, target, _, body):
        self.requests.append(f"{method} {target}")
        return self.outage or self._real.call(method, target, body)


def _context(subject):
    return found[0] if (found := re.match(r":\.[^:]*:", subject)) else ""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, body = self.server.registry.answer(
            self.command, self.path, self.headers["Authorization"], sent
        )
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass

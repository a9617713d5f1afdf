"""A folder served as an S3 bucket on loopback. It lists the requests that it gets, and can refuse them."""

import contextlib
import os
import re
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from occfm.storage.durable import replacing
from tests.support.local_server import LocalServer
from tests.support.s3 import options_for

CREDENTIAL_ERRORS = [(400, "InvalidToken"), (400, "ExpiredToken"), (403, "InvalidAccessKeyId")]
LOST_BUCKET_ERRORS = [(404, "NoSuchBucket"), (404, None)]
"""The second is a proxy's page, with no code."""


class StandInS3(LocalServer):
    """A context manager. Set the variables of `s3.CLIENT_ENVIRONMENT` before making a client."""

    url = "s3://bucket"

    def __init__(self, folder):
        super().__init__(_Handler)
        self.folder = folder
        self.options = options_for(self.server_port)
        self.requests = []
        self.refusal = lambda path: None
        """Gives the status and the code with which to refuse a request, or None."""

    def handle_error(self, *_):
        """Workers are killed in the middle of requests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.server.requests.append(f"{self.command} {self.path}")
        if refusal := self.server.refusal(self.path):
            return self._refuse(*refusal)
        query = dict(parse_qsl(url.query))
        try:
            if self.command == "POST":
                self._delete(re.findall("<Key>(.*?)</Key>", body.decode()))
            elif self.command == "PUT":
                self._put(self._file(url.path), body)
            elif "list-type" in query:
                self._list(query.get("prefix", ""), query.get("delimiter"))
            else:
                self._get(self._file(url.path))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            self._refuse(404, "NoSuchKey")

    do_HEAD = do_PUT = do_POST = do_GET

    def _file(self, path):
        return self.server.folder / unquote(path).lstrip("/").partition("/")[2]

    def _get(self, file):
        data = file.read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not span:
            self._answer(200, data)
        elif int(span[1]) < len(data):
            self._answer(206, data[int(span[1]) : int(span[2]) + 1])
        else:
            self._refuse(416, "InvalidRange")

    def _put(self, file, data):
        if source := self.headers["x-amz-copy-source"]:
            data = self._file(source).read_bytes()
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            partial.write_bytes(data)
        self._answer(200, b"<CopyObjectResult/>" if source else b"")

    def _delete(self, keys):
        for key in keys:
            file = self.server.folder / key
            with contextlib.suppress(OSError):
                file.unlink()
                file.parent.rmdir()
        self._answer(200, b"<DeleteResult/>")

    def _list(self, prefix, delimiter):
        root = self.server.folder
        items = set()
        for folder, _, files in os.walk(root / prefix.rpartition("/")[0]):
            for file in files:
                key = os.path.relpath(f"{folder}/{file}", root)
                if not key.startswith(prefix):
                    continue
                child, is_folder, _ = key.removeprefix(prefix).partition("/")
                if delimiter and is_folder:
                    items.add(f"<CommonPrefixes><Prefix>{prefix}{child}/</Prefix></CommonPrefixes>")
                else:
                    items.add(f"<Contents><Key>{key}</Key><Size>1</Size></Contents>")
        self._answer(200, f"<ListBucketResult>{''.join(sorted(items))}</ListBucketResult>".encode())

    def _refuse(self, status, code):
        page = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>" if code else "No such page"
        self._answer(status, page.encode())

    def _answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Last-Modified", formatdate(usegmt=True))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

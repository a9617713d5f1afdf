"""An OAuth token endpoint on loopback, for the client credentials grant."""

import base64
import json
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs

from tests.support.local_server import LocalServer

CLIENT_ID = "occfm"
CLIENT_SECRET = "made-up-secret-5521"


class TokenEndpoint(LocalServer):
    """Its tokens are JWTs with no real signature. `issued` has them, and `scopes` what each was asked for."""

    def __init__(self):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/token"
        self.issued = []
        self.scopes = []

    def answer(self, authorization, form):
        if authorization != f"Basic {base64.b64encode(f'{CLIENT_ID}:{CLIENT_SECRET}'.encode()).decode()}":
            return 401, {"error": "invalid_client", "error_description": authorization}
        assert form["grant_type"] == ["client_credentials"]
        claims = {"sub": CLIENT_ID, "exp": int(time.time()) + 900, "jti": len(self.issued)}
        parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "unsigned"))
        self.issued.append(".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts))
        self.scopes += form.get("scope", [])
        return 200, {"access_token": self.issued[-1], "token_type": "Bearer", "expires_in": 900}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        status, body = self.server.answer(self.headers["Authorization"], form)
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass

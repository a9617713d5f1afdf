"""The settings of Schema Registry."""

from datetime import timedelta
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import field_validator, model_validator

from occfm_worker.settings.secret import Secret
from occfm_worker.settings.section import Duration, Section


class RegistrySettings(Section):
    """`[registry]`: where Schema Registry is, and how to sign in to it."""

    url: str | None = None
    """Schema Registry's address, or several with commas between them."""
    username: str | None = None
    """For basic authentication; on Confluent Cloud, the API key."""
    password: Secret | None = None
    """The password or API secret."""
    token: Secret | None = None
    """A bearer token, in place of a user name and password. If the registry refuses a token from a file, the
    file is read again."""
    oauth_url: str | None = None
    """The token endpoint, to sign in by OAuth's client credentials grant."""
    oauth_client_id: str | None = None
    """The OAuth client's id."""
    oauth_client_secret: Secret | None = None
    """The OAuth client's secret."""
    oauth_scope: str | None = None
    """The OAuth scope to ask for."""
    logical_cluster: str | None = None
    """With a token or OAuth on Confluent Cloud: the registry's id, as in `lsrc-123`."""
    identity_pool: str | None = None
    """With a token or OAuth on Confluent Cloud: the identity pool's id."""
    ca_file: Path | None = None
    """The certificates (PEM) to trust, for a private CA."""
    certificate_file: Path | None = None
    """The client's certificate (PEM), for mutual TLS."""
    key_file: Path | None = None
    """The client's private key (PEM)."""
    key_password: Secret | None = None
    """The password of the private key."""
    timeout: Duration = timedelta(seconds=5)
    """How long one request may take."""
    auto_register: bool = False
    """Whether the worker may register the schemas of its outputs. Otherwise it only looks them up."""

    @field_validator("url", "oauth_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is None:
            return None
        for address in url.split(","):
            if "@" in address:
                raise ValueError(
                    "an address is logged, so give the username and password in their own settings"
                )
            parts = urlsplit(address.strip())
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("an address starts with http:// or https:// and names a host")
        return url

    @model_validator(mode="after")
    def _has_whole_credentials(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("username and password go together")
        oauth = [self.oauth_url, self.oauth_client_id, self.oauth_client_secret]
        if any([*oauth, self.oauth_scope]) and not all(oauth):
            raise ValueError("oauth_url, oauth_client_id and oauth_client_secret go together")
        if sum(map(bool, (self.token, self.password, self.oauth_url))) > 1:
            raise ValueError("give either a token or a password or the oauth settings")
        if (self.key_file or self.key_password) and not self.certificate_file:
            raise ValueError("a key needs its certificate_file")
        return self

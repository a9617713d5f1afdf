"""A broker as a company would run it: TLS from a private CA, SCRAM or OAuth, and ACLs for everything."""

import datetime
import ipaddress
from pathlib import Path

from confluent_kafka.admin import AclBinding, AclBindingFilter, AdminClient
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.broker import Broker
from tests.support.java import CHECKOUT, classpath, run_to_end
from tests.support.waiting import free_port, wait_for

USER = "occfm"
PASSWORD = "correct-horse-7731"
KEY_PASSWORD = "battery-staple-4402"


class Authority:
    """A private certificate authority, whose own certificate is the file `path`."""

    def __init__(self, path):
        self.path = Path(path)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.path.write_bytes(self._sign(self.path.stem, self._key, x509.BasicConstraints(True, None)))

    def issue(self, name, path, password=None):
        """Writes a key and its certificate, good for 127.0.0.1, to one PEM file."""
        key = ec.generate_private_key(ec.SECP256R1())
        loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        protection = (
            serialization.BestAvailableEncryption(password.encode())
            if password
            else serialization.NoEncryption()
        )
        key_pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, protection)
        path.write_bytes(key_pem + self._sign(name, key, loopback))
        return path

    def _sign(self, name, key, extension):
        now = datetime.datetime.now(datetime.UTC)
        return (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string(f"CN={self.path.stem}"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(hours=1))
            .not_valid_after(now + datetime.timedelta(days=1))
            .add_extension(extension, critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )


class SecureBroker(Broker):
    """`bootstrap` stays in plain text, as the administrator's way in. `USER` signs in at the other two."""

    def __init__(self, folder):
        self.authority = Authority(folder / "private-ca.pem")
        self.client_certificate = self.authority.issue(USER, folder / "client.pem", KEY_PASSWORD)
        ports = {"SASL_SSL": free_port(), "SSL": free_port()}
        self.scram_bootstrap, self.mutual_tls_bootstrap = (f"127.0.0.1:{port}" for port in ports.values())
        properties = {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.authority.issue("broker", folder / "broker.pem"),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.authority.path,
            "ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512,OAUTHBEARER",
            "listener.name.sasl_ssl.oauthbearer.sasl.server.callback.handler.class": "TokenValidator",
            "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
                "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;"
            ),
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            ),
        }
        user = ["--add-scram", f"SCRAM-SHA-512=[name={USER},password={PASSWORD}]"]
        run_to_end(["javac", "-cp", classpath(), "-d", folder, CHECKOUT / "tests/kafka/TokenValidator.java"])
        super().__init__(folder, listeners=ports, properties=properties, format_flags=user, classes=[folder])

    def scram_settings(self, **changes):
        """Settings for `USER`. `changes` are client properties, with underscores for dots."""
        client = {
            "security_protocol": "SASL_SSL",
            "ssl_ca_location": str(self.authority.path),
            "sasl_mechanism": "SCRAM-SHA-512",
            "sasl_username": USER,
            "sasl_password": PASSWORD,
        }
        return {"kafka.bootstrap_servers": self.scram_bootstrap, "kafka.client": client | changes}

    def allow(self, rights):
        """Grants `USER` each (resource type, name, operation). A name that ends in * is a prefix."""
        admin = AdminClient({"bootstrap.servers": self.bootstrap, "log_level": 4})
        bindings = {
            AclBinding(
                resource,
                name.removesuffix("*"),
                "PREFIXED" if name.endswith("*") else "LITERAL",
                f"User:{USER}",
                "*",
                operation,
                "ALLOW",
            )
            for resource, name, operation in rights
        }
        for future in admin.create_acls(list(bindings)).values():
            future.result()
        everything = AclBindingFilter("ANY", None, "ANY", None, None, "ANY", "ANY")
        wait_for(lambda: bindings <= set(admin.describe_acls(everything).result()), "the ACLs to take effect")

"""A cluster's credentials: one private file, whose holders trust each other and nobody else.

The file holds a key and a self-signed certificate. Each end of a connection presents that
certificate and accepts no other. It names `SERVER_NAME`, not a host, so nodes are free to move.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import ssl
import stat
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from herds_proto.errors import ConfigError

FILE_NAME = "credentials.pem"
SERVER_NAME = "herds"

_CERTIFICATE_START = b"-----BEGIN CERTIFICATE-----"


@dataclass(frozen=True)
class Credentials:
    path: Path
    certificate: bytes
    key: bytes = field(repr=False)

    @classmethod
    def load(cls, state_dir: Path) -> Credentials:
        """Read the credentials in `state_dir`, making them first if there are none."""
        path = state_dir / FILE_NAME
        try:
            if not path.exists():
                _publish(path, _generate())
            _require_private(path)
            key, start, rest = path.read_bytes().partition(_CERTIFICATE_START)
            credentials = cls(path, start + rest, key)
            credentials.client_context()  # gRPC would say only that it cannot bind or connect.
        except ssl.SSLError:
            raise ConfigError(
                f"the credentials in {path} are damaged; copy the file from a node of the cluster"
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot use the credentials {path}: {error.strerror}") from None
        return credentials

    def client_context(self) -> ssl.SSLContext:
        """The same credentials, for Python's own TLS."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_cert_chain(self.path)
        context.load_verify_locations(self.path)
        context.set_alpn_protocols(["h2"])
        return context


def _require_private(path: Path) -> None:
    # A group may read: that is how a team, or Kubernetes, shares a secret.
    if path.stat().st_mode & (stat.S_IRWXO | stat.S_IWGRP):
        raise ConfigError(
            f"the credentials {path} are open to other users, who could run any code on the "
            "cluster; chmod 600 the file"
        )


def _publish(path: Path, content: bytes) -> None:
    """Make `path` appear whole or not at all. Of several racing writers, the first one wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".draft-") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)  # Unlike a rename, a link never replaces.


def _generate() -> bytes:
    # Slow to import, and needed once in a cluster's life.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, SERVER_NAME)])
    purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # Neither a wrong clock nor old age may lock a cluster out of its data.
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.public_bytes(pem)

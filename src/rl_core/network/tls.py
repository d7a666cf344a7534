"""This module encrypts inference between machines.

A server's certificate is derived from the run's key, so none has to be exchanged.
"""

import datetime
import ipaddress
import ssl
import uuid
from contextlib import suppress
from pathlib import Path

from rl_core.network.auth import derived

VALID_FROM = datetime.datetime(2000, 1, 1)
VALID_UNTIL = datetime.datetime(2999, 1, 1)


def write_server_file(folder: Path, host: str) -> Path:
    """Writes the private key and the certificate of a server at this IP address. The folder must be private."""
    key, certificate = _key_and_certificate(host)
    path = folder / f"tls-{uuid.uuid4().hex}.pem"  # each replica writes its own
    path.write_bytes(key + certificate)
    return path


def client_context(host: str) -> ssl.SSLContext:
    """Returns a context that trusts the run's own server at this address, and any server with a public certificate."""
    context = ssl.create_default_context()
    with suppress(ValueError):  # a name is no address, so it is not one of the run's
        _, certificate = _key_and_certificate(host)
        context.load_verify_locations(cadata=certificate.decode())
    return context


def _key_and_certificate(host: str) -> tuple[bytes, bytes]:
    """Returns both as PEM. Ed25519 signs without randomness, so every machine with the run's key makes the same."""
    from cryptography import x509  # late: a run on one machine never needs it
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    address = x509.IPAddress(ipaddress.ip_address(host))
    key = Ed25519PrivateKey.from_private_bytes(derived("tls"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"Tercet at {host}")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=VALID_FROM,
        not_valid_after=VALID_UNTIL,
    )
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    certificate = builder.sign(key, algorithm=None)
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private_key, certificate.public_bytes(pem)

"""Keys for mutual TLS. A key file holds a private key, its certificate, and the fleet's authority."""

import datetime
import os
from dataclasses import dataclass
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tritune.common.errors import InputError

AGENT = "agent"
COORDINATOR = "coordinator"
_VALID_DAYS = 3650
_PEM = serialization.Encoding.PEM


def common_name(role: str) -> str:
    """Returns the name in a role's certificate.

    Certificates name a role, not a host, so one key serves every agent at any address.
    """
    return f"tritune-{role}"


@dataclass(frozen=True)
class Key:
    private_key: bytes
    certificate: bytes
    authority: bytes

    def server_credentials(self) -> grpc.ServerCredentials:
        pair = (self.private_key, self.certificate)
        return grpc.ssl_server_credentials([pair], self.authority, require_client_auth=True)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.private_key, self.certificate)

    def encode(self) -> bytes:
        return self.private_key + self.certificate + self.authority


def generate() -> dict[str, Key]:
    """Generates one key for each role. The authority's own key is dropped, so nobody can sign a third."""
    signer = ec.generate_private_key(ec.SECP256R1())
    issuer = _name(f"tritune fleet {os.urandom(8).hex()}")
    signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    authority = (
        _certificate(issuer, issuer, signer)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_only, critical=True)
        .sign(signer, hashes.SHA256())
    )
    # An agent is a client of its own health check. The service itself admits the coordinator's name alone.
    uses = {
        AGENT: [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH],
        COORDINATOR: [ExtendedKeyUsageOID.CLIENT_AUTH],
    }
    keys = {}
    for role, usage in uses.items():
        private = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _certificate(_name(common_name(role)), issuer, private)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(usage), critical=False)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(common_name(role))]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
            .sign(signer, hashes.SHA256())
        )
        keys[role] = Key(_private_pem(private), certificate.public_bytes(_PEM), authority.public_bytes(_PEM))
    return keys


def write(key: Key, path: Path) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.encode())


def read(path: Path, role: str) -> Key:
    mend = f"Give the {role}.key that `tritune keygen DIR` wrote."
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(1 << 16)
        private = serialization.load_pem_private_key(data, password=None)
        certificate, authority = x509.load_pem_x509_certificates(data)
        if not isinstance(private, ec.EllipticCurvePrivateKey) or private.public_key() != certificate.public_key():
            raise ValueError
    except OSError as error:
        raise InputError(f"Cannot read the key {path}: {error.strerror}. {mend}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"{path} is not a whole tritune key. {mend}") from None
    if certificate.subject != _name(common_name(role)):
        other = "an agent's" if role == COORDINATOR else "a coordinator's"
        raise InputError(f"{path} is {other} key, which cannot act as the {role}. {mend}")
    if certificate.not_valid_after_utc < datetime.datetime.now(datetime.timezone.utc):
        raise InputError(f"The key {path} has expired. Make a new pair with `tritune keygen DIR`.")
    return Key(_private_pem(private), certificate.public_bytes(_PEM), authority.public_bytes(_PEM))


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _certificate(subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.timezone.utc)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # Hosts' clocks differ.
        .not_valid_after(now + datetime.timedelta(days=_VALID_DAYS))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )

"""The certificates of mutual TLS. The coordinator is the authority; each site makes its own key."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_DAYS = 3650
CERTIFICATE_DAYS = 825
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedward coordinator")])


def make_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*encoding).decode()


def public_key(key: str) -> str:
    encoding = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return _private(key).public_key().public_bytes(*encoding).decode()


def make_authority(key: str) -> str:
    return _issue(key, _AUTHORITY, public_key(key), AUTHORITY_DAYS, x509.BasicConstraints(ca=True, path_length=0))


def server_certificate(authority_key: str, public: str, host: str) -> str:
    try:
        address: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        address = x509.DNSName(host)
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), x509.SubjectAlternativeName([address])
    return _issue(authority_key, _subject("fedward server"), public, AUTHORITY_DAYS, *uses)


def site_certificate(authority_key: str, public: str, name: str, *, days: int = CERTIFICATE_DAYS) -> str:
    return _issue(authority_key, _subject(name), public, days, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))


def is_for(certificate: str, key: str) -> bool:
    try:
        return parse(certificate).public_key() == _private(key).public_key()
    except ValueError:
        return False


def digest(certificate: str | bytes) -> str:
    return parse(certificate).fingerprint(hashes.SHA256()).hex()


def parse(certificate: str | bytes) -> x509.Certificate:
    return x509.load_pem_x509_certificate(certificate.encode() if isinstance(certificate, str) else certificate)


def _issue(authority_key: str, subject: x509.Name, public: str, days: int, *extensions: x509.ExtensionType) -> str:
    key = serialization.load_pem_public_key(public.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("not an elliptic-curve key")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        _AUTHORITY, subject, key, x509.random_serial_number(), now - timedelta(days=1), now + timedelta(days=days)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    return builder.sign(_private(authority_key), hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


def _private(key: str) -> ec.EllipticCurvePrivateKey:
    private = serialization.load_pem_private_key(key.encode(), None)
    assert isinstance(private, ec.EllipticCurvePrivateKey)
    return private


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])

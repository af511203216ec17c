"""A throwaway certificate authority, and a certificate from it for a broker on loopback."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def write_certificates(ca_file: Path, keystore: Path) -> None:
    """Write the authority's certificate, and the broker's key and certificate, as PEM."""
    ca_key, broker_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    ca_name = x509.Name.from_rfc4514_string("CN=faust-dlq test CA")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def issue_certificate(subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        certificate = (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(ca_name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - day)
            .not_valid_after(now + 30 * day)
            .add_extension(extension, critical=True)
            .sign(ca_key, hashes.SHA256())
        )
        return certificate.public_bytes(Encoding.PEM)

    hosts = x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    ca_file.write_bytes(issue_certificate(ca_name, ca_key, x509.BasicConstraints(ca=True, path_length=0)))
    keystore.write_bytes(
        broker_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        + issue_certificate(x509.Name.from_rfc4514_string("CN=localhost"), broker_key, hosts)
    )

"""A cluster's secrets: one self-signed certificate that every party must hold, and a token."""

import os
import ssl
from pathlib import Path
from typing import Any

from ..base import files
from ..store.record import Record

CERTIFICATE, KEY, TOKEN = "tls.crt", "tls.key", "token"
#: To outlast an outage of two minutes, after which TCP may wait 85 s more before it sends again.
TCP_TIMEOUT = "240s"


def create(folder: Path) -> None:
    from datetime import datetime, timedelta, timezone

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, folder.name)])
    now = datetime.now(timezone.utc)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # a node's clock may be behind
        .not_valid_after(now + timedelta(days=3650))
        .sign(key, hashes.SHA256())
    )
    files.claim(folder / CERTIFICATE, certificate.public_bytes(Encoding.PEM))
    files.claim(folder / KEY, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    files.claim(folder / TOKEN, os.urandom(24).hex())


def token(record: Record) -> str:
    return (record.folder / TOKEN).read_text()


def context(record: Record, *, server: bool) -> ssl.SSLContext:
    """For the head's HTTP listener, which uses mutual TLS even if Dask's own traffic does not."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.check_hostname = False  # holding the key is the identity
    made.verify_mode = ssl.CERT_REQUIRED
    made.minimum_version = ssl.TLSVersion.TLSv1_2
    made.load_verify_locations(record.folder / CERTIFICATE)
    made.load_cert_chain(record.folder / CERTIFICATE, record.folder / KEY)
    return made


def _tls_files(record: Record) -> dict[tuple[str, ...], str]:
    paths: dict[tuple[str, ...], str] = {("ca_file",): str(record.folder / CERTIFICATE)}
    for role in ("client", "scheduler", "worker"):
        paths[role, "cert"] = str(record.folder / CERTIFICATE)
        paths[role, "key"] = str(record.folder / KEY)
    return paths


def security_settings(record: Record) -> dict[str, Any]:
    if not record.request.tls:
        return {"require_encryption": False}
    paths = {"_".join(("tls", *key)): path for key, path in _tls_files(record).items()}
    return {"require_encryption": True, **paths}


def client_environment(record: Record, address: str) -> dict[str, str]:
    """With these, a bare `Client()` connects, and `MPICluster.current()` knows its cluster."""
    comm = "DASK_DISTRIBUTED__COMM__"
    variables = {
        "DASK_SCHEDULER_ADDRESS": address,
        "MPICLUSTER_CURRENT": str(record.folder),
        "DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER": "mpicluster.driver.by_address.security",
        comm + "REQUIRE_ENCRYPTION": str(record.request.tls),
        comm + "TIMEOUTS__TCP": os.environ.get(comm + "TIMEOUTS__TCP", TCP_TIMEOUT),
    }
    if record.request.tls:
        for key, path in _tls_files(record).items():
            variables[comm + "__".join(("tls", *key)).upper()] = path
    return variables

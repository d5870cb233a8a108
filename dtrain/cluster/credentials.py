"""A scheduler file, and the TLS credentials that `dtrain cluster up` keeps beside it."""

import json
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from distributed import Security

from dtrain.errors import ClusterUnavailable
from dtrain.system.atomic import replacing

CERTIFICATE, KEY = "certificate.pem", "key.pem"


def folder_of(scheduler_file: str | os.PathLike[str]) -> Path:
    """Return the folder for credentials, logs and the list of processes: scheduler.dtrain/ for scheduler.json."""
    return Path(scheduler_file).expanduser().absolute().with_suffix(".dtrain")


def read_address(scheduler_file: str | os.PathLike[str]) -> str:
    try:
        return str(json.loads(Path(scheduler_file).expanduser().read_bytes())["address"])
    except OSError as error:
        problem = error.strerror
    except (ValueError, KeyError, TypeError):
        problem = "it isn't JSON with an address"
    raise ClusterUnavailable(
        f"Can't read the scheduler file {scheduler_file}: {problem}.\n"
        f"Check the path, or start a cluster with: dtrain cluster up --scheduler-file {scheduler_file}"
    )


def generate(folder: Path) -> None:
    """Write a self-signed certificate and key. They serve every role, so whoever can read them can join the cluster.

    An existing pair is kept, since other hosts may have copies. Dask's own `Security.temporary` lasts only a year.
    """
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    if (folder / KEY).exists():
        return
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=dtrain")
    began = datetime.now(UTC) - timedelta(days=1)  # another host's clock may be behind
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), began, began + timedelta(days=3650)
    ).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    texts = {CERTIFICATE: certificate.public_bytes(pem)}
    texts[KEY] = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    for file, text in texts.items():
        with replacing(folder / file) as draft:
            draft.touch(mode=0o600)
            draft.write_bytes(text)


def client_security(ca_file: str | None, certificate: str | None, key: str | None) -> Security:
    return Security(tls_ca_file=ca_file, tls_client_cert=certificate, tls_client_key=key, require_encryption=True)


def find(scheduler_file: str | os.PathLike[str]) -> Security | None:
    folder = folder_of(scheduler_file)
    if not os.access(folder / KEY, os.R_OK):
        return None
    return client_security(str(folder / CERTIFICATE), str(folder / CERTIFICATE), str(folder / KEY))

"""A scheduler file, and the TLS credentials that `dtrain cluster up` keeps beside it."""

import json
import os
from pathlib import Path

from distributed import Security

from dtrain.errors import ClusterUnavailable

CERTIFICATE, KEY = "certificate.pem", "key.pem"


def folder_of(scheduler_file: str | os.PathLike[str]) -> Path:
    """scheduler.json has scheduler.dtrain/, for credentials, logs and the list of processes."""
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
    """One self-signed pair serves every role, so whoever can read it is a member."""
    made = Security.temporary()
    for name, text in [(CERTIFICATE, made.tls_ca_file), (KEY, made.tls_client_key)]:
        (folder / name).unlink(missing_ok=True)
        (folder / name).touch(mode=0o600)
        (folder / name).write_text(text)


def client_security(ca_file: str | None, certificate: str | None, key: str | None) -> Security:
    return Security(tls_ca_file=ca_file, tls_client_cert=certificate, tls_client_key=key, require_encryption=True)


def find(scheduler_file: str | os.PathLike[str]) -> Security | None:
    folder = folder_of(scheduler_file)
    if not os.access(folder / KEY, os.R_OK):
        return None
    return client_security(str(folder / CERTIFICATE), str(folder / CERTIFICATE), str(folder / KEY))

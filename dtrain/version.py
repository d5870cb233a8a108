"""The release number, and what must match between a client and its workers."""

import hashlib
import sys
from functools import cache
from pathlib import Path

__version__ = "0.1.0"


@cache
def versions() -> dict[str, str]:
    """Describe this installation. dtrain's source is hashed, since git installs share a number."""
    from importlib import metadata

    source = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    return {
        "dtrain": f"{__version__}+{source.hexdigest()[:8]}",
        "xgboost": metadata.version("xgboost"),
        "python": "{}.{}".format(*sys.version_info),
    }

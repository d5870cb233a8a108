"""The release number, and what must match between a client and its workers."""

import sys
from collections.abc import Mapping
from functools import cache

__version__ = "0.1.0"

# Raise this when a message or a request changes its form or its meaning. tests/net/test_protocol.py watches the form.
PROTOCOL = 1
# Functions and boosters travel as pickles, which only the same Python and XGBoost can read.
MUST_MATCH = ("protocol", "xgboost", "python")


@cache
def versions() -> dict[str, str]:
    """Describe this installation."""
    from importlib import metadata

    return {
        "dtrain": __version__,
        "protocol": str(PROTOCOL),
        "xgboost": metadata.version("xgboost"),
        "python": "{}.{}".format(*sys.version_info),
    }


def difference(theirs: Mapping[str, str]) -> str | None:
    """Say what keeps this client from using a worker with these versions, in words that follow the worker's name."""
    if not (differing := [name for name in MUST_MATCH if theirs.get(name) != versions()[name]]):
        return None

    def listed(found: Mapping[str, str]) -> str:
        release = {"protocol": f" (dtrain {found.get('dtrain')})"}
        return " and ".join(f"{name} {found.get(name, 0)}{release.get(name, '')}" for name in differing)

    return f"has {listed(theirs)}, but this client has {listed(versions())}"

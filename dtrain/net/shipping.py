"""Sending modules to the scheduler as source, so that it needs neither dtrain nor the client's Python.

There the modules are named after a hash of their text, so those of different releases never mix. A module that travels
may import only what Dask itself needs and, as `from dtrain.a.b import name`, other modules, which then travel too.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

_IMPORT = re.compile(r"^from dtrain(\.[\w.]+) import", re.MULTILINE)
_LOAD = """
import sys, types
for name, text in sources.items():
    if name not in sys.modules:
        sys.modules[name] = types.ModuleType(name)
        try:
            exec(compile(text, name, "exec"), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
function = getattr(sys.modules[name], function_name)
"""


class Shipped:
    """A function of dtrain's, which is unpickled as that function even where there is no dtrain."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function_name, self._sources = function.__name__, _sources(function.__module__.removeprefix("dtrain"))
        self.digest = hashlib.sha256(repr(self._sources).encode()).hexdigest()[:12]

    def __reduce__(self) -> tuple[Any, ...]:
        package = f"_dtrain_{self.digest}"
        sources = {
            package + name: _IMPORT.sub(rf"from {package}\1 import", text) for name, text in self._sources.items()
        }
        scope = {"load": _LOAD, "sources": sources, "function_name": self._function_name}
        return eval, ("exec(load, globals()) or function", scope)


def _sources(module: str) -> dict[str, str]:
    """Return the text of a module such as ".net.ledger", after that of all that it imports from dtrain."""
    text, found = inspect.getsource(sys.modules["dtrain" + module]), dict[str, str]()
    for imported in _IMPORT.findall(text):
        found |= _sources(imported)
    return found | {module: text}

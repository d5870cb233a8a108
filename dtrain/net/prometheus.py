"""Adds metrics to the `/metrics` page that Dask serves where `prometheus_client` is installed.

It travels to the scheduler as source, so it may import only the standard library and that package.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any


def publish(address: str, families: Callable[[ModuleType], Iterable[Any]]) -> Callable[[], None]:
    """Have each scrape call `families` with `prometheus_client.core`. Returns a function that takes them off again.

    The registry serves the whole process, so nothing is added for a server at an in-process `address`, whose process
    is the user's own. If a process has several servers, the first one's metrics stand.
    """
    with suppress(ImportError, ValueError):
        if not address.startswith("inproc://"):
            from prometheus_client import core

            class Collector:
                def collect(self) -> Iterable[Any]:
                    return families(core)

            core.REGISTRY.register(collector := Collector())
            (registered := ExitStack()).callback(core.REGISTRY.unregister, collector)
            return registered.close
    return lambda: None

"""Finding the cluster for a call that has no Trainer, as `xgboost.dask` would."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import distributed

from dtrain.cluster import private
from dtrain.errors import InputError
from dtrain.job.cluster import Cluster
from dtrain.limits import Limits


def current_client() -> distributed.Client | None:
    with suppress(ValueError):
        return distributed.get_client()
    return None


def on_client(
    work: Callable[[Any], Any], client: Any, limits: Limits, *, on_gpu: bool = False, may_start: bool = False
) -> Any:
    """Call `work` with the `Cluster` of this client, or else of the current one. An asynchronous one gets an awaitable.

    With no client at all, `work` gets a private cluster if it `may_start` one, and otherwise None.
    """
    if not isinstance(client, distributed.Client | None):
        raise InputError(f"client must be a distributed.Client or None, but it is a {type(client).__name__}.")
    with ExitStack() as stack:
        if client is None:
            with suppress(ValueError):  # inside a task, give up its thread while waiting
                distributed.get_worker()
                client = stack.enter_context(distributed.worker_client())
        client = client or current_client()
        if client is None and may_start:
            client = private.start(stack, None, on_gpu)
        cluster = None if client is None else Cluster(client, limits, on_gpu=on_gpu)
        if client is not None and client.asynchronous:
            return asyncio.ensure_future(asyncio.to_thread(work, cluster))
        return work(cluster)

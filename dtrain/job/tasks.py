"""Running dtrain's part on each partition or file that the workers compute or read themselves."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import getitem
from typing import Any

import distributed
from dask.task_spec import Alias, DataNode, Task, TaskRef
from distributed.comm import get_address_host

from dtrain.core.wire import pack
from dtrain.errors import DtrainError, InputError
from dtrain.job.call import Call
from dtrain.job.link import Link
from dtrain.net import hooks
from dtrain.read.collections import FEATURES, Partitions
from dtrain.read.encode import Source
from dtrain.read.source import WorkerFiles
from dtrain.worker import partitions
from dtrain.worker.session import Session


class Work:
    """The pieces of an input, as arguments for one Dask task each."""

    def __init__(self, call: Call, links: Sequence[Link], source: Partitions | WorkerFiles) -> None:
        self._call, self._links = call, links
        self._graph: Mapping[Any, Any] = {}
        self._alongside: dict[str, Sequence[Any]] = {}
        self.alongside: dict[str, list[distributed.Future]] = {}  # the graph's other collections, once submitted
        self.notes: list[str] = []
        self.open_source: Callable[..., Source]
        if isinstance(source, Partitions):
            if len({get_address_host(link.address) for link in links}) > 1:
                source.graph.check_runs_on_several_hosts()
            # The client's data must not travel inside the graph. Its futures are never cancelled: that would
            # cancel the results made from them, and Dask would drop the client.
            data = source.graph.client_data()
            futures = scatter(call, list(data.values()), "dtrain-input")
            call.inputs += futures
            graph = source.graph.with_futures(dict(zip(data, futures, strict=True)))
            self._graph, self._alongside = graph.tasks, dict(graph.keys)
            keys = zip(*(self._alongside.pop(name) for name in [FEATURES, *source.columns]), strict=True)
            self._arguments: list[Sequence[Any]] = [(n, *map(TaskRef, parts)) for n, parts in enumerate(keys)]
            self.open_source = partial(partitions.tables, list(source.columns), source.named)
        else:
            self._arguments = [()]
            listing = self.submit(dict.fromkeys(links, partial(partitions.find_files, source.options)))
            files, self.notes = next(self.results(listing))
            self._arguments = [(DataNode(None, pack(file)),) for file in files]
            self.open_source = partial(partitions.one_file, source.options, source.roles)

    def submit(self, functions: Mapping[Link, Callable[..., Any]], parts: int = 0) -> list[distributed.Future]:
        """Run a worker's function on each piece. With `parts`, each item of a result has its own future."""
        call = self._call
        call.results(call.request(link, Session.lend, pack(function)) for link, function in functions.items())
        token = f"{call.id[:24]}{len(call.futures):08x}"
        function, graph = hooks.task_function(call.id), dict(self._graph)
        keys: list[Any] = []
        for number, arguments in enumerate(self._arguments):
            key = (f"dtrain-partition-{token}", number)
            graph[key] = Task(key, function, *arguments)
            items = [(f"dtrain-result-{token}", item, number) for item in range(parts)]
            graph |= {item: Task(item, getitem, TaskRef(key), item[1]) for item in items}
            keys += items or [key]
        own_count = len(keys)
        for name, targets in self._alongside.items():  # under keys of the call's own, which it may cancel
            aliases = [Alias((f"dtrain-{name}-{token}", number), target) for number, target in enumerate(targets)]
            graph |= {alias.key: alias for alias in aliases}
            keys += [alias.key for alias in aliases]
        addresses = [link.address for link in self._links]
        futures: list[distributed.Future] = call.cluster.client.get(graph, keys, workers=addresses, sync=False)
        call.futures += futures
        others = iter(futures[own_count:])
        self.alongside = {name: [next(others) for _ in targets] for name, targets in self._alongside.items()}
        return futures[:own_count]

    def results(self, futures: Sequence[distributed.Future]) -> Iterator[Any]:
        """Fetch small results in order, straight from the workers."""
        call = self._call
        fetches = [
            call.dask(partial(call.cluster.client.gather, future, direct=True, asynchronous=True)) for future in futures
        ]
        for number in range(len(fetches)):
            try:
                yield call.dask_result(fetches.pop(0), tasks=True)
            except DtrainError:
                raise
            except Exception as error:
                raise InputError(f"Computing the input on the workers failed: {error!r}") from error
            call.recorder.display.advance((number + 1) / len(futures), "")


def scatter(call: Call, values: Sequence[Any], prefix: str) -> list[distributed.Future]:
    """Send values straight to the call's workers. Each stays for as long as its future or a task needs it."""
    name, links = f"{prefix}-{uuid.uuid4().hex}", call.links
    keys = [(name, number) for number in range(len(values))]
    client = call.cluster.client
    futures: dict[Any, distributed.Future] = {}
    shares = [dict(zip(keys[at :: len(links)], values[at :: len(links)], strict=True)) for at in range(len(links))]
    for sending in [
        call.dask(partial(client.scatter, share, workers=[link.address], direct=True, asynchronous=True))
        for link, share in zip(links, shares, strict=True)
        if share
    ]:
        futures |= call.dask_result(sending)
    return [futures[key] for key in keys]

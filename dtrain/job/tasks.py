"""Running dtrain's part on each partition or file that the workers compute or read themselves."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Self, TypeVar

import distributed
from dask.sizeof import sizeof
from dask.task_spec import Alias, DataNode, Task, TaskRef
from distributed.comm import get_address_host

from dtrain.core.wire import pack, unpack
from dtrain.errors import DtrainError, InputError
from dtrain.job import presence
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.read.collections import FEATURES, Partitions
from dtrain.read.encode import Stream
from dtrain.read.source import OnWorkers
from dtrain.worker import dask_tasks, datasets, partitions
from dtrain.worker.session import Session

T = TypeVar("T")

_VERDICT_SECONDS = 1.5  # to hear whether a lost worker or scheduler is behind one of Dask's errors


class Tasks:
    """The pieces of an input, each of which becomes one Dask task."""

    def __init__(self, driver: Driver, links: Sequence[Link]) -> None:
        self.open_source: Callable[..., Stream]  # turns a task's arguments into rows
        self.notes: list[str] = []
        self.others: dict[str, list[distributed.Future]] = {}  # once submitted: the graph's other collections, by name
        self._driver, self._links = driver, links
        self._graph: Mapping[Any, Any] = {}
        self._arguments: list[Sequence[Any]] = [()]
        self._other_keys: dict[str, Sequence[Any]] = {}
        self._futures: list[distributed.Future] = []

    @classmethod
    async def prepare(cls, driver: Driver, links: Sequence[Link], source: OnWorkers) -> Self:
        tasks = cls(driver, links)
        if isinstance(source, Partitions):
            await tasks._take_graph(source)
            return tasks
        listing = await tasks.submit(dict.fromkeys(links, partial(partitions.find_files, source.options)))
        ((files, tasks.notes),) = await tasks.gather(listing)
        tasks._arguments = [(DataNode(None, pack(file)),) for file in files]
        tasks.open_source = partial(partitions.one_file, source.options, source.roles)
        return tasks

    async def _take_graph(self, source: Partitions) -> None:
        if len({get_address_host(link.address) for link in self._links}) > 1:
            source.graph.check_runs_on_several_hosts()
        data = source.graph.client_data()  # which must not travel inside the graph
        futures = await scatter(self._driver, self._links, list(data.values()), "dtrain-input")
        graph = await self._driver.caller.call(source.graph.with_futures, dict(zip(data, futures, strict=True)))
        self._graph, self._other_keys = graph.tasks, dict(graph.keys)
        keys = zip(*(self._other_keys.pop(name) for name in [FEATURES, *source.columns]), strict=True)
        self._arguments = [(number, *map(TaskRef, parts)) for number, parts in enumerate(keys)]
        self.open_source = partial(partitions.tables, list(source.columns), source.named)

    async def submit(
        self, functions: Mapping[Link, Callable[..., Any]], *, lengths: bool = False
    ) -> list[distributed.Future]:
        """Run on each piece the function of the worker that computes it. `others` may gain the results' `lengths`."""
        driver, token = self._driver, uuid.uuid4().hex
        await asyncio.gather(*(link.request(Session.register_task, pack(own)) for link, own in functions.items()))
        own = [
            dask_tasks.task(
                (f"dtrain-partition-{token}", number), dask_tasks.run_partition, driver.terms.id, *arguments
            )
            for number, arguments in enumerate(self._arguments)
        ]
        groups: dict[str, list[Any]] = {
            name: [Alias((f"dtrain-{name}-{token}", number), target) for number, target in enumerate(targets)]
            for name, targets in self._other_keys.items()
        }
        if lengths:
            groups["length"] = [Task((f"dtrain-length-{token}", n), len, task.ref()) for n, task in enumerate(own)]
        graph = {**self._graph, **{task.key: task for group in [own, *groups.values()] for task in group}}
        keys = [[task.key for task in group] for group in [own, *groups.values()]]

        def send() -> list[list[distributed.Future]]:
            try:
                with presence.in_own_span():  # in the caller's thread, so that the user's own annotations apply
                    addresses = [link.address for link in self._links]
                    return list(driver.cluster.client.get(graph, keys, workers=addresses, sync=False))
            except Exception:
                driver.cluster.check_usable()
                raise

        futures, *others = await driver.caller.call(send)
        self.others = dict(zip(groups, others, strict=True))
        self._futures += [future for group in [futures, *others] for future in group]
        driver.presence.own(self._futures)
        driver.task_keys = frozenset(graph)
        return futures

    async def results(self, futures: Sequence[distributed.Future]) -> AsyncIterator[tuple[int, Any]]:
        """Fetch results in order, with their numbers, straight from the workers."""
        driver = self._driver
        fetch = partial(driver.cluster.client.gather, direct=True, asynchronous=True)
        # These end when their futures are released. Cancelling one would cancel the client's other gathers too.
        fetches = [_ask_dask(driver, partial(fetch, future)) for future in futures][::-1]
        for number in range(len(futures)):
            with driver.waiting_for("the Dask tasks that make its input, which are blocked"):
                result = await _outcome(driver, fetches[-1], "Computing the input on the workers")
            fetches.pop()
            if isinstance(result, partitions.OnDisk):
                result = unpack(await driver.links[result.worker].request(datasets.read, None, result.slot, range(1)))
            yield number, result
            driver.advance((number + 1) / len(futures), "")

    async def gather(self, futures: Sequence[distributed.Future]) -> list[Any]:
        return [result async for _, result in self.results(futures)]

    def release(self) -> None:
        """Let Dask forget the tasks now, rather than at the end of the job."""
        self._driver.task_keys = frozenset()
        for future in self._futures:
            future.release()


async def scatter(
    driver: Driver, links: Sequence[Link], values: Sequence[Any], prefix: str
) -> list[distributed.Future]:
    """Send values straight to workers. Each stays for as long as its future or a task needs it."""
    name, futures = f"{prefix}-{uuid.uuid4().hex}", dict[Any, distributed.Future]()
    items = [((name, number), value) for number, value in enumerate(values)]
    for first, link in enumerate(links[: len(items)]):
        share = dict(items[first :: len(links)])
        await link.request(partitions.make_room, sum(map(sizeof, share.values())))
        send = partial(driver.cluster.client.scatter, share, workers=[link.address], direct=True, asynchronous=True)
        driver.at_end.callback(driver.presence.release_when_sent, sending := _ask_dask(driver, send))
        with driver.excused():  # Dask doesn't say how far it has got, and a silent worker is noticed all the same
            futures |= await _outcome(driver, sending, "Sending data to the workers")
    return [futures[key] for key, _ in items]


def _ask_dask(driver: Driver, work: Callable[[], Awaitable[T]]) -> Future[T | Exception]:
    async def outcome() -> T | Exception:
        try:
            return await work()
        except Exception as error:
            return error  # as a value, or asyncio would take Dask's cancellation for its own

    return driver.cluster.on_client_loop(outcome)


async def _outcome(driver: Driver, asked: Future[T | Exception], what: str) -> T:
    # Shielded, since a scatter that is cut short leaves keys with no owner.
    if not isinstance(outcome := await asyncio.shield(asyncio.wrap_future(asked)), BaseException):
        return outcome
    if isinstance(outcome, DtrainError):
        raise outcome
    if getattr(outcome, "reason", None) == presence.RESTART:
        await driver.until(bool)
    if isinstance(outcome, OSError | CancelledError | distributed.KilledWorker):
        await driver.until(bool, _VERDICT_SECONDS)
    driver.cluster.check_usable()
    raise InputError(f"{what} failed: {outcome!r}") from outcome

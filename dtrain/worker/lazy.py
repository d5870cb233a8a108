"""Scoring partitions in ordinary Dask tasks, on any worker and with no job behind them.

One task, `dask_tasks.receive`, gets a `PartitionScorer` from the client, and Dask hands that on to the workers
that need it. The others call it. It scores in a rank, as a job would, under a session that it drives itself.
"""

from __future__ import annotations

import asyncio
import math
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import distributed

from dtrain.core.wire import Blob, pack_call
from dtrain.errors import ClusterUnavailable, DtrainError
from dtrain.net import worker_side
from dtrain.net.messages import Failure, Sample, Share, Terms
from dtrain.policy import wording
from dtrain.policy.wording import Moment
from dtrain.report.recorder import logger
from dtrain.version import difference
from dtrain.worker.install import install
from dtrain.worker.session import Session

_LINGER_SECONDS = 0.5  # that a session waits for the next partition, which then needn't load the model again
# A task that waits for a rank holds one of Dask's threads, and Dask can't cancel it there. So after a while it
# goes back to the scheduler, and its session keeps its place in the queue for a little longer in case it returns.
_QUEUE_SECONDS, _KEEP_PLACE_SECONDS = 2.0, 3.0


@dataclass(frozen=True, eq=False)
class PartitionScorer:
    terms: Terms
    versions: dict[str, str]  # the client's
    model: Blob
    need_bytes: int  # by a rank that has it loaded
    on_gpu: bool
    score: Callable[..., Any]  # `partitions.score`, with the arguments that come before its session

    def __call__(self, features: Any, *columns: Any) -> Any:
        worker = distributed.get_worker()
        loop = worker.loop.asyncio_loop
        scoring = asyncio.run_coroutine_threadsafe(_Scoring.enter(worker, self), loop).result()
        try:
            if not asyncio.run_coroutine_threadsafe(scoring.gets_rank(), loop).result():
                raise distributed.Reschedule
            return scoring.session.guarded(self.score, None, features, *columns)
        except ConnectionError as error:
            raise scoring.verdict or error from None
        finally:
            loop.call_soon_threadsafe(scoring.leave)

    def __sizeof__(self) -> int:
        return len(self.model)


class _Scoring:
    """The session that one scorer's tasks share on one worker. This object stands in for its driver and channel."""

    heard_at = math.inf

    def __init__(self, worker: distributed.Worker, scorer: PartitionScorer) -> None:
        self.verdict: DtrainError | None = None
        self._name, self._stack, self._key = str(worker.name), ExitStack(), (worker.address, scorer.terms.id)
        self._tasks, self._closing, self._said = 0, None, set[str]()
        self._sample: Sample | None = None
        self._reserving: asyncio.Task[None] | None = None
        terms = replace(scorer.terms, id=uuid.uuid4().hex)
        self.session: Session = self._stack.enter_context(worker_side.supervisor(worker).session(self, terms))
        self._on_gpu = scorer.on_gpu and self.session.resources.gpu is not None
        self._share = Share(scorer.need_bytes, worker_side.threads(worker), capped=not self._on_gpu)

    @classmethod
    async def enter(cls, worker: distributed.Worker, scorer: PartitionScorer) -> _Scoring:
        if (own := _open.get((worker.address, scorer.terms.id))) is None or not own.session.is_open:
            install(worker)
            if difference(scorer.versions):
                raise ClusterUnavailable(
                    f"Worker {worker.name} has another dtrain, XGBoost or Python than the client that predicted.\n"
                    "`dtrain doctor` says which."
                )
            own = _open[worker.address, scorer.terms.id] = cls(worker, scorer)
            load = pack_call("dtrain.rank.score:load", scorer.model, own._share.threads, own._on_gpu)
            await own.session.prepare_to_score(load, own._share)
        own._tasks += 1
        if own._closing is not None:
            own._closing.cancel()
        return own

    async def gets_rank(self) -> bool:
        """Wait for the session to have a rank, or to fail. Returns False if it is still in the queue after a while."""
        if self._reserving is None or self._reserving.done():
            self._reserving = self.session.start(self.session.reserve(self._share))
        await asyncio.wait([self._reserving], timeout=_QUEUE_SECONDS)
        return not self.session.is_queued

    def leave(self) -> None:
        self._tasks -= 1
        findings, self.session.findings = self.session.findings, []
        for column in {column for unseen, _ in findings for column in unseen} - self._said:
            self._said.add(column)
            logger.warning("Column %r has categories that weren't seen in training; they count as missing.", column)
        if not self._tasks:
            seconds = _KEEP_PLACE_SECONDS if self.session.is_queued else _LINGER_SECONDS
            self._closing = asyncio.get_running_loop().call_later(seconds, self._close)  # type: ignore[assignment]

    def _close(self) -> None:
        if _open.get(self._key) is self:
            del _open[self._key]
        self._stack.close()

    def post_urgent(self, sample: Any) -> None:
        self._sample, limit = sample, self.session.terms.stall_timeout
        if sample.rank is not None and sample.rank.idle_seconds > limit and self.verdict is None:
            self.verdict = wording.stalled([self._name], "has a rank that is frozen", limit, Moment("predict"))
            self.session.end(distrust_rank=True)

    def post(self, message: object) -> None:
        if isinstance(message, Failure) and self._sample is not None:
            info = self.session.resources.describe(self.session.budget_bytes, self._sample, ())
            self.verdict = wording.failure(self._name, message, info, self._sample, Moment("predict"))


_open: dict[tuple[str, str], _Scoring] = {}  # by the worker's address and the scorer's id

"""The step of a fit that trains: joining the ranks, following their rounds, and keeping checkpoints."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dtrain.core.batch import Array
from dtrain.core.checkpoint import Checkpoint, History, Progress
from dtrain.core.spec import FitSpec
from dtrain.core.user_errors import packed_cause, training_failed
from dtrain.core.wire import pack
from dtrain.errors import InputError
from dtrain.job import threads
from dtrain.job.build import Matrices
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.policy import wording
from dtrain.policy.wording import Moment
from dtrain.rank import boost as in_rank
from dtrain.rank.boost import Raised, RoundDone
from dtrain.rank.metrics import Contribution
from dtrain.report.facts import Round, jsonable
from dtrain.report.notebook import usual_display
from dtrain.report.recorder import Display
from dtrain.report.tables import describe_metrics
from dtrain.worker.session import Session

logger = logging.getLogger("dtrain")

OnRound = Callable[[Round], object]

_STOPPING_SECONDS = 1.0  # for ranks to stop in step after an error, which keeps their matrices


@dataclass(frozen=True)
class Follower:
    """How the caller follows a fit."""

    display: Display = field(default_factory=usual_display)
    on_round: OnRound | None = None
    verbose: bool | int = False  # log every so many rounds
    checkpoint_path: str | os.PathLike[str] | None = None
    job_name: str | None = None  # what others see in the list of jobs
    on_checkpoint: Callable[[Checkpoint], None] | None = None


class Boosting:
    """Runs the rounds of each attempt at one fit, going on from the latest checkpoint."""

    def __init__(self, follower: Follower, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = self._saved = checkpoint
        self._follower = follower

    async def boost(self, driver: Driver, spec: FitSpec, matrices: Matrices) -> Progress | None:
        """Return the finished booster, or None if the job has been given an error."""
        links, settings, resume = matrices.links, jsonable(spec.settings()), self.checkpoint
        on_round, spec = _with_pruners(self._follower.on_round, spec.pruners), replace(spec, pruners=())
        if resume is not None:
            resume.check(matrices.digest, settings)
            if resume.rounds > spec.rounds:
                raise InputError(f"The checkpoint has {resume.rounds} rounds, more than the {spec.rounds} asked for.")

        contributions = [deque[Array]() for _ in links]

        def on_event(event: RoundDone | Progress | Raised | Contribution, rss_bytes: dict[str, int]) -> None:
            if isinstance(event, Progress):
                self.checkpoint = Checkpoint(event, matrices.digest, settings)
                driver.caller.post(self._save)
            elif isinstance(event, Contribution):
                contributions[event.rank].append(event.values)
                if all(contributions):
                    whole = pack(np.concatenate([own.popleft() for own in contributions]))
                    for link in links if event.for_all else links[:1]:
                        link.request(Session.send_to_rank, whole)
            elif isinstance(event, Raised):
                moment = Moment("boost", event.failure.round)
                driver.end(wording.failure(links[event.rank].name, event.failure, None, None, moment), at_once=False)
            else:
                self._round(driver, links[0], Round(event.index, event.seconds, event.metrics, rss_bytes), on_round)

        driver.on_event = on_event
        await driver.enter("boost", spec.rounds)
        driver.at(round=resume.rounds if resume else 0)
        arguments = resume.progress if resume else None, on_round is not None
        results = [
            link.run(
                view.shards, in_rank.boost, spec, matrices.keys[link], *arguments, view, matrices.threads[link], group
            )
            for (link, view), group in zip(matrices.views.items(), await _groups(driver, spec, links), strict=True)
        ]
        for result in results:
            result.add_done_callback(lambda _: driver.wake())
        await driver.until(lambda: driver.error or all(result.done() for result in results))
        if driver.error:
            await driver.until(lambda: all(result.done() for result in results), _STOPPING_SECONDS)
            return None
        progress = results[0].result()
        assert progress is not None
        on_event(progress, {})
        return progress

    def _save(self) -> None:
        """Write the latest checkpoint, in the caller's thread. A slow disk passes over those in between."""
        if (latest := self.checkpoint) is not None and latest is not self._saved:
            if self._follower.checkpoint_path is not None:
                latest.save(self._follower.checkpoint_path)
            if self._follower.on_checkpoint is not None:
                self._follower.on_checkpoint(latest)
            self._saved = latest

    def _round(self, driver: Driver, leader: Link, done: Round, on_round: OnRound | None) -> None:
        follower, attempt = self._follower, driver.attempt
        driver.recorder.report.rounds.append(done)
        driver.advance(done.index + 1, describe_metrics(done))
        if follower.verbose and done.metrics and done.index % int(follower.verbose) == 0:
            driver.caller.post(logger.info, "[%d] %s", done.index, describe_metrics(done))
        if on_round is None:
            return driver.at(round=done.index + 1)

        def ask() -> None:
            try:
                threads.soon(answer, bool(driver.error or on_round(done)), None)
            except Exception as error:
                threads.soon(answer, True, error)

        def answer(stop: bool, error: Exception | None) -> None:
            if error is not None:
                driver.end(error, at_once=False)
            if driver.attempt == attempt:
                driver.at(round=done.index + 1, waits_for="")
                leader.request(Session.send_to_rank, pack(stop))

        driver.at(waits_for="on_round to return")
        return driver.caller.post(ask)


def _with_pruners(on_round: OnRound | None, pruners: Sequence[Any]) -> OnRound | None:
    """Return a function that also shows each round's metrics to these callbacks, as XGBoost would."""
    history: History = {}

    def each_round(done: Round) -> bool:
        for name, metrics in done.metrics.items():
            for metric, value in metrics.items():
                history.setdefault(name, {}).setdefault(metric, []).append(value)
        try:
            stops = [pruner.after_iteration(None, done.index, history) for pruner in pruners]
        except Exception as error:
            message = f"A callback ended the fit in round {done.index}: {type(error).__name__}: {error}"
            raise training_failed(message, packed_cause(error)) from error
        return bool((on_round and on_round(done)) or any(stops))

    return each_round if pruners else on_round


async def _groups(driver: Driver, spec: FitSpec, links: Sequence[Link]) -> Sequence[dict[str, Any] | None]:
    """Return how each rank joins the others. The first hosts the tracker, so the scheduler has no part in it."""
    if len(links) == 1:
        return [None]
    config, ports = spec.collective, {link: [0, 0] for link in links}
    with driver.waiting_for("two free ports in each worker's range (--ports)"):
        for link in (link for link in links if link.info.rank_ports):
            ports[link] = await link.request(Session.free_ports, link.info.rank_ports, 2)
    host, port = config.tracker_host_ip or links[0].info.host, config.tracker_port or ports[links[0]][1]
    common = config.get_comm_config(await links[0].run([], in_rank.start_tracker, len(links), host, port))
    routes = {link.name: f"is at {link.info.host}" for link in links}
    routes[links[0].name] += f", with the tracker on port {common['dmlc_tracker_port']}"
    driver.at(routes=routes)
    own = [getattr(config, "worker_port", None) or ports[link][0] for link in links]
    return [common | {"dmlc_task_id": f"{n:06d}", "dmlc_worker_port": port} for n, port in enumerate(own)]

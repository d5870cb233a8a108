"""Fills in a report while a call runs, and keeps whoever is watching informed."""

from __future__ import annotations

import logging
import socket
import time
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime

from dtrain.report.facts import FitFacts, Memory
from dtrain.report.records import FitReport
from dtrain.system import identity

logger = logging.getLogger("dtrain")

_MOST_SAMPLES = 1000


class Display:
    """Shows a call's progress. This base class only logs."""

    def phase(self, name: str, total: float | None) -> None:
        logger.debug("Phase %s", name)

    def advance(self, done: float | None, text: str) -> None:
        pass

    def refresh(self, rss_bytes: Mapping[str, int]) -> None:
        """Show the memory in use. This is called at least every tick, in the caller's thread."""

    def note(self, text: str) -> None:
        logger.warning("%s", text)

    def decided(self, report: FitFacts) -> None:
        """Show the task, rows and features, which are now known."""

    def close(self) -> None:
        pass


class Silent(Display):
    def note(self, text: str) -> None:
        pass


class Recorder:
    """Accounts for a job's time and memory in its report."""

    def __init__(self) -> None:
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self.report = FitReport(
            id=uuid.uuid4().hex[:12], user=identity.user(), host=socket.gethostname(), started=started
        )
        self.phase = "queue"
        self.rss_bytes: dict[str, int] = {}
        self._began = self._phase_began = time.perf_counter()
        self._sample_every_seconds = 0.05

    @classmethod
    def going_on(cls, report: FitReport, waited_seconds: float) -> Recorder:
        """Go on with a report that another process began, and left `waited_seconds` ago. Those count as queueing."""
        recorder = cls()
        recorder.report = report
        recorder._phase_began -= waited_seconds
        recorder._began = recorder._phase_began - report.seconds
        return recorder

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._began

    def enter(self, phase: str) -> None:
        """End one phase and begin the next at the same instant, so that they add up to the whole."""
        self._account()
        self.phase = phase

    def _account(self) -> None:
        now, phases = time.perf_counter(), self.report.phases
        phases[self.phase] = phases.get(self.phase, 0) + now - self._phase_began
        self._phase_began, self.report.seconds = now, now - self._began

    def sample(self, rss_bytes: dict[str, int]) -> None:
        report, self.rss_bytes = self.report, rss_bytes
        for process, rss in rss_bytes.items():
            report.peak_rss_bytes[process] = max(rss, report.peak_rss_bytes.get(process, 0))
        now = self.elapsed_seconds
        if not report.memory or now - report.memory[-1].at_seconds >= self._sample_every_seconds:
            report.memory.append(Memory(now, rss_bytes))
        if len(report.memory) > _MOST_SAMPLES:
            del report.memory[1::2]
            self._sample_every_seconds = 2 * now / _MOST_SAMPLES

    def finish(self, error: BaseException | None) -> FitReport:
        self._account()
        self.report.status = "ok"
        if error is not None:
            self.report.fail(error)
        return self.report

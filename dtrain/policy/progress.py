"""When a job last moved. Only its own traffic, threads and tasks count, and the time that it spends in a queue."""

from collections.abc import Callable, Hashable, Sequence, Set

from dtrain.net.messages import Sample
from dtrain.system.activity import Activity

_QUIET_SECONDS = 0.3  # before the threads' CPU time is worth reading
_BUSY_WORKER_SECONDS = 1.0


class ProgressTracker:
    def __init__(self, now: float) -> None:
        self.moved_at = now
        self._pieces = self._steps = 0
        self._running: Set[Hashable] = frozenset()
        self._threads = Activity(0.03, now)

    def note_traffic(self, now: float, pieces: int) -> None:
        """Take the number of pieces of requests, replies and events that have crossed the job's channels."""
        if pieces != self._pieces:
            self._pieces, self.moved_at = pieces, now

    def note_threads(self, now: float, cpu_seconds: Callable[[], float]) -> None:
        """Look at the CPU time of the threads that read the job's input or run its `on_round`."""
        if now - self.moved_at > _QUIET_SECONDS:
            self._threads.note(now, cpu_seconds())
            self.moved_at = max(self.moved_at, self._threads.worked_at)

    def note_workers(self, now: float, samples: Sequence[Sample], own_tasks: Set[Hashable]) -> None:
        """Take each worker's latest sample, and the keys of the Dask tasks that the job is waiting for."""
        steps = sum(sample.steps for sample in samples)
        running = {key for sample in samples for key in sample.tasks if key in own_tasks}
        if running:
            busy = (s.idle_seconds < _BUSY_WORKER_SECONDS for s in samples if not running.isdisjoint(s.tasks))
        else:  # the job's tasks wait behind other people's or for their inputs, or work outside the thread pool
            busy = (bool(s.tasks) or s.fetching or _works_seceded(s, own_tasks) for s in samples if own_tasks)
        if steps != self._steps or running != self._running or any(busy) or any(s.queued for s in samples):
            self.moved_at = now
        self._steps, self._running = steps, running


def _works_seceded(sample: Sample, own_tasks: Set[Hashable]) -> bool:
    return sample.idle_seconds < _BUSY_WORKER_SECONDS and not own_tasks.isdisjoint(sample.seceded)

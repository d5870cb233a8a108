"""What the client, a worker and its rank say to each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from dtrain.core.wire import Blob
from dtrain.system.gpu import Gpu
from dtrain.system.sockets import Unanswered

TICK_SECONDS = 0.2  # between samples, pulses and the watchdog's checks


@dataclass(frozen=True)
class Named:
    """A worker's part of a named dataset."""

    name: str
    id: str
    rows: int  # in the whole dataset
    workers: int
    keep_seconds: float  # without use
    size_bytes: int = 0
    idle_seconds: float = 0


@dataclass(frozen=True)
class Request:
    """Client to worker: call a method of the session."""

    id: int
    method: Callable[..., Any]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Reply:
    id: int
    value: Any


@dataclass(frozen=True)
class Event:
    """Rank to client, while a job runs."""

    blob: Blob


@dataclass(frozen=True)
class Failure:
    # "peer" is an error of the collective, whose cause usually lies on another worker.
    kind: Literal["input", "raised", "crashed", "peer", "memory", "gpu", "disk", "lost", "expired"]
    text: str
    traceback: str = ""
    round: int | None = None  # the rank's own, since the client hears of rounds late and only from one rank


@dataclass(frozen=True)
class Order:
    """Worker to rank: a job follows, and so do descriptors of these shards."""

    shards: tuple[str, ...]


@dataclass(frozen=True)
class Tidy:
    """Worker to rank: forget all but what comes from these shards. It answers with those it still holds."""

    live: frozenset[str]


@dataclass(frozen=True)
class Pulse:
    """Rank to worker, while a job runs."""

    steps: int = 0  # batches read and rounds done
    round: int | None = None
    user_code: str | None = None  # the callback, objective or metric that is running, and where
    user_seconds: float = 0


@dataclass(frozen=True)
class Turn:
    """A call that has or awaits a worker's rank."""

    call: str
    client: str  # its host and pid
    seconds: float  # since it reached the worker
    running: bool
    round: int | None


@dataclass(frozen=True)
class Job:
    """How a rank's running job is getting on."""

    idle_seconds: float  # since it last took a step or used the CPU
    unresponsive: bool  # stopped by a signal, or sending no pulse
    pulse: Pulse
    unanswered: Unanswered | None = None


@dataclass(frozen=True)
class Sample:
    """Worker to client, every tick."""

    worker_rss_bytes: int
    rank_rss_bytes: int
    idle_seconds: float  # since the worker itself last used the CPU
    job: Job | None
    gpu_bytes: int | None = None


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's answer to a new session."""

    name: str
    address: str
    host: str  # where its rank can be reached by other ranks
    threads: int
    budget_bytes: int
    used_bytes: int  # of the budget, by the worker itself
    scratch: str
    scratch_free_bytes: int
    paused: bool
    gpu: Gpu | None
    rank_ports: range  # for its rank and tracker; if empty, any
    queue: tuple[Turn, ...]
    warm: bool  # a rank is running
    in_client: bool  # the worker is a thread of the client's process
    # After each recent fit: the worker's RSS less Dask's data, and the scheduler's RSS.
    history: tuple[tuple[int, int], ...]
    sample: Sample

    @property
    def room_bytes(self) -> int:
        """What the budget leaves for a rank."""
        return self.budget_bytes - self.used_bytes


@dataclass(frozen=True)
class SchedulerSample:
    rss_bytes: int
    host_bytes: int  # what its host or cgroup allows
    workers: Mapping[str, str]  # names by address
    killed_for_memory: Mapping[str, int]  # RSS by address, of workers that their nanny killed

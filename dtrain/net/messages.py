"""What a driver, a worker and its rank say to each other."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from dtrain.core.wire import Blob
from dtrain.system.gpu import Gpu
from dtrain.system.sockets import Unanswered

TICK_SECONDS = 0.2  # between samples, pulses and the watchdog's checks


@dataclass(frozen=True)
class Terms:
    """What a session is opened with."""

    id: str
    stall_timeout: float
    # The rest is for a job's session, which gets samples, and ends if the driver is silent for `stall_timeout`.
    client: str | None = None  # the driver's host and pid
    memory_bytes: int | None = None
    nested: bool = False  # the job was started from another job's `on_round`
    label: str = ""  # the job's id, name and user, for those who wait behind it


@dataclass(frozen=True)
class Request:
    """To a worker: await `function(session, *args)`."""

    id: int
    function: Callable[..., Any]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Share:
    """What a job asks of one worker."""

    memory_bytes: int | None  # None: the worker to itself
    # The rest is for a worker that runs the job's rank, rather than only lending memory and threads to it.
    threads: int = 0  # the most; jobs side by side share them out
    borrowed_bytes: int = 0  # from other workers on the machine
    capped: bool = True  # the kernel refuses allocations past the budget, which CUDA can't work under
    shards: frozenset[str] = frozenset()  # a rank that has matrices of these is preferred


@dataclass(frozen=True)
class Reply:
    id: int
    value: Any


@dataclass(frozen=True)
class Event:
    """Rank to driver, while the rank works: a packed list of what has happened."""

    blob: Blob


@dataclass(frozen=True)
class Failure:
    """Why a session has ended."""

    # "peer" is an error of the collective, whose cause usually lies on another worker.
    kind: Literal["input", "raised", "crashed", "peer", "memory", "gpu", "disk", "lost", "expired", "overtime"]
    text: str
    traceback: str = ""
    round: int | None = None  # the rank's own, since the driver hears of rounds late and only from one rank
    cause: Blob | None = None  # for "raised", the packed type of the error


LEFT = Failure("lost", "it has left the cluster")


@dataclass(frozen=True)
class Order:
    """Worker to rank: a packed call follows, and so do descriptors of these shards."""

    shards: tuple[str, ...]


@dataclass(frozen=True)
class Tidy:
    """Worker to rank: forget all but what comes from these shards."""

    live: frozenset[str]


@dataclass(frozen=True)
class Pulse:
    """Rank to worker, while the rank works."""

    steps: int = 0  # batches read and rounds done
    round: int | None = None
    user_code: str | None = None  # the callback, objective or metric that is running, and where
    user_seconds: float = 0


@dataclass(frozen=True)
class RankActivity:
    """How a rank that has work is getting on."""

    idle_seconds: float  # since it last took a step or used the CPU
    unresponsive: bool  # stopped by a signal, or sending no pulse
    pulse: Pulse
    unanswered: Unanswered | None = None


@dataclass(frozen=True)
class Sample:
    """Worker to driver, every tick."""

    worker_rss_bytes: int
    rank_rss_bytes: int  # of the job's own rank or, while it has none, of the latest spare
    idle_seconds: float  # since the worker itself last used the CPU
    rank: RankActivity | None
    gpu_bytes: int | None = None
    queued: bool = False  # the job waits for a rank
    ahead: tuple[str, ...] = ()  # the labels of the jobs that it waits behind
    steps: int = 0  # grows while the worker reads or fetches the job's rows
    tasks: frozenset[Hashable] = frozenset()  # the keys of the Dask tasks that are running, whoever's they are
    fetching: bool = False  # Dask is fetching a task's input
    seceded: frozenset[Hashable] = frozenset()  # the keys of tasks that run without one of the worker's threads
    borrowed_bytes: int = 0  # that other workers have lent to the job's rank
    had_a_part: bool = False  # the rank could have had more memory, with its workers to itself


@dataclass(frozen=True)
class QueueEntry:
    """A job that has or awaits a share of a worker."""

    job: str
    client: str  # its host and pid
    label: str  # its id, name and user
    seconds: float  # since it reached the worker
    running: bool
    round: int | None


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's answer to a job's new session."""

    name: str
    address: str
    host: str  # where its rank can be reached by other ranks
    threads: int
    budget_bytes: int
    used_bytes: int  # of the budget, by the worker itself
    scratch: str
    scratch_free_bytes: int
    status: str  # Dask's: "running", "paused", or one of those in which a worker closes
    gpu: Gpu | None
    rank_ports: range  # for its rank and tracker; if empty, any
    queue: tuple[QueueEntry, ...]
    load: int  # how many of those jobs have a rank here, or wait for one
    warm: bool  # a spare rank is ready
    cached: frozenset[str]  # the shards of which spare ranks have matrices
    ranks_rss_bytes: int
    machine: str  # equal for workers that can pool their threads and memory
    cores: int  # of the machine
    host_bytes: int  # what the machine or cgroup allows
    in_client: bool  # the worker is a thread of the client's process
    # After each recent fit: the worker's RSS less Dask's data, and the scheduler's RSS.
    history: tuple[tuple[int, int], ...]
    sample: Sample
    at_ceiling: bool = False  # the budget is the most that the worker allows any job
    reserved_share: float = 0  # of its room, what jobs have set aside or wait for; those that only borrow count too

    @property
    def room_bytes(self) -> int:
        """What the budget leaves for a rank."""
        return self.budget_bytes - self.used_bytes

    @property
    def paused(self) -> bool:
        return self.status == "paused"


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
class SchedulerSample:
    """Scheduler to driver, every tick."""

    rss_bytes: int
    host_bytes: int  # what its host or cgroup allows
    workers: Mapping[str, str]  # names by address
    killed_for_memory: Mapping[str, int]  # RSS by address, of workers that their nanny killed
    installed: Collection[str] = ()  # as the list of workers changes: those that are known to have this dtrain
    cancelled_by: str | None = None  # who has asked for this job to stop

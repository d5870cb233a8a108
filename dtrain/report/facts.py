"""The facts that a fit, a cross-validation, a soak test or a look at a cluster records.

Processes are named "client", "scheduler", "worker NAME" and "rank NAME".
The memory in use on a worker's GPU stands among them as "gpu NAME".
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar

import numpy as np

from dtrain.version import versions

FORMAT_VERSION = 1
PHASES = ("queue", "place", "matrix", "boost", "release")


@dataclass(frozen=True)
class Round:
    index: int
    seconds: float
    metrics: dict[str, dict[str, float]]  # by evaluation set, then by metric
    rss_bytes: dict[str, int]  # by process


@dataclass(frozen=True)
class Memory:
    at_seconds: float
    rss_bytes: dict[str, int]


@dataclass(frozen=True)
class WorkerShare:
    """One rank of a fit. Its threads and budget include those that other workers on its machine have lent."""

    name: str
    address: str
    rows: int
    threads: int
    budget_bytes: int
    estimate_bytes: int  # its rank's estimated peak
    gpu_budget_bytes: int | None = None
    gpu_estimate_bytes: int | None = None
    merged_with: Sequence[str] = ()  # the names of those workers


@dataclass(frozen=True)
class Recovery:
    at_seconds: float
    error: str
    message: str
    from_round: int


@dataclass
class Facts:
    kind: ClassVar[str]
    status: str = "running"  # then "ok", or the name of the error's class
    message: str = ""
    versions: dict[str, str] = field(default_factory=lambda: dict(versions()))

    def fail(self, error: BaseException) -> None:
        """Record the error, and attach this report to it, even if it is Ctrl-C or a callback's own error."""
        self.status, self.message = type(error).__name__, str(error)
        vars(error)["report"] = self

    def to_dict(self) -> dict[str, Any]:
        """Return the report in the types of strict JSON."""
        return dict(jsonable({"kind": self.kind, "format": FORMAT_VERSION, **asdict(self)}))


@dataclass
class FitFacts(Facts):
    kind = "fit"
    id: str = ""  # the job's, as `dtrain jobs` lists it
    name: str = ""
    user: str = ""
    host: str = ""
    started: str = ""  # ISO 8601, in UTC
    data: str = ""  # where the rows came from
    task: str | None = None
    rows: int = 0
    features: dict[str, str] = field(default_factory=dict)
    classes: list[Any] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    workers: list[WorkerShare] = field(default_factory=list)
    sizing: str = ""  # why the fit had that many ranks
    workers_left_out: dict[str, str] = field(default_factory=dict)  # the reason, by name
    matrix: str | None = None  # "built", "cached" or "on disk"
    seconds: float = 0
    phases: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    rounds: list[Round] = field(default_factory=list)
    best_round: int | None = None
    memory: list[Memory] = field(default_factory=list)
    peak_rss_bytes: dict[str, int] = field(default_factory=dict)
    scheduler_budget_bytes: int | None = None
    importance: dict[str, float] = field(default_factory=dict)  # the leading features' shares of the total gain
    recoveries: list[Recovery] = field(default_factory=list)
    residue: list[str] = field(default_factory=list)  # keys that the cluster still held at the end
    notes: list[str] = field(default_factory=list)
    detached: bool = False  # the fit goes on without the process that submitted it
    driven_at: str = ""  # the address of the worker that has taken a detached fit over

    @property
    def worker_count(self) -> int:
        """How many workers ran a rank or lent to one."""
        return sum(1 + len(each.merged_with) for each in self.workers)

    @property
    def final_round(self) -> Round | None:
        """The best round or, if there is none, the last."""
        best = [done for done in self.rounds if done.index == self.best_round] or self.rounds[-1:]
        return best[0] if best else None

    def __repr__(self) -> str:
        return (
            f"<FitReport {self.status}: {self.rows:,} rows on {self.worker_count} workers, "
            f"{len(self.rounds)} rounds, {self.seconds:.2f} s>"
        )


@dataclass
class CrossValidationFacts(Facts):
    kind = "cv"
    scores: dict[str, list[float]] = field(default_factory=dict)
    fits: Sequence[FitFacts] = field(default_factory=list)

    def add(self, fit: FitFacts) -> None:
        self.fits = [*self.fits, fit]
        for metric, value in fit.final_round.metrics["validation_0"].items() if fit.final_round else ():
            self.scores.setdefault(metric, []).append(value)

    def summary(self) -> str:
        return ", ".join(
            f"{metric} {np.mean(values):.5g} \N{PLUS-MINUS SIGN} {np.std(values):.2g}"
            for metric, values in self.scores.items()
        )


@dataclass(frozen=True)
class Trial:
    number: int
    state: str  # "complete", "pruned" or "failed"
    score: float  # at its best round
    rounds: int
    at_seconds: float  # when it ended
    params: dict[str, Any]  # those that the search chose
    message: str = ""  # why it failed


@dataclass
class SearchFacts(Facts):
    kind = "tune"
    metric: str = ""
    maximises: bool = False
    seconds: float = 0
    trials: list[Trial] = field(default_factory=list)  # in the order in which they ended
    best: Trial | None = None
    fit: FitFacts | None = None  # the best trial's

    def __repr__(self) -> str:
        best = f", best {self.metric} {self.best.score:.5g}" if self.best else ""
        return f"<SearchReport {self.status}: {len(self.trials)} trials{best}>"


@dataclass(frozen=True)
class Usage:
    pid: int
    rss_bytes: int
    threads: int
    descriptors: int


@dataclass(frozen=True)
class Iteration:
    index: int
    seconds: float
    outcome: str  # "ok", or the name of the error's class
    metric: float | None
    fault: str | None
    processes: dict[str, Usage]


@dataclass(frozen=True)
class Growth:
    """How much one process grows in each fit after warm-up."""

    process: str
    first_rss_bytes: int
    last_rss_bytes: int
    rss_bytes: float
    threads: float
    descriptors: float
    leaks: list[str]  # describes each of the three measures that leaks


@dataclass
class SoakFacts(Facts):
    kind = "soak"
    engine: str = "dtrain"
    metric: str = ""
    warm_up: int = 0
    iterations: list[Iteration] = field(default_factory=list)
    growth: list[Growth] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<SoakReport {self.status}: {len(self.iterations)} iterations of {self.engine}>"


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    rows: int
    size_bytes: int
    workers: int
    whole: bool  # False: a worker that held a part of it is gone
    idle_seconds: float
    expires_in_seconds: float


@dataclass(frozen=True)
class ProcessStatus:
    process: str
    address: str
    state: str
    rss_bytes: int | None = None
    rank_rss_bytes: int | None = None
    budget_bytes: int | None = None


@dataclass(frozen=True)
class CallStatus:
    client: str
    state: str
    seconds: float
    round: int | None
    job: str  # its id, name and user


@dataclass(frozen=True)
class JobInfo:
    """A job as the scheduler's ledger has it."""

    id: str
    name: str
    user: str
    host: str
    kind: str  # "fit", "predict" or "place"
    status: str  # "queued", "running", "ok", or the name of the error's class
    started: str  # ISO 8601, in UTC
    data: str  # where the rows came from
    rows: int | None
    round: int | None  # how many are done
    rounds: int | None
    workers: int
    params: dict[str, Any]
    message: str  # the error's text
    seconds: float = 0
    detached: bool = False  # the fit goes on without the process that submitted it
    driven_at: str = ""  # the address of the worker that has taken a detached fit over

    @classmethod
    def from_json(cls, text: str) -> JobInfo:
        """Read a record, passing over any field that a later release has added."""
        record = json.loads(text)
        return cls(**{each.name: record[each.name] for each in fields(cls)})


@dataclass(frozen=True)
class ClusterStatus:
    processes: list[ProcessStatus]
    calls: list[CallStatus]  # fits and predictions, the oldest first
    datasets: list[DatasetInfo]


def jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return getattr(value, "__name__", type(value).__name__)

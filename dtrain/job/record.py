"""What a job tells the scheduler's ledger of itself. Everyone on the cluster can read it, and its size is bounded."""

from __future__ import annotations

import json
import socket
from typing import Any

from dtrain.errors import InputError
from dtrain.policy.wording import Moment
from dtrain.read.secrets import without_secrets
from dtrain.report.facts import FitFacts, JobInfo
from dtrain.system import identity

_NAME_LETTERS, _TEXT_LETTERS, _VALUE_LETTERS, _MOST_PARAMS = 100, 1000, 100, 60


def who() -> str:
    return f"{identity.user()} on {socket.gethostname()}"


def checked_name(name: object) -> str:
    if not isinstance(name, str) or len(name) > _NAME_LETTERS or not name.isprintable():
        raise InputError(f"A job's name must be one line of text, of at most {_NAME_LETTERS} characters.")
    return name


def label(report: FitFacts) -> str:
    """Name a job for someone who waits behind it."""
    return f"{report.id} ({f'{report.name!r}, ' * bool(report.name)}{report.user} on {report.host})"


def record(report: FitFacts, kind: str, status: str, message: str, moment: Moment, workers: int) -> JobInfo:
    rounds_done = report.rounds[-1].index + 1 if report.rounds else None
    return JobInfo(
        id=report.id,
        name=report.name,
        user=report.user,
        host=report.host,
        kind=kind,
        status=status,
        started=report.started,
        data=_cut(report.data, _TEXT_LETTERS),
        rows=report.rows or None,
        round=rounds_done if moment.round is None else moment.round,
        rounds=report.params.get("n_estimators"),
        workers=workers,
        params={_cut(name, _VALUE_LETTERS): _short(value) for name, value in [*report.params.items()][:_MOST_PARAMS]},
        message=_cut(without_secrets(message), _TEXT_LETTERS),
        detached=report.detached,
        driven_at=report.driven_at,
    )


def _short(value: Any) -> Any:
    return value if len(text := json.dumps(value)) <= _VALUE_LETTERS else _cut(text, _VALUE_LETTERS)


def _cut(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 3] + "..."

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtrain.job.record import record
from dtrain.net.ledger import REMEMBERED_JOBS, Ledger
from dtrain.policy.wording import Moment
from dtrain.read.source import without_secrets
from dtrain.report.facts import FitFacts


def told(job_id, status="running", at=""):
    return {"id": job_id, "kind": "fit", "name": "", "user": "ana", "host": "h", "status": status, "driven_at": at}


def statuses(ledger):
    return [(job["id"], job["status"]) for job in map(json.loads, ledger.records())]


def test_a_job_ends_once_and_a_silent_one_is_not_running():
    now = 0
    ledger = Ledger(lambda: now)
    for job_id in "abc":
        ledger.update(told(job_id), 60)
    now = 61
    ledger.update(told("b", "ok"), 60)
    ledger.abandon("b")
    ledger.abandon("c")
    assert statuses(ledger) == [("b", "ok"), ("c", "Cancelled"), ("a", "FitStalled")]
    ledger.update(told("a"), 60)
    now = 70
    assert [(job["status"], job["seconds"]) for job in map(json.loads, ledger.records("a"))] == [("running", 70)]
    assert json.loads(ledger.records("b")[0])["seconds"] == 61


@pytest.mark.parametrize(
    ("steps", "status"),
    [
        ("child:running submitter:ok gone", "running"),
        ("child:running submitter:KeyboardInterrupt gone", "running"),
        ("child:running submitter:ok gone child:ok gone", "ok"),
        ("child:running child:InputError gone submitter:running submitter:ok gone", "InputError"),
        ("child:running submitter:ok gone gone", "WorkerLost"),
        ("child:running gone submitter:ok gone", "WorkerLost"),
        ("gone child:running gone", "Cancelled"),
    ],
)
def test_a_detached_fit_is_one_job_in_whichever_order_its_drivers_speak(steps, status):
    ledger = Ledger()
    ledger.update(told("a"), 60)
    for step in steps.split():
        who, _, said = step.partition(":")
        if who == "gone":
            ledger.abandon("a")
        else:
            ledger.update(told("a", said, "tcp://w" * (who == "child")), 60)
    assert statuses(ledger) == [("a", status)]


def test_a_detached_fit_is_found_after_any_number_of_other_jobs():
    ledger = Ledger()
    ledger.update(told("a", "ok", "tcp://w"), 60)
    for number in range(REMEMBERED_JOBS):
        ledger.update(told(str(number), "ok"), 60)
    assert (len(ledger.records()), len(ledger.records("a"))) == (REMEMBERED_JOBS, 1)


def test_the_first_to_cancel_is_named():
    ledger = Ledger()
    ledger.update(told("a"), 60)
    for job_id, who in [("other", "nobody"), ("a", "ana"), ("a", "ben")]:
        ledger.cancel(job_id, who)
    assert [ledger.cancelled_by(job_id) for job_id in ("a", "other", None)] == ["ana", None, None]


def test_history_is_bounded_and_never_drops_a_running_job():
    ledger = Ledger()
    ledger.update(told("long"), 60)
    for number in range(REMEMBERED_JOBS + 5):
        ledger.update(told(str(number), "ok"), 60)
    assert [job_id for job_id, _ in statuses(ledger)] == [*map(str, range(5, REMEMBERED_JOBS + 5)), "long"]


@given(st.text("ab", min_size=1), st.integers(0, 2000))
def test_a_record_is_bounded(text, times):
    long = text * times
    report = FitFacts(data=long, params={f"{n}{long}": [long] for n in range(min(times, 100))})
    assert len(repr(record(report, "fit", "TrainingFailed", long, Moment("boost"), 1))) < 16_000


def test_urls_lose_their_secrets():
    text = "Can't read s3://key:se/cr@t@bucket/a.csv or zip://a.csv::https://host/b.zip?token=x from tcp://host:1. Why?"
    assert (
        without_secrets(text)
        == "Can't read s3://bucket/a.csv or zip://a.csv::https://host/b.zip from tcp://host:1. Why?"
    )

"""Logging fits to MLflow: call `autolog()` once. `mlflow_model` is what scores when a logged model is loaded."""

from __future__ import annotations

import json
import tempfile
import time
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path

from dtrain.core.model import Model
from dtrain.errors import InputError
from dtrain.integrations import mlflow_model
from dtrain.job.observers import observers
from dtrain.report.records import CrossValidationReport, FitReport

try:
    import mlflow
    import mlflow.pyfunc
    from mlflow.entities import Metric
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"Logging to MLflow needs the package mlflow or mlflow-skinny ({error}). Install one of them.", name=error.name
    ) from None

_STATUS_TAG = "dtrain.status"
_RUN_STATUS = {"ok": "FINISHED", "KeyboardInterrupt": "KILLED", "SystemExit": "KILLED", "Cancelled": "KILLED"}


def autolog(*, log_models: bool = True, disable: bool = False) -> None:
    """Log each later fit and cross-validation of this process when it ends, whether it succeeds or fails.

    It goes to MLflow's active run, to a child of that run if it already holds a fit, or else to a new run.
    """
    if disable:
        observers.pop("MLflow", None)
    else:
        observers["MLflow"] = lambda report, model: _log(report, model if log_models else None)


def check_tracking() -> None:
    """Raise now, and not after the fit, if MLflow can't reach its store."""
    try:
        mlflow.search_experiments(max_results=1)
    except Exception as error:
        raise InputError(f"MLflow can't be used: {error}\nSet MLFLOW_TRACKING_URI to a server or database.") from None


def _log(report: FitReport | CrossValidationReport, model: Model | None) -> None:
    fits = [report] if isinstance(report, FitReport) else report.fits
    active = mlflow.active_run()
    is_free = active is not None and _STATUS_TAG not in mlflow.get_run(active.info.run_id).data.tags
    name = fits[0].name if fits else None
    with nullcontext(active) if is_free else mlflow.start_run(run_name=name or None, nested=True) as run:
        assert run is not None
        mlflow.set_tags({_STATUS_TAG: report.status, "dtrain.kind": report.kind, "dtrain.message": report.message})
        for fit in fits[:1]:
            mlflow.set_tags({"dtrain.job": fit.id, "dtrain.data": fit.data})
            taken = mlflow.get_run(run.info.run_id).data.params  # MLflow refuses to change one that the user has logged
            mlflow.log_params({name: value for name, value in fit.params.items() if name not in taken})
        with tempfile.TemporaryDirectory(prefix="dtrain-") as folder:
            Path(folder, "report.json").write_text(json.dumps(report.to_dict()))
            report.save_html(Path(folder, "report.html"))
            mlflow.log_artifacts(folder)
        try:
            if model is not None:  # before the metrics, or MLflow would log those of round 0 again for it
                _log_model(model)
        finally:
            mlflow.MlflowClient().log_batch(run.info.run_id, _metrics(report))
    if not is_free:
        mlflow.MlflowClient().set_terminated(run.info.run_id, _RUN_STATUS.get(report.status, "FAILED"))


def _metrics(report: FitReport | CrossValidationReport) -> list[Metric]:
    """Return a fit's metrics and memory with a step for each round, or a cross-validation's with one for each fold."""
    points: list[tuple[str, float, int]] = []
    if isinstance(report, CrossValidationReport):
        for name, scores in report.scores.items():
            points += [(f"fold-{name}", score, fold) for fold, score in enumerate(scores)]
            points.append((f"mean-{name}", sum(scores) / len(scores), 0))
    else:
        for done in report.rounds:
            values = {f"{data}-{name}": value for data, own in done.metrics.items() for name, value in own.items()}
            values |= {"round_seconds": done.seconds, "rss_bytes": max(done.rss_bytes.values(), default=0)}
            points += [(name, value, done.index) for name, value in values.items()]
        totals = {"rows": report.rows, "rounds": len(report.rounds), "seconds": report.seconds}
        totals |= {f"peak_rss_bytes.{process}": peak for process, peak in report.peak_rss_bytes.items()}
        totals |= {} if report.best_round is None else {"best_round": report.best_round}
        points += [(name, value, 0) for name, value in totals.items()]
    now_ms = int(time.time() * 1000)
    return [Metric(_metric_key(name), float(value), now_ms, step) for name, value, step in points]


def _metric_key(name: str) -> str:
    """Respell a name such as "ndcg@5", or that of a worker, in the characters that MLflow allows."""
    return "".join(c if c.isalnum() or c in "_-." else "_" for c in name.replace("@", "_at_"))


def _log_model(model: Model) -> None:
    """Log the model with a copy of dtrain, which may be on no package index, and require only other packages."""
    with tempfile.TemporaryDirectory(prefix="dtrain-") as folder:
        model.save(path := Path(folder, "model.ubj"))
        mlflow.pyfunc.log_model(
            name="model",
            loader_module=mlflow_model.__name__,
            data_path=str(path),
            code_paths=[str(Path(__file__).parents[1])],
            pip_requirements=[f"{name}=={metadata.version(name)}" for name in mlflow_model.REQUIREMENTS],
            model_config={"output": "value"},
        )

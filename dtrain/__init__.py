"""Train XGBoost on long-lived Dask clusters, without leaks or hangs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dtrain.errors import (
    Cancelled,
    ClusterUnavailable,
    DtrainError,
    FitStalled,
    FitTimeout,
    InputError,
    LeakDetected,
    OutOfMemory,
    TrainingFailed,
    WorkerLost,
)
from dtrain.version import __version__

if TYPE_CHECKING:
    from dtrain.core.checkpoint import Checkpoint
    from dtrain.estimators import DaskXGBClassifier, DaskXGBRanker, DaskXGBRegressor
    from dtrain.forests import DaskXGBRFClassifier, DaskXGBRFRegressor
    from dtrain.functional import inplace_predict, predict, train
    from dtrain.job.dataset import Dataset
    from dtrain.job_handle import Job
    from dtrain.limits import Limits
    from dtrain.matrices import DaskDMatrix, DaskQuantileDMatrix
    from dtrain.read.files import Files
    from dtrain.report.facts import Round
    from dtrain.report.records import FitReport
    from dtrain.soaking.loop import soak
    from dtrain.trainer import Trainer

# Imported on first use, so that workers, ranks and `dtrain --help` load only what they need.
_HOMES = {
    "Checkpoint": "core.checkpoint",
    "DaskXGBClassifier": "estimators",
    "DaskXGBRanker": "estimators",
    "DaskXGBRegressor": "estimators",
    "DaskXGBRFClassifier": "forests",
    "DaskXGBRFRegressor": "forests",
    "DaskDMatrix": "matrices",
    "DaskQuantileDMatrix": "matrices",
    "Dataset": "job.dataset",
    "Files": "read.files",
    "FitReport": "report.records",
    "Job": "job_handle",
    "Limits": "limits",
    "Round": "report.facts",
    "Trainer": "trainer",
    "inplace_predict": "functional",
    "predict": "functional",
    "soak": "soaking.loop",
    "train": "functional",
}
# XGBoost's own names, which scripts also take from `xgboost.dask`.
_STOCK_NAMES = ("Booster", "CollConfig", "CommunicatorContext", "DMatrix", "TrainingCallback", "XGBoostError")

__all__ = [
    "Cancelled",
    "Checkpoint",
    "ClusterUnavailable",
    "DaskDMatrix",
    "DaskQuantileDMatrix",
    "DaskXGBClassifier",
    "DaskXGBRFClassifier",
    "DaskXGBRFRegressor",
    "DaskXGBRanker",
    "DaskXGBRegressor",
    "Dataset",
    "DtrainError",
    "Files",
    "FitReport",
    "FitStalled",
    "FitTimeout",
    "InputError",
    "Job",
    "LeakDetected",
    "Limits",
    "OutOfMemory",
    "Round",
    "Trainer",
    "TrainingFailed",
    "WorkerLost",
    "__version__",
    "inplace_predict",
    "predict",
    "soak",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in _STOCK_NAMES:
        return getattr(import_module("xgboost.dask"), name)
    if name not in _HOMES:
        raise AttributeError(f"module 'dtrain' has no attribute {name!r}")
    return getattr(import_module(f"dtrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

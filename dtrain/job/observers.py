"""Functions that are told how each fit and cross-validation in this process has ended. Integrations add themselves."""

from collections.abc import Callable

from dtrain.core.model import Model
from dtrain.report.recorder import logger
from dtrain.report.records import CrossValidationReport, FitReport

Observer = Callable[[FitReport | CrossValidationReport, Model | None], None]

observers: dict[str, Observer] = {}  # by the name of the tool that each logs to


def announce(report: FitReport | CrossValidationReport, model: Model | None = None) -> None:
    """Call each observer. Its failure is only a warning, so that it neither loses a model nor hides a fit's error."""
    for name, observer in list(observers.items()):
        try:
            observer(report, model)
        except Exception as error:
            logger.warning("The fit couldn't be logged to %s: %s", name, error)

"""A report as a pandas frame."""

from dataclasses import asdict

import pandas as pd

from dtrain.report.records import CrossValidationReport, FitReport, Report, SoakReport


def frame(report: Report) -> pd.DataFrame:
    if isinstance(report, CrossValidationReport):
        return pd.DataFrame(report.scores).rename_axis("fold")
    assert isinstance(report, FitReport | SoakReport)
    rows, name = (report.rounds, "round") if isinstance(report, FitReport) else (report.iterations, "iteration")
    flat = pd.json_normalize([asdict(row) for row in rows])
    return flat.set_index("index").rename_axis(name) if rows else flat

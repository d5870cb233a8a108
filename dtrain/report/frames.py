"""A report as a pandas frame."""

from dataclasses import asdict

import pandas as pd

from dtrain.report.facts import CrossValidationFacts, Facts, FitFacts, SearchFacts, SoakFacts


def frame(report: Facts) -> pd.DataFrame:
    if isinstance(report, CrossValidationFacts):
        return pd.DataFrame(report.scores).rename_axis("fold")
    if isinstance(report, SearchFacts):
        trials = pd.json_normalize([asdict(trial) for trial in report.trials])
        return trials.set_index("number").rename_axis("trial").sort_index() if report.trials else trials
    assert isinstance(report, FitFacts | SoakFacts)
    rows, name = (report.rounds, "round") if isinstance(report, FitFacts) else (report.iterations, "iteration")
    flat = pd.json_normalize([asdict(row) for row in rows])
    return flat.set_index("index").rename_axis(name) if rows else flat

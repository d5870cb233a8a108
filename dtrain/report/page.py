"""Reports as HTML: a whole page, and the compact views that notebooks show. Jinja escapes all text."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from dtrain.report import tables
from dtrain.report.facts import CrossValidationFacts, Facts, FitFacts, SearchFacts, SoakFacts
from dtrain.system.atomic import replacing

_LEADING_TRIALS = 10


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("dtrain.report")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def card(title: str, facts: Mapping[str, object]) -> str:
    return render("card.html", title=title, facts={name: fact for name, fact in facts.items() if fact})


def compact(report: Facts) -> str:
    facts = tables.fit_facts(report) if isinstance(report, FitFacts) else {}
    return card(tables.verdict(report), {"Cause": report.message, **facts})


def save_page(report: Facts, path: str | os.PathLike[str]) -> None:
    from dtrain.report import plots

    fit = report if isinstance(report, FitFacts) else None
    leading: dict[str, tables.Table] = {}
    if checks := getattr(report, "checks", None):
        leading["Clients side by side"] = [["Check", "Finding"], *map(list, checks.items())]
    if isinstance(report, SoakFacts):
        leading["Growth after warm-up"] = tables.growth(report.growth)
    if isinstance(report, CrossValidationFacts):
        leading["Folds"] = tables.folds(report.scores)
        fit = report.fits[-1] if report.fits else None
    if isinstance(report, SearchFacts):
        leading["The leading trials"], fit = tables.trials(report, _LEADING_TRIALS), report.fit
        leading["Failed trials"] = [
            ["Trial", "Cause"],
            *([str(t.number), t.message] for t in report.trials if t.message),
        ]
    page = render(
        "page.html",
        report=report,
        verdict=tables.verdict(report),
        leading=leading,
        images={heading: plots.data_url(group) for heading, group in plots.charts(report).items()},
        fit=fit,
        facts=tables.fit_facts(fit) if fit else {},
        workers=tables.workers(fit) if fit else [],
    )
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", errors="replace")

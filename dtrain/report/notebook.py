"""Live progress in a notebook, as plain HTML that needs no widgets. It is cleared when the call ends."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import Any

from dtrain.report import tables
from dtrain.report.recorder import Display

_FIRST_SECONDS, _EVERY_SECONDS = 0.5, 0.25  # a quick call shows nothing


def usual_display() -> Display:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return _Notebook() if hasattr(shell, "kernel") else Display()


class _Notebook(Display):
    def __init__(self) -> None:
        self._handle: Any = None
        self._due = time.monotonic() + _FIRST_SECONDS
        self._phase, self._text = "queue", ""
        self._total: float | None = None
        self._done: float | None = None

    def phase(self, name: str, total: float | None) -> None:
        super().phase(name, total)
        self._phase, self._total, self._done, self._text = name, total, None, ""

    def advance(self, done: float | None, text: str) -> None:
        self._done = done
        self._text = f"round {done} of {self._total}  {text}" if self._phase == "boost" else text

    def refresh(self, rss_bytes: Mapping[str, int]) -> None:
        if time.monotonic() < self._due:
            return
        from IPython.display import display

        from dtrain.report.page import render

        self._due = time.monotonic() + _EVERY_SECONDS
        share = self._done / self._total if self._done is not None and self._total else None
        memory = f"RSS: {tables.largest(rss_bytes)}"
        view = {"text/html": render("progress.html", phase=self._phase, share=share, text=self._text, memory=memory)}
        if self._handle is None:
            self._handle = display(view, raw=True, display_id=True)
        else:
            self._handle.update(view, raw=True)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/html": ""}, raw=True)

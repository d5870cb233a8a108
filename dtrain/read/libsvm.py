"""LIBSVM files, a piece at a time. Indices are kept as written, as XGBoost's own reader keeps them."""

from __future__ import annotations

import io
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from dtrain.core.batch import Array, Matrix
from dtrain.core.tally import COMMENT_LINES
from dtrain.errors import InputError
from dtrain.read.paths import File

_FIRST_LINE = re.compile(
    rb"(\s*(#.*|[-+.\d]+)\r?\n)*\s*[-+]?[\d.eE+-]+[ \t]+(qid:\d+|\d+:[-+.\deE]+)([ \t]+\d+:|[ \t]*(#|\r?\n|$))"
)
_PIECE_BYTES = 1 << 22


def recognise(file: File) -> bool:
    return _FIRST_LINE.match(file.head(4096)) is not None


def read(file: File, tally: Counter[str]) -> Iterator[tuple[Matrix, dict[str, Array], Array, float]]:
    """Yield the features, the label and group, the lines' numbers from 1, and the share of the file read.

    The lines that hold no row are counted in `tally`.
    """
    from sklearn.datasets import load_svmlight_file

    done = 0
    with file.open() as (stream, share):
        lines = io.BufferedReader(stream)  # type: ignore[type-var]
        while piece := lines.readlines(_PIECE_BYTES):
            rows = np.array([n for n, line in enumerate(piece, done + 1) if line.split(b"#")[0].strip()])
            try:
                x, label, group = load_svmlight_file(io.BytesIO(b"".join(piece)), zero_based=True, query_id=True)
            except (ValueError, OverflowError) as error:
                raise InputError(f"{file.name}, lines {done + 1} to {done + len(piece)}: {error}") from None
            done += len(piece)
            tally[COMMENT_LINES] += len(piece) - len(rows)
            if (np.abs(label) < 2**53).all() and (label == np.floor(label)).all():
                label = label.astype(np.int64)
            if len(rows):
                yield x, {"label": label, "group": group}, rows, share()

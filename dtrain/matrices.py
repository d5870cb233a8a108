"""The matrices of `xgboost.dask`. Each is placed data, which is sent once and released when it is collected."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, NoReturn, Self

import dask
import numpy as np

from dtrain.cluster.current import on_client
from dtrain.errors import ClusterUnavailable, InputError
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.driver import drive
from dtrain.limits import Limits
from dtrain.read.source import open_source, roles_of
from dtrain.report.notebook import usual_display


class DaskDMatrix:
    """Takes the arguments of `xgboost.dask.DaskDMatrix`, and as `data` any of dtrain's inputs.

    `limits` guard the placing, and are the default for `train` and `predict` on this matrix.
    """

    max_bin: int | None = None

    def __init__(
        self,
        client: Any,
        data: Any,
        label: Any = None,
        weight: Any = None,
        base_margin: Any = None,
        missing: float | None = None,
        silent: bool = False,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | None = None,
        group: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        feature_weights: Any = None,
        enable_categorical: bool = True,
        *,
        limits: Limits | None = None,
    ) -> None:
        if group is not None:
            raise InputError("Give each row's query in `qid` instead of `group`, as with xgboost.dask.")
        self.feature_names = None if feature_names is None else list(feature_names)
        self.feature_types, self.feature_weights = feature_types, feature_weights
        self.missing = np.nan if missing is None else float(missing)
        self.enable_categorical, self.limits, self.has_queries = enable_categorical, limits or Limits(), qid is not None
        self._dataset: Dataset | None = None
        roles = roles_of(label, weight, base_margin, qid, label_lower_bound, label_upper_bound)
        if self.feature_names is not None and hasattr(data, "rename") and len(data.columns) == len(self.feature_names):
            data = data.rename(columns=dict(zip(data.columns, self.feature_names, strict=True)))

        def place(cluster: Cluster | None) -> None:
            if cluster is None:
                raise no_client()
            source = open_source(data, roles, "data", None if np.isnan(self.missing) else self.missing)
            self._dataset = drive(cluster, partial(Dataset.place, source=source), "place", usual_display())
            if dask.is_dask_collection(feature_weights):
                self.feature_weights = feature_weights.compute(scheduler=cluster.client)

        self._placing = on_client(place, client, self.limits)

    def __await__(self) -> Generator[Any, None, Self]:
        if self._placing is not None:
            yield from self._placing.__await__()
            self._placing = None
        return self

    @property
    def dataset(self) -> Dataset:
        """The placed rows, which a `Trainer` on the same cluster takes too."""
        if self._dataset is None:
            raise InputError("The matrix was made on an asynchronous client, so it must be awaited before it is used.")
        return self._dataset

    def num_col(self) -> int:
        return len(self.dataset.columns)

    def num_row(self) -> int:
        return self.dataset.rows

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} can't be pickled or copied, since its rows belong to its own client.\n"
            "Share it between threads, or pass the data and make the matrix where it is needed."
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._dataset or 'being placed'}>"


class DaskQuantileDMatrix(DaskDMatrix):
    """As `DaskDMatrix`, which bins its rows just as sparingly. `max_bin` serves the fits that give none.

    `ref` has no effect, since evaluation and prediction read the rows' own values and need no bins.
    """

    def __init__(
        self,
        client: Any,
        data: Any,
        label: Any = None,
        *fields: Any,
        max_bin: int | None = None,
        ref: DaskDMatrix | None = None,
        max_quantile_batches: int | None = None,
        **options: Any,
    ) -> None:
        self.max_bin = max_bin
        super().__init__(client, data, label, *fields, **options)


def no_client() -> ClusterUnavailable:
    return ClusterUnavailable(
        "There is no Dask client. Create one, or pass a Trainer's own, which is `trainer.client`."
    )

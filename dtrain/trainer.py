"""The Trainer: a cluster and its limits, on which data is placed, fitted and scored."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from distributed import Client, Security

from dtrain.client import connect
from dtrain.client.call import Call, Cluster
from dtrain.client.dataset import Dataset
from dtrain.client.place import place
from dtrain.client.sources import open_input
from dtrain.errors import InputError
from dtrain.limits import Limits, seconds
from dtrain.report.recorder import Display, Recorder

if TYPE_CHECKING:
    from dtrain.estimators import Estimator


class Trainer:
    """Give it a Dask client or cluster, a scheduler's address or a scheduler file.

    With none of them it starts a private cluster in this process. It closes only what it opened.
    `workers` is how many to wait for, for up to `wait` (by default, the stall limit).
    """

    def __init__(
        self,
        client: Any = None,
        *,
        scheduler_file: str | os.PathLike[str] | None = None,
        limits: Limits | None = None,
        workers: int | None = None,
        wait: float | str | None = None,
        security: Security | None = None,
    ) -> None:
        if client is not None and scheduler_file is not None:
            raise InputError("Name the cluster once: by a client, an address or a scheduler file.")
        if workers is not None and workers < 1:
            raise InputError(f"workers is {workers}; it must be 1 or more.")
        self.limits = limits or Limits()
        wait_seconds = None if wait is None else seconds("wait", wait)
        self._datasets: weakref.WeakSet[Dataset] = weakref.WeakSet()
        self._closed = False
        with ExitStack() as stack:
            if client is None and scheduler_file is None:
                client = connect.embedded(stack, workers or 1)
            elif not isinstance(client, Client):
                address = getattr(client, "scheduler_address", client)
                security = security or getattr(client, "security", None)
                client = connect.remote(stack, address, scheduler_file, security, self.limits.stall_timeout)
            self._opened = stack.pop_all()
        self.client: Client = client
        self._cluster = Cluster(client, self.limits, workers, wait_seconds)

    @property
    def cluster(self) -> Cluster:
        if self._closed:
            raise InputError("The Trainer is closed.")
        return self._cluster

    def place(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
    ) -> Dataset:
        """Send data to the workers once, for any number of fits and predictions.

        `y` and the keyword arguments are each a column, or the name of one of X's.
        """
        roles = {"label": y, "weight": sample_weight, "margin": base_margin, "group": qid}
        return self.place_roles(X, roles | {"lower": label_lower_bound, "upper": label_upper_bound})

    def place_roles(self, features: Any, roles: Mapping[str, Any], display: Display | None = None) -> Dataset:
        source = open_input(features, roles)
        with Call(self.cluster, Recorder(display)) as call:
            placement = place(call, call.join_all(), source)
            call.futures = [future for future in call.futures if future not in placement.owners]
            self._datasets.add(dataset := Dataset(self.cluster, placement, source))
        return dataset

    def fit(self, estimator: Any, X: Any, y: Any = None, **options: Any) -> Estimator:
        """Fit a dtrain estimator in place, or a copy of an XGBoost one. `options` are those of its `fit`."""
        from dtrain.estimators import adopt

        return adopt(estimator).fit_on(self.cluster, X, y, **options)

    def predict(self, model: Any, X: Any, **options: Any) -> Any:
        """As the model's own `predict`, on this cluster."""
        return self._bound(model).predict(X, **options)

    def predict_proba(self, model: Any, X: Any, **options: Any) -> Any:
        """As the model's own `predict_proba`, on this cluster."""
        return self._bound(model).predict_as("proba", X, **options)

    def explain(self, model: Any, X: Any, **options: Any) -> Any:
        """As the model's own `explain`, on this cluster."""
        return self._bound(model).explain(X, **options)

    def _bound(self, model: Any) -> Estimator:
        from dtrain.estimators import adopt

        return adopt(model, fitted=True).bound_to(self.cluster)

    def close(self) -> None:
        """Release the data that this Trainer placed, and close what it opened."""
        self._closed = True
        with self._opened:
            for dataset in list(self._datasets):
                dataset.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Trainer: {'closed' if self._closed else getattr(self.client.scheduler, 'address', 'no scheduler')}>"

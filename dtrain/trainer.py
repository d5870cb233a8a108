"""The Trainer: a cluster and its limits, on which data is placed, fitted and scored."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from dask.utils import format_bytes, format_time
from distributed import Client, Security

from dtrain.cluster import connect, private
from dtrain.errors import InputError
from dtrain.job import named
from dtrain.job.call import Call, Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.place import place_and_keep
from dtrain.limits import Limits, seconds
from dtrain.read.source import open_input
from dtrain.report.facts import DatasetInfo
from dtrain.report.notebook import usual_display
from dtrain.report.recorder import Display, Recorder
from dtrain.system import gpu

if TYPE_CHECKING:
    from dtrain.estimators import Estimator
    from dtrain.job.crossval import CrossValidation


class Trainer:
    """Give it a Dask client or cluster, a scheduler's address or a scheduler file.

    With none of them it starts a private cluster in this process. It closes only what it opened.
    `workers` is how many to wait for, for up to `wait` (by default, the stall limit).
    `device` ("cpu" or "cuda") serves every estimator that names none.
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
        device: str | None = None,
    ) -> None:
        if client is not None and scheduler_file is not None:
            raise InputError("Name the cluster once: by a client, an address or a scheduler file.")
        if workers is not None and workers < 1:
            raise InputError(f"workers is {workers}; it must be 1 or more.")
        self.limits = limits or Limits()
        wait_seconds = None if wait is None else seconds("wait", wait)
        self._datasets: weakref.WeakSet[Dataset] = weakref.WeakSet()
        self._closed, on_gpu = False, gpu.wanted(device)
        with ExitStack() as stack:
            if client is None and scheduler_file is None:
                client = private.start(stack, workers, on_gpu)
            elif not isinstance(client, Client):
                address = getattr(client, "scheduler_address", client)
                security = security or getattr(client, "security", None)
                client = connect.remote(stack, address, scheduler_file, security, self.limits.stall_timeout)
            self._opened = stack.pop_all()
        self.client: Client = client
        self._cluster = Cluster(client, self.limits, workers, wait_seconds, on_gpu)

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
        name: str | None = None,
        expires_after: float | str = "24h",
        replace: bool = False,
    ) -> Dataset:
        """Send data to the workers once, for any number of fits and predictions.

        `y` and the like are each a column, or the name of one of X's. `qid` also groups the rows
        for cross-validation. With a `name`, the data stays for any process to use, until it has gone
        unused for `expires_after`.
        """
        roles = {"label": y, "weight": sample_weight, "margin": base_margin, "group": qid}
        roles |= {"lower": label_lower_bound, "upper": label_upper_bound}
        return self.place_roles(X, roles, None, name, expires_after, replace)

    def place_roles(
        self,
        features: Any,
        roles: Mapping[str, Any],
        display: Display | None = None,
        name: str | None = None,
        expires_after: float | str = "24h",
        replace: bool = False,
    ) -> Dataset:
        source, keep_seconds = open_input(features, roles), seconds("expires_after", expires_after)
        with Call(self.cluster, Recorder(display or usual_display())) as call:
            if name is not None:
                return named.publish(call, source, name, keep_seconds, replaces=replace)
            self._datasets.add(dataset := place_and_keep(call, source))
        return dataset

    def dataset(self, name: str) -> Dataset:
        """The data that any process has placed under this name."""
        with Call(self.cluster) as call:
            return named.fetch(call, name)

    def datasets(self) -> list[DatasetInfo]:
        with Call(self.cluster) as call:
            return named.describe(call)

    def drop_dataset(self, name: str) -> None:
        with Call(self.cluster) as call:
            named.drop(call, name)

    def cross_validate(
        self,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        folds: int = 5,
        stratified: bool = True,
        groups: Any = None,
        **options: Any,
    ) -> CrossValidation:
        """Fit and score each fold, placing the data once. `options` are those of `fit`.

        A classifier's folds are stratified unless told otherwise. Rows with the same value in `groups`
        (in placed data, `qid`) stay in one fold. The estimator's `random_state` seeds the folds.
        """
        from dtrain.estimators import adopt
        from dtrain.job.crossval import cross_validate

        plan = adopt(estimator).plan(X, y, **options, **({} if groups is None else {"qid": groups}))
        return cross_validate(self.cluster, plan, folds, stratified=stratified)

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
        return f"<Trainer: {'closed' if self._closed else self._cluster.address}>"

    def _repr_html_(self) -> str:
        from dtrain.report.page import card

        if self._closed:
            return card("Trainer, closed", {})
        limits = self.limits
        facts = {
            "Cluster": "private, in this process" if self._cluster.embedded else self._cluster.address,
            "Memory": f"{format_bytes(limits.memory)} a worker" if limits.memory else "each worker's own limit",
            "Stall limit": format_time(limits.stall_timeout),
            "Time limit": limits.timeout and format_time(limits.timeout),
        }
        return card("Trainer", facts)

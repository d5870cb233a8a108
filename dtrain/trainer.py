"""The Trainer: a cluster and its limits, on which data is placed, fitted and scored."""

from __future__ import annotations

import dataclasses
import numbers
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from dask.utils import format_bytes, format_time
from distributed import Client, Security

from dtrain.cluster import connect, private
from dtrain.errors import InputError
from dtrain.job import jobs, named
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.driver import drive
from dtrain.job_handle import Job
from dtrain.limits import Limits, seconds
from dtrain.read.source import open_source, roles_of
from dtrain.report.facts import DatasetInfo, Round
from dtrain.report.notebook import usual_display
from dtrain.report.recorder import Display
from dtrain.system import gpu

if TYPE_CHECKING:
    from dtrain.core.checkpoint import Checkpoint
    from dtrain.estimators import Estimator
    from dtrain.job.crossval import CrossValidation
    from dtrain.policy.space import Space
    from dtrain.tuning import Search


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
        self._is_private = client is None and scheduler_file is None
        with ExitStack() as stack:
            if self._is_private:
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
        roles = roles_of(y, sample_weight, base_margin, qid, label_lower_bound, label_upper_bound)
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
        """As `place`, for columns that are given by their roles."""
        source, keep_seconds = open_source(features, roles), seconds("expires_after", expires_after)
        display = display or usual_display()
        if name is not None:
            return drive(
                self.cluster, lambda d: named.publish(d, source, name, keep_seconds, replace), "place", display
            )
        self._datasets.add(dataset := drive(self.cluster, partial(Dataset.place, source=source), "place", display))
        return dataset

    def dataset(self, name: str) -> Dataset:
        """Return the data that any process has placed under this name."""
        return drive(self.cluster, partial(named.fetch, name=name))

    def datasets(self) -> list[DatasetInfo]:
        """List the cluster's named datasets."""
        return drive(self.cluster, named.describe)

    def drop_dataset(self, name: str) -> None:
        """Remove a named dataset. Jobs that are using it go on."""
        drive(self.cluster, partial(named.drop, name=name))

    def jobs(self) -> list[Job]:
        """List everyone's jobs: the last 1,000 that have ended, in that order, and then those that are under way."""
        return [Job(self.cluster, info) for info in jobs.listed(self.cluster)]

    def job(self, id: str) -> Job:
        """Return the job with this id, whoever started it."""
        return Job(self.cluster, jobs.find(self.cluster, id))

    def cross_validate(
        self,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        folds: Any = 5,
        stratified: bool = True,
        groups: Any = None,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        verbose: bool | int | None = True,
        xgb_model: Any = None,
        feature_weights: Any = None,
        on_round: Callable[[Round], object] | None = None,
        retries: int = 0,
        ranks: int | None = None,
        name: str | None = None,
    ) -> CrossValidation:
        """Fit and score each fold, placing the data once. The arguments after `groups` are those of `fit`.

        A classifier's folds are stratified unless told otherwise. Rows with the same value in `groups`
        (in placed data, `qid`) stay in one fold. The estimator's `random_state` seeds the folds.
        In place of a number, `folds` may be a scikit-learn splitter, or pairs of training and test rows' positions.
        """
        from dtrain.estimators import adopt, open_data
        from dtrain.job.boost import Follower
        from dtrain.job.crossval import cross_validate
        from dtrain.job.splits import by_splitter

        spec = adopt(estimator).compile(xgb_model, feature_weights)
        spec = dataclasses.replace(spec, stratified=stratified, retries=retries, ranks=ranks)
        qid = qid if groups is None else groups
        data = open_data(
            spec, X, roles_of(y, sample_weight, base_margin, qid, label_lower_bound, label_upper_bound), "X"
        )
        if not isinstance(folds, numbers.Integral):
            folds = partial(by_splitter, self.cluster, folds, X, y, qid)
        return cross_validate(
            self.cluster, spec, data, folds, Follower(on_round=on_round, verbose=verbose or False, job_name=name)
        )

    def tune(
        self,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        trials: int | None = None,
        budget: float | str | None = None,
        space: Space | None = None,
        study: Any = None,
        eval_set: Sequence[Any] | Dataset | None = None,
        valid_fraction: float = 0.2,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        eval_qid: Sequence[Any] | None = None,
        retries: int = 0,
        ranks: int | None = None,
        name: str | None = None,
    ) -> Search:
        """Search for good parameters with Optuna. The arguments after `valid_fraction` are those of `fit`.

        trials, budget: end after so many trials or so long, whichever comes first. With neither, after 50 trials.
        space: by parameter, a list of choices, (low, high) or (low, high, "log"); or a function of an Optuna trial that
            returns the parameters. By default, six usual ones, less any that the estimator sets.
        study: an Optuna study to use, with its own sampler, pruner and storage.
        eval_set: the last one's last metric is the score. Without any, `valid_fraction` of the rows is held out.
        """
        given = dict(locals()) | dict.fromkeys(["group", "eval_group", "xgb_model", "feature_weights"])
        from dtrain.estimators import adopt
        from dtrain.tuning import tune

        model = adopt(estimator)
        return tune(model.on_device(self.cluster), model, given)

    def fit(
        self,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        eval_set: Sequence[Any] | Dataset | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        eval_qid: Sequence[Any] | None = None,
        group: Any = None,
        eval_group: Any = None,
        verbose: bool | int | None = True,
        xgb_model: Any = None,
        feature_weights: Any = None,
        on_round: Callable[[Round], object] | None = None,
        retries: int = 0,
        ranks: int | None = None,
        name: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: Checkpoint | str | os.PathLike[str] | None = None,
    ) -> Estimator:
        """Fit a dtrain estimator in place, or a copy of an XGBoost one. The arguments are those of its `fit`."""
        arguments = {key: value for key, value in locals().items() if key not in ("self", "estimator")}
        from dtrain.estimators import adopt

        model = adopt(estimator)
        model.__dict__.update(model.bound_to(self.cluster).fit(**arguments).__getstate__())
        return model

    def submit(
        self,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        eval_set: Sequence[Any] | Dataset | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        eval_qid: Sequence[Any] | None = None,
        group: Any = None,
        eval_group: Any = None,
        verbose: bool | int | None = True,
        xgb_model: Any = None,
        feature_weights: Any = None,
        on_round: Callable[[Round], object] | None = None,
        retries: int = 0,
        ranks: int | None = None,
        name: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: Checkpoint | str | os.PathLike[str] | None = None,
    ) -> Job:
        """As `fit`, but return once the rows are placed. A worker then drives the fit, so this process may end.

        The estimator stays as it is: `Job.result`, in any process, returns a fitted copy. `on_round` and `checkpoint`
        would need this process and are refused, and `verbose` has no effect.
        """
        arguments = dict(locals())
        from dtrain.estimators import adopt
        from dtrain.job.boost import Follower
        from dtrain.job.submit import needs_lasting_cluster, submit

        if self._is_private:
            raise needs_lasting_cluster()
        if on_round is not None:
            raise InputError("on_round runs in this process, which a detached fit doesn't need. Use callbacks instead.")
        if checkpoint is not None:
            raise InputError(
                "A detached fit keeps its checkpoint on a worker, not at a path here. "
                "If it fails, the error that `Job.result` raises carries the checkpoint."
            )
        model = adopt(estimator)
        spec, open_inputs = model.compile_fit(arguments)
        cluster = model.on_device(self.cluster)
        return Job(self.cluster, submit(cluster, spec, *open_inputs(), Follower(job_name=name), resume, model.recipe()))

    def predict(
        self,
        model: Any,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> Any:
        """As the model's own `predict`, on this cluster."""
        kind = "margin" if output_margin else "value"
        return self._bound(model).predict_as(kind, X, validate_features, base_margin, iteration_range)

    def predict_proba(
        self,
        model: Any,
        X: Any,
        *,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> Any:
        """As the model's own `predict_proba`, on this cluster."""
        return self._bound(model).predict_as("proba", X, validate_features, base_margin, iteration_range)

    def explain(
        self,
        model: Any,
        X: Any,
        *,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
        as_frame: bool = False,
    ) -> Any:
        """As the model's own `explain`, on this cluster."""
        return self._bound(model).explain(
            X, base_margin=base_margin, iteration_range=iteration_range, as_frame=as_frame
        )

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

"""What to train. Every interface compiles to a FitSpec, which is checked before any data moves."""

from __future__ import annotations

import difflib
import json
import logging
import numbers
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xgboost

from dtrain.core.by_feature import CONSTRAINTS, ColumnMap, muted_features
from dtrain.core.folds import Fold, ListedFold, Split
from dtrain.core.model import Model, task_of
from dtrain.core.schema import Schema, Task
from dtrain.core.wire import pack
from dtrain.errors import InputError, listing
from dtrain.system import gpu

if TYPE_CHECKING:  # it imports Arrow, which a rank can do without
    from dtrain.core.profile import Profile

OLD_XGBOOST = tuple(map(int, xgboost.__version__.split(".")[:2])) < (3, 5)
_IGNORED = {"importance_type", "enable_categorical", "allow_group_split", "validate_parameters"}
_OBJECTIVES: dict[Task, str] = {"classify": "binary:logistic", "regress": "reg:squarederror", "rank": "rank:ndcg"}
# Parameters that XGBoost shows in its configuration only once something uses them.
_VARIANTS: list[dict[str, Any]] = [
    {"booster": "dart", "objective": "binary:logistic"},
    {"booster": "gblinear", "objective": "rank:ndcg"},
    *({"objective": name} for name in ("survival:aft", "reg:tweedie", "reg:pseudohubererror")),
    {"objective": "reg:quantileerror", "quantile_alpha": 0.5},
]


@dataclass(frozen=True)
class Native:
    """What `train` adds to a fit. Its booster is a plain one, and its functions take XGBoost's own matrix."""

    eval_names: Sequence[str]
    objective: Callable[..., Any] | None
    metric: Callable[..., Any] | None
    maximize: bool | None
    feature_names: Sequence[str] | None  # for an input that has none


@dataclass(frozen=True)
class FitSpec:
    task: Task | None  # None: as the label suggests
    params: Mapping[str, Any]  # for XGBoost itself
    rounds: int
    metrics: Sequence[str | Callable[..., Any]]
    objective: Callable[..., Any] | None
    callbacks: Sequence[Any]
    early_stopping_rounds: int | None
    missing: float | None
    feature_types: Sequence[str] | None
    feature_weights: Any
    threads: int | None
    collective: Any  # an xgboost.collective.Config
    base: Model | None
    config: Mapping[str, Any]  # what `xgboost.set_config` has set in the caller's thread
    native: Native | None = None
    pruners: Sequence[Any] = ()  # callbacks that must run in the caller's process, and need no booster
    ranks: int | None = None  # how many workers train, each with a rank of its own; None: as the fit needs
    retries: int = 0
    held_out: tuple[float, float] | None = None  # the part of [0, 1) whose rows are held out as an evaluation set
    split: Split | None = None  # in place of `held_out`: the very rows to train on and to hold out
    stopping_share: float = 0  # the share of the other rows that is kept back to decide early stopping
    stratified: bool = True
    # These three are filled in once the data is known.
    constraints: Mapping[str, str] = field(default_factory=dict)  # from `params`, restated by feature
    weights_by_feature: Any = None
    muted_features: tuple[int, ...] = ()  # no tree may split on them

    @classmethod
    def of(
        cls, task: Task | None, given: Mapping[str, Any], base: Model | None = None, native: Native | None = None
    ) -> FitSpec:
        """Sort an XGBoost estimator's parameters into the booster's own and the rest, and check them."""
        params = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
        metrics = params.pop("eval_metric", [])
        missing, weights = params.pop("missing", np.nan), params.pop("feature_weights", None)
        if not isinstance(missing, numbers.Real):
            raise InputError(f"missing is {missing!r}; it must be a number.")
        threads = _count("n_jobs", params.pop("nthread", params.pop("n_jobs", 0)), least=-1)
        config = xgboost.get_config()
        threads = max(threads, 0) or config["nthread"]
        objective = params.pop("objective") if callable(params.get("objective")) else None
        callbacks = list(params.pop("callbacks", ()))
        # Optuna's callback holds a trial, of which a rank would only get a copy that never reports back.
        pruners = [each for each in callbacks if any(k.__module__.startswith("optuna") for k in type(each).__mro__)]
        if task is None and "objective" in params:
            task = task_of(str(params["objective"]))
        spec = cls(
            task=task,
            rounds=_count("n_estimators", params.pop("n_estimators", 100), least=0),
            metrics=list(metrics) if isinstance(metrics, list | tuple) else [metrics],
            objective=native.objective if native else objective,
            callbacks=[each for each in callbacks if each not in pruners],
            pruners=pruners,
            native=native,
            early_stopping_rounds=_count("early_stopping_rounds", params.pop("early_stopping_rounds", 0), 0) or None,
            missing=None if np.isnan(float(missing)) else float(missing),
            feature_types=params.pop("feature_types", None),
            feature_weights=None if weights is None else np.asarray(weights, np.float32),
            threads=threads if threads > 0 else None,
            collective=params.pop("coll_cfg", None) or xgboost.collective.Config(),
            base=base,
            config={name: value for name, value in config.items() if name != "nthread"},
            params=params,
        )
        spec._check()
        return spec

    def __post_init__(self) -> None:
        _count("retries", self.retries, least=0)
        _count("ranks", 1 if self.ranks is None else self.ranks, least=1)

    def _check(self) -> None:
        params = self.params
        if str(params.get("tree_method")).startswith("gpu_") or {"gpu_id", "predictor"} & params.keys():
            raise InputError(
                'XGBoost no longer has tree_method="gpu_hist", gpu_id or predictor. '
                'Use tree_method="hist" with device="cuda".'
            )
        gpu.wanted(params.get("device"))
        if not all(isinstance(callback, xgboost.callback.TrainingCallback) for callback in self.callbacks):
            raise InputError("Each of callbacks must be an xgboost.callback.TrainingCallback.")
        try:
            pack((self.callbacks, self.metrics, self.objective, self.native))
        except Exception as error:
            raise InputError(f"A callback, metric or objective can't be pickled for the workers: {error}") from None
        trial = {name: value for name, value in params.items() if name not in CONSTRAINTS}
        if str(trial.get("objective")).startswith("multi:") and self.base is None:
            trial["num_class"] = 3
        if self.base is not None:
            trial["base_score"] = None  # XGBoost checks it against the rows, and there are none yet
        trial["eval_metric"] = [metric for metric in self.metrics if not callable(metric)]
        if unknown := params.keys() - {"verbosity", "use_rmm", *CONSTRAINTS, *_known_names(trial, self.base)}:
            known = {name for variant in _VARIANTS for name in _known_names(variant)} | {"n_estimators", "eval_metric"}
            for name in sorted(unknown - known):
                close = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1))
                if self.native is None:
                    raise InputError(f"XGBoost has no parameter {name!r}.{close}")
                logging.getLogger("dtrain").warning("XGBoost has no parameter %r, and ignores it.%s", name, close)

    @property
    def has_custom_metric(self) -> bool:
        return any(map(callable, self.metrics)) or bool(self.native and self.native.metric)

    def eval_name(self, number: int) -> str:
        return self.native.eval_names[number] if self.native else f"validation_{number}"

    @property
    def max_bin(self) -> int:
        return int(self.params.get("max_bin", 256))

    @property
    def seed(self) -> int:
        return int(self.params.get("random_state", self.params.get("seed", 0)))

    @property
    def on_gpu(self) -> bool:
        return gpu.wanted(self.params.get("device"))

    def _setting(self, name: str) -> Any:
        """Return the "objective" or "booster" parameter, falling back on the model that is trained further."""
        return self.params.get(name) or (self.base and self.base.kinds[name])

    @property
    def binned(self) -> bool:
        hist = self.params.get("tree_method", "hist") in ("hist", "auto")
        if "updater" in self.params:
            hist = self.params["updater"] == "grow_quantile_histmaker"
        return hist and not self.is_linear

    @property
    def resumes_exactly(self) -> bool:
        """Whether a checkpoint goes on to the undisturbed model. Before XGBoost 3.5 it lacks the random state."""
        samples = any(name.startswith(("subsample", "colsample")) and float(v) < 1 for name, v in self.params.items())
        is_random = samples or self.task == "rank" or self._setting("booster") in ("dart", "gblinear")
        return not (OLD_XGBOOST and is_random)

    @property
    def is_linear(self) -> bool:
        return bool(self._setting("booster") == "gblinear")

    def single_rank_reason(self, roles: Collection[str] = ()) -> str | None:
        """Return the setting or column, if any, with which several ranks would give a wrong model or none."""
        objectives = ["survival:cox", *(["reg:absoluteerror", "reg:quantileerror"] if OLD_XGBOOST else [])]
        objective = self._setting("objective")
        reasons = {
            f"objective={objective}": objective in objectives,
            "booster=gblinear": self.is_linear,
            "tree_method=exact": self.params.get("tree_method") == "exact",
            "updater=grow_colmaker": "grow_colmaker" in str(self.params.get("updater")),
            # Each rank would estimate the position bias, and scale the weights, from its own queries alone.
            "lambdarank_unbiased": str(self.params.get("lambdarank_unbiased")).lower() in ("true", "1"),
            "ranking without qid": str(objective).startswith("rank:") and self.task != "rank",
            "a ranker's query weights": str(objective).startswith("rank:") and "weight" in roles,
            **{f"eval_metric={m}": str(m).startswith(("cox-", "ams@")) for m in self.metrics},
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def check_roles(self, roles: Sequence[str], what: str) -> None:
        """Refuse data that lacks the columns that this kind of fit needs."""
        if self.params.get("objective") == "survival:aft":
            if not {"lower", "upper"} <= set(roles):
                raise InputError(
                    f"survival:aft needs both bounds for {what}: label_lower_bound and label_upper_bound "
                    "(--lower-bound and --upper-bound)."
                )
        elif "label" not in roles:
            raise InputError(f"There is no label for {what}. Pass y (--label).")
        if self.task == "rank" and "group" not in roles:
            raise InputError(f"A ranker needs the query of each row of {what}. Pass qid (--group).")

    def folds(self, profile: Profile, schema: Schema) -> tuple[Fold | None, list[Fold]]:
        """Return the rows to train on, and the held-out rows followed by any that decide early stopping."""
        if self.split is not None:
            held_rows = filter(None, (self.split.test, self.split.stopping))
            return ListedFold.of(self.split.train), [ListedFold.of(rows) for rows in held_rows]
        if self.held_out is None:
            return None, []
        groups = profile.few_groups()
        held = Fold(*self.held_out, True, self.stratified and schema.task == "classify", abs(self.seed), groups)
        if not self.stopping_share:
            return replace(held, held_out=False), [held]
        least = 1.001 / (len(groups) or profile.rows / max(len(schema.classes), 1))  # one group, or a row of a class
        end = held.high + max(self.stopping_share * (1 - held.high + held.low), least)
        return replace(held, high=end, held_out=False), [held, replace(held, low=held.high, high=end)]

    def settings(self) -> dict[str, Any]:
        """Return the settings that must be unchanged for a fit to resume from a checkpoint."""
        settings = {name: value for name, value in self.params.items() if name != "verbosity"}
        settings |= {
            "eval_metric": self.metrics,
            "early_stopping_rounds": self.early_stopping_rounds,
            "callbacks": self.callbacks,
            "feature_weights": self.feature_weights,
            "xgb_model": self.base and self.base.booster.num_boosted_rounds(),
        }
        return settings | ({} if self.objective is None else {"objective": self.objective})

    def for_data(self, profile: Profile) -> tuple[FitSpec, Schema]:
        """Complete the parameters, now that the data is known."""
        task = self.task or profile.natural_task()
        profile.check_labels(task)
        if self.base is None:
            schema = profile.schema(task, self.missing, self.feature_types)
            schema = _plain(schema, profile, self.native.feature_names) if self.native else schema
        else:
            schema = self.base.with_missing(self.missing).schema
            schema = replace(schema, file=schema.file.filled_from(profile.file))
            if schema.task != task:
                raise InputError(f"xgb_model was trained to {schema.task}, but this fit is to {task}.")
            profile.check_against(schema, "the data")
        params = {"objective": _OBJECTIVES[task] if self.objective else self._setting("objective"), **self.params}
        params["objective"] = params["objective"] or _OBJECTIVES[task]
        if task == "classify":
            params.pop("num_class", None)
            if len(schema.classes) > 2 and params["objective"] != "multi:softmax":
                params["objective"] = "multi:softprob"
            if params["objective"].startswith("multi:"):
                params["num_class"] = len(schema.classes)
        offered = schema.columns if self.native and profile.names is None else profile.offered
        return replace(self, task=task, params=params)._by_feature(schema, offered), schema

    def _by_feature(self, schema: Schema, offered: Sequence[str]) -> FitSpec:
        """Restate the parameters that speak of the caller's columns for the booster's features."""
        inherited = self.base.monotone_constraints if self.base else "()"
        if self.feature_weights is None and not self.params.keys() & set(CONSTRAINTS):
            return replace(self, muted_features=muted_features(schema, inherited))
        columns = ColumnMap(schema, offered)
        constraints = columns.constraints(self.params)
        return replace(
            self,
            constraints=constraints,
            weights_by_feature=None if self.feature_weights is None else columns.weights(self.feature_weights),
            muted_features=muted_features(schema, constraints.get("monotone_constraints", inherited)),
        )


def _plain(schema: Schema, profile: Profile, names: Sequence[str] | None) -> Schema:
    """Return the schema of a booster that XGBoost can apply to the caller's columns as they are."""
    text = [name for name, words in profile.text.items() if not words.declared]
    if unusable := sorted({*schema.dates, *schema.left_out, *text}):
        raise InputError(
            f"Column {listing(unusable)} holds text or dates, which a plain booster can't take. "
            "Convert it to a category or to numbers, or use one of the estimators, which do that themselves."
        )
    if names is None or list(names) == list(schema.columns):
        return schema
    if schema.named or len(set(names)) != len(schema.columns) or len(names) != len(schema.columns):
        raise InputError(f"feature_names must be {len(schema.columns):,} different names, one for each column.")
    coded = [name for name, column in zip(names, schema.columns, strict=True) if column in schema.coded]
    return replace(schema, columns=list(names), named=True, coded=coded)


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; it must be a whole number, {least} or more.")
    return int(value)


def _known_names(params: Mapping[str, Any], base: Model | None = None) -> set[str]:
    """Have XGBoost check parameters, on top of `base` or on a made-up row. Returns the names that it then knows."""
    quiet = {"device": "cpu", "nthread": 1, "validate_parameters": False, "verbosity": 0}
    try:
        with xgboost.config_context(verbosity=0):
            rows = [] if base else [xgboost.DMatrix(np.zeros((1, 1)), [0], nthread=1)]
            booster = xgboost.Booster({**params, **quiet}, rows, base.booster if base else None)
            config = json.loads(booster.save_config())
    except (ValueError, TypeError, AttributeError) as error:
        reason = re.sub(r"^\[[\d:]+\] \S+: ", "", str(error).split("\nStack trace:")[0]).strip().split("\n")[0]
        raise InputError(f"XGBoost refuses the parameters: {reason}") from None

    def leaves(node: Any) -> set[str]:
        if isinstance(node, list):
            return set().union(*map(leaves, node))
        if not isinstance(node, dict):
            return set()
        return {name for name, value in node.items() if isinstance(value, str)} | leaves(list(node.values()))

    return leaves(config) - {"name"} | {"objective"}

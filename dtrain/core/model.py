"""A booster together with its schema: scoring, saving and loading. The client uses it too."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from dtrain.core import prepare
from dtrain.core.batch import Array, Batch, Matrix, is_sparse
from dtrain.core.output import Output, Scores
from dtrain.core.schema import Categories, Schema, Task, positional_names
from dtrain.errors import InputError
from dtrain.system import gpu
from dtrain.system.atomic import replacing

_ATTRIBUTE = "dtrain"
_LEADING_FEATURES = 30
_ESTIMATOR_TYPES = {"classify": "classifier", "regress": "regressor", "rank": "ranker"}


@dataclass(frozen=True)
class Model:
    booster: xgboost.Booster
    schema: Schema
    on_gpu: bool = False  # True only in a rank

    @classmethod
    def trained(cls, booster: xgboost.Booster, schema: Schema) -> Model:
        booster.set_attr(**{_ATTRIBUTE: schema.to_json()})
        return cls(booster, schema)

    @classmethod
    def of(cls, booster: xgboost.Booster, task: Task | None = None) -> Model:
        """Wrap any booster. If dtrain didn't train it, build the schema from what XGBoost knows."""
        if (text := booster.attr(_ATTRIBUTE)) is not None:
            return cls(booster, Schema.from_json(text))
        learner = json.loads(booster.save_config())["learner"]
        task = task or task_of(learner["objective"]["name"])
        columns = booster.feature_names or positional_names(booster.num_features())
        is_linear = learner["gradient_booster"]["name"] == "gblinear"  # which raises if asked for categories
        known = None if is_linear else booster.get_categories(export_to_arrow=True)
        categories = {
            name: Categories(names.cast("string").to_pylist(), str(names.type).replace("string", "str"))
            for name, (_, names) in zip(
                columns, () if known is None or known.empty() else known.to_arrow(), strict=False
            )
            if names is not None and len(names)
        }
        types = dict(zip(columns, booster.feature_types or (), strict=False))
        coded = [name for name, kind in types.items() if kind == "c" and name not in categories]
        schema = Schema(task, columns, booster.feature_names is not None, categories, coded)
        if task == "classify":
            sizes = learner["learner_model_param"]
            classes = list(range(max(int(sizes["num_class"]), 2)))
            schema = replace(schema, classes=classes, multilabel=int(sizes["num_target"]) > 1)
        return cls(booster, schema)

    @classmethod
    def load(cls, source: str | os.PathLike[str] | bytearray, task: Task | None = None) -> Model:
        name = "The buffer" if isinstance(source, bytearray) else os.fspath(source)
        try:
            raw = source if isinstance(source, bytearray) else bytearray(Path(source).expanduser().read_bytes())
            if not raw.startswith(b"{"):
                raise ValueError
            booster = xgboost.Booster(model_file=raw)
        except OSError as error:
            raise InputError(f"Can't read the model {name}: {error.strerror}.") from None
        except ValueError:
            raise InputError(f"{name} isn't a whole XGBoost model in JSON or UBJSON.") from None
        return cls.of(booster, task)

    def for_task(self, task: Task) -> Model:
        """Return this model as XGBoost's own functions see it, which know nothing of classes."""
        return replace(self, schema=replace(self.schema, task=task, classes=(), multilabel=False))

    def plain_booster(self, base: Model | None) -> xgboost.Booster:
        """Take the schema out of the booster, unless the model that it was trained on from had one."""
        self.booster.set_attr(**{_ATTRIBUTE: base.booster.attr(_ATTRIBUTE) if base else None})
        return self.booster

    def with_missing(self, missing: float | None) -> Model:
        """Return this model with `missing` as its missing value. None and NaN keep the model's own."""
        if missing is None or np.isnan(missing) or missing == self.schema.missing:
            return self
        return replace(self, schema=replace(self.schema, missing=float(missing)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an ordinary XGBoost model, cut at the best round, since `Booster.predict` uses every round."""
        booster = self.booster
        if (best := self.best_rounds) < booster.num_boosted_rounds():
            booster = _first_rounds(booster, best)
        meta = json.dumps({"_estimator_type": _ESTIMATOR_TYPES[self.schema.task]})
        booster.set_attr(scikit_learn=meta)
        try:
            raw = booster.save_raw("json" if Path(path).suffix.lower() == ".json" else "ubj")
        finally:
            booster.set_attr(scikit_learn=None)
        with replacing(path) as draft:
            draft.write_bytes(raw)

    @property
    def best_rounds(self) -> int:
        best = self.booster.attr("best_iteration")
        return self.booster.num_boosted_rounds() if best is None or self._is_linear else int(best) + 1

    @cached_property
    def _learner(self) -> Any:
        return json.loads(self.booster.save_config())["learner"]

    @property
    def kinds(self) -> dict[str, str]:
        """The parameters "objective" and "booster", which are the two that a model file holds."""
        return {"objective": self._learner["objective"]["name"], "booster": self._learner["gradient_booster"]["name"]}

    @property
    def monotone_constraints(self) -> str:
        trees = self._learner["gradient_booster"]
        return str(trees.get("gbtree", trees).get("tree_train_param", {}).get("monotone_constraints", "()"))

    @property
    def _is_linear(self) -> bool:
        return self.kinds["booster"] == "gblinear"

    def count_trees(self) -> int:
        """Return about how many trees a row goes through: one for each round and class."""
        return self.booster.num_boosted_rounds() * max(int(self._learner["learner_model_param"]["num_class"]), 1)

    def importance(self) -> dict[str, float]:
        """Return the leading features' shares of the gain of all splits."""
        gains = {} if self._is_linear else self.booster.get_score(importance_type="total_gain")
        if not (total := float(np.sum([*gains.values()]))):
            return {}
        features = self.schema.features
        names = dict(zip(self.schema.xgboost_names or positional_names(len(features)), features, strict=True))
        return {names[name]: gain / total for name, gain in Counter(gains).most_common(_LEADING_FEATURES)}

    def check(self, output: Output) -> None:
        if output.kind == "proba" and self.schema.task != "classify":
            raise InputError("Only a classifier gives probabilities.")
        rounds = self.booster.num_boosted_rounds()
        if output.rounds and not 0 <= output.rounds[0] <= (output.rounds[1] or rounds) <= rounds:
            raise InputError(f"iteration_range is {output.rounds}, but the model has {rounds} rounds.")

    def scores(self, batch: Batch, outputs: Sequence[Output]) -> list[Scores]:
        unseen: Counter[str] = Counter()
        x = prepare.features(batch, self.schema, unseen)
        return [Scores(self._score(x, batch.roles.get("margin"), output), unseen) for output in outputs]

    def _score(self, x: Matrix, margin: Any, output: Output) -> Array:
        schema, kind = self.schema, output.kind
        first, last = output.rounds or (0, 0)
        options: dict[str, Any] = {"validate_features": False, "strict_shape": output.strict_shape}
        if not self._is_linear:
            options["iteration_range"] = (first, last or self.best_rounds)
        classify = schema.task == "classify" and kind in ("value", "proba")
        raw = kind == "margin" or (classify and self.kinds["objective"] in ("multi:softmax", "binary:logitraw"))
        scores: Array
        if kind in ("leaf", "shap", "interactions") or self._is_linear:
            matrix = xgboost.DMatrix(x, base_margin=margin, feature_types=schema.xgboost_types, enable_categorical=True)
            options |= {"output_margin": raw, "pred_leaf": kind == "leaf", "pred_contribs": kind == "shap"}
            options |= {"pred_interactions": kind == "interactions", "approx_contribs": output.approximate}
            scores = self.booster.predict(matrix, **options)
        else:
            options["predict_type"] = "margin" if raw else "value"
            if self.on_gpu and not is_sparse(x):
                x, margin = gpu.to_device(x), None if margin is None else gpu.to_device(margin)
            scores = gpu.on_host(self.booster.inplace_predict(x, base_margin=margin, **options))
        if not classify:
            return scores
        if raw:
            scores = probabilities(scores, multiclass=self.kinds["objective"] == "multi:softmax")
        if kind == "value":
            return self.decide(scores)
        return np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores

    def decide(self, proba: Array) -> Array:
        """Return the position of each row's predicted class."""
        chosen = proba > 0.5 if proba.ndim == 1 or self.schema.multilabel else proba.argmax(axis=1)
        return chosen.astype(np.int32)

    def blank(self, output: Output) -> Array:
        """Return an empty array with the type and shape of this output's scores."""
        x = np.full((2, len(self.schema.features)), np.nan, np.float32)
        return self._score(x, None, output)[:0]


def _first_rounds(whole: xgboost.Booster, rounds: int) -> xgboost.Booster:
    part = whole[:rounds]
    part.set_attr(**whole.attributes())
    if part.get_categories().empty() and not whole.get_categories().empty():
        # XGBoost 3.2 drops the names of categories, and would then take a frame's own codes for the model's.
        saved = [json.loads(booster.save_raw("json")) for booster in (part, whole)]
        boosters = [each["learner"]["gradient_booster"] for each in saved]
        part_trees, whole_trees = (each.get("gbtree", each)["model"] for each in boosters)
        part_trees["cats"] = whole_trees["cats"]
        part.load_model(bytearray(json.dumps(saved[0]).encode()))
    return part


def task_of(objective: str) -> Task:
    tasks: dict[str, Task] = {"binary": "classify", "multi": "classify", "rank": "rank"}
    return tasks.get(objective.split(":")[0], "regress")


def probabilities(margins: Array, *, multiclass: bool) -> Array:
    from scipy import special

    proba: Array = special.softmax(margins, axis=1) if multiclass else special.expit(margins)
    return proba

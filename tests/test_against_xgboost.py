"""Random fits, each compared with plain XGBoost's. DTRAIN_ORACLE_CASES is a number of seeds, or FIRST:END.

Features have few distinct values, so both use the same bins and must grow the same trees.
"""

import gc
import os
import pickle
import random
from dataclasses import dataclass

import cloudpickle
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import xgboost
from scipy import sparse

import dtrain
from dtrain.core.spec import OLD_XGBOOST

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS_FOR_RANKS = {1: 900, 2: 21_000, 3: 38_000}
BINARY_METRICS = ["logloss", "auc", "aucpr", "error", "error@0.7", "rmse"]
RANKING_METRICS = ["ndcg@5", "ndcg@3-", "map@5", "pre@2", "auc"]
# Each objective's estimator, kind of label and metrics.
OBJECTIVES = {
    "binary:logistic": ("Classifier", "binary", BINARY_METRICS),
    "binary:logitraw": ("Classifier", "binary", ["auc", "aucpr"]),
    "multi:softprob": ("Classifier", "classes", ["mlogloss", "merror", "auc", "aucpr"]),
    "multi:softmax": ("Classifier", "classes", ["mlogloss", "merror"]),
    "multilabel": ("Classifier", "flags", ["logloss", "error"]),
    "reg:squarederror": ("Regressor", "real", ["rmse", "mae", "mphe"]),
    "targets": ("Regressor", "reals", ["rmse", "mae"]),
    "custom": ("Regressor", "real", ["rmse", "mae"]),
    "reg:pseudohubererror": ("Regressor", "real", ["mphe", "rmse"]),
    "reg:absoluteerror": ("Regressor", "real", ["mae", "rmse"]),
    "reg:quantileerror": ("Regressor", "real", ["quantile"]),
    "reg:logistic": ("Regressor", "share", ["auc", "aucpr", "logloss", "rmse"]),
    "reg:squaredlogerror": ("Regressor", "positive", ["rmsle", "mape"]),
    "count:poisson": ("Regressor", "count", ["poisson-nloglik", "rmse"]),
    "reg:gamma": ("Regressor", "positive", ["gamma-nloglik", "gamma-deviance", "mape"]),
    "reg:tweedie": ("Regressor", "count", ["tweedie-nloglik@1.3", "mae"]),
    "survival:cox": ("Regressor", "real", ["cox-nloglik"]),
    "rank:ndcg": ("Ranker", "binary", RANKING_METRICS),
    "rank:pairwise": ("Ranker", "binary", RANKING_METRICS),
    "rank:map": ("Ranker", "binary", RANKING_METRICS),
}
PARAMETERS = [
    {"learning_rate": 0.7},
    {"reg_alpha": 0.5, "reg_lambda": 3},
    {"gamma": 0.05},
    {"max_delta_step": 0.4},
    {"max_bin": 64},
    {"base_score": 0.4},
    {"missing": 2.0},
    {"grow_policy": "lossguide", "max_leaves": 5},
    {"num_parallel_tree": 2},
    {"max_cat_to_onehot": 1},
    {"monotone_constraints": (1, 0, -1)},
    {"interaction_constraints": "[[0, 1], [2]]"},
    {"callbacks": [xgboost.callback.LearningRateScheduler([0.5, 0.2, 0.4, 0.1, 0.3, 0.2])]},
]
# These draw random numbers, or bin in XGBoost's own way, so they equal plain XGBoost only on one rank.
ONE_RANK_PARAMETERS = [
    {"subsample": 0.7, "random_state": 3},
    {"colsample_bytree": 0.7, "random_state": 4},
    {"tree_method": "approx"},
    {"booster": "dart", "rate_drop": 0.3},
]
FRAME_KINDS = ["pandas", "arrow", "polars", "parquet", "csv", "placed", "from_pandas", "persisted", "worker files"]
ARRAY_KINDS = ["numpy", "sparse", "dask array"]


def squared(truth, scores, sample_weight=None):
    weight = np.ones(len(truth)) if sample_weight is None else sample_weight
    return (scores - truth) * weight, weight


def spread(truth, scores, sample_weight=None):
    return float(np.mean(np.square(scores, dtype=float))) + (0 if sample_weight is None else sample_weight.mean())


@dataclass
class Case:
    objective: str
    ranks: int
    kind: str
    partitions: int
    columns: list
    roles: list
    eval_sets: int
    params: dict
    afterwards: str


def draw_case(seed):
    draw = random.Random(seed)
    objective, ranks = draw.choice(list(OBJECTIVES)), draw.choice([1, 1, 2, 3])
    _, label, metrics = OBJECTIVES[objective]
    several = label in ("flags", "reals")
    kind = draw.choice(["pandas", "placed", "numpy"] if several else FRAME_KINDS + ARRAY_KINDS)
    columns = ["gaps", "integer", "flag"] + ["category", "text"] * (kind in FRAME_KINDS)
    columns += ["numbered"] * (
        kind in FRAME_KINDS and kind not in ("polars", "csv")
    )  # whose categories can only be text
    params = {"n_estimators": draw.randint(1, 6), "max_depth": draw.randint(1, 3), "objective": objective}
    params["min_child_weight"] = 3  # tiny leaves make splits of equal gain, between which rounding decides
    for chosen in draw.sample(PARAMETERS + ONE_RANK_PARAMETERS * (ranks == 1), draw.randint(0, 3)):
        params |= chosen
    params |= {
        "multilabel": {"objective": "binary:logistic"},
        "targets": {"objective": "reg:squarederror"},
        "custom": {"objective": squared},
        "reg:quantileerror": {"quantile_alpha": draw.choice([0.3, [0.2, 0.8]])},
        "binary:logistic": {"scale_pos_weight": draw.choice([1, 2.5])},
        "rank:ndcg": {"lambdarank_unbiased": draw.random() < 0.2},
    }.get(objective, {})
    columns = draw.sample(columns, draw.randint(0, len(columns)))
    if {"category", "text", "numbered"} & set(columns):
        params.pop("missing", None)  # plain XGBoost would take the third category for missing
    roles = [role for role in ("weight", "margin") if draw.random() < 0.35]
    if (
        "quantile_alpha" in params
        or label in ("classes", "flags", "reals")
        or kind in ("parquet", "csv", "worker files")
    ):
        roles = [role for role in roles if role != "margin"]
    if eval_sets := draw.choice([0, 1, 1, 2]):
        chosen = draw.sample(metrics, draw.randint(objective in ("custom", "reg:tweedie"), len(metrics)))
        # Plain XGBoost 3.2 leaves a ranker's weights out of a custom metric, and takes no list of that alone.
        custom = draw.random() < 0.2 and not several and not (OLD_XGBOOST and "weight" in roles and "rank" in objective)
        params["eval_metric"] = chosen + [spread] * custom if chosen else spread if custom else None
        params["early_stopping_rounds"] = draw.choice([None, 1, 2])
    afterwards = draw.choice(["save", "pickle", "clone", "continue", "load and continue"])
    if OLD_XGBOOST and label in ("classes", "flags", "reals") and "continue" in afterwards:
        params.pop("base_score", None)  # plain XGBoost 3.2 then refuses one value for several outputs
    if OLD_XGBOOST and params.keys() & {"subsample", "colsample_bytree", "rate_drop"} and "continue" in afterwards:
        afterwards = "clone"  # plain XGBoost 3.2 trains further from whatever state its generator is in
    return Case(objective, ranks, kind, draw.randint(1, 7), columns, roles, eval_sets, params, afterwards)


def draw_rows(case, rows, rng):
    """A frame of features, and `fit`'s arguments for its roles."""
    steps = rng.integers(0, 9, (9, rows))
    columns = {
        "gaps": np.where(rng.random(rows) < 0.3, np.nan, steps[3] / 8),
        "integer": steps[4] - 4,
        "flag": steps[5] > 5,
        "category": pd.Categorical.from_codes(steps[6] % 7 - 1, list("utsrqp")),
        "text": pd.Series(np.array(["one", "three", "two"])[steps[7] % 3]),
        "numbered": pd.Categorical.from_codes(steps[8] % 3, [10, 20, 30]),
    }
    X = pd.DataFrame({"a": steps[0] * 0.5, "b": steps[1] * -1e3, "c": steps[2] * 1.0})
    X = X.assign(**{name: columns[name] for name in case.columns})
    signal = np.linspace(0.2, -0.15, 9) @ (steps - 4) + steps[6] % 2 + rng.normal(size=rows)
    other = signal + rng.normal(size=rows)
    estimator, label, _ = OBJECTIVES[case.objective]
    y = {
        "binary": (signal > 0.5) * 1,
        "classes": np.digitize(signal, [0, 1]),
        "flags": (np.column_stack([signal, other]) > 0) * 1,
        "real": signal,
        "reals": np.column_stack([signal, other]),
        "share": 1 / (1 + np.exp(-signal)),
        "positive": np.exp(signal / 3),
        "count": rng.poisson(np.exp(signal / 3)),
    }[label]
    roles = {"y": y}
    if estimator == "Ranker":
        roles["qid"] = np.arange(rows) // 10
    if "weight" in case.roles:
        roles["sample_weight"] = rng.uniform(0.1, 3, rows).astype("f4")[roles.get("qid", slice(None))]
    if "margin" in case.roles:
        roles["base_margin"] = rng.normal(0, 0.1, rows).astype("f4")
    return X, roles


def for_plain(case, X):
    if case.kind in FRAME_KINDS:
        return X.astype({"text": "category"}) if "text" in X else X
    values = X.to_numpy(float)
    return sparse.csr_matrix(values) if case.kind == "sparse" else values


def for_dtrain(case, X, roles, trainer, folder):
    """The rows as the case's kind of input, and their roles."""
    frame, by_name = X.assign(**roles) if roles["y"].ndim == 1 else None, {role: role for role in roles}
    match case.kind:
        case "pandas":
            return X, roles
        case "arrow":
            return pa.table(X), roles
        case "polars":
            return pl.from_pandas(X), roles
        case "placed":
            return trainer.place(X, **roles), {}
        case "from_pandas" | "persisted":
            whole = dd.from_pandas(frame, npartitions=case.partitions)
            whole = trainer.client.persist(whole) if case.kind == "persisted" else whole
            return whole[list(X)], {role: whole[role] for role in roles}
        case "dask array":
            arrays = {"X": for_plain(case, X), **roles}
            chunks = len(X) // case.partitions + 1
            arrays = {name: trainer.client.persist(da.from_array(a, chunks)) for name, a in arrays.items()}
            return arrays.pop("X"), arrays
        case "numpy" | "sparse":
            return for_plain(case, X), roles
    folder.mkdir()
    for number, rows in enumerate(np.array_split(frame.index, case.partitions)):
        part = frame.loc[rows].reset_index(drop=True)
        part.to_csv(folder / f"{number}.csv", index=False) if case.kind == "csv" else part.to_parquet(
            folder / f"{number}"
        )
    numbered = ["numbered"] * ("numbered" in X)
    return dtrain.Files(folder, categorical=numbered, on_workers=case.kind == "worker files"), by_name


def arguments(train, evals):
    """The arguments of `fit`, from pairs of features and roles."""
    X, roles = train
    lists = {"sample_weight": "sample_weight_eval_set", "base_margin": "base_margin_eval_set", "qid": "eval_qid"}
    found = {"X": X, **roles, "verbose": False}
    if evals:
        found["eval_set"] = [(X, own["y"]) if own else X for X, own in evals]
        found |= {name: [own[role] for _, own in evals] for role, name in lists.items() if role in roles}
    return found


def by_query(roles):
    """Plain XGBoost takes a ranker's weights one for each query."""
    weighted = "qid" in roles and "sample_weight" in roles
    return roles | {"sample_weight": roles["sample_weight"][::10]} if weighted else roles


def assert_same_scores(ours, plain, X, plain_X):
    np.testing.assert_allclose(
        ours.predict(X, output_margin=True), plain.predict(plain_X, output_margin=True), rtol=1e-4, atol=1e-4
    )
    if plain.objective != "binary:logitraw":  # for which plain XGBoost cuts the margin, not the probability, at a half
        assert np.isclose(ours.predict(X), plain.predict(plain_X), rtol=1e-4, atol=1e-4).mean() > 0.99


def assert_same_history(ours, plain):
    expected = getattr(plain, "evals_result_", None) or {}
    assert {name: list(logs) for name, logs in ours.evals_result_.items()} == {
        name: list(logs) for name, logs in expected.items()
    }
    for name, logs in expected.items():
        for metric, log in logs.items():
            assert ours.evals_result_[name][metric] == pytest.approx(log, rel=1e-4, abs=1e-5), (name, metric)
    assert getattr(ours, "best_iteration", None) == getattr(plain, "best_iteration", None)


@pytest.fixture(scope="module")
def trainer(shared_rig):
    shared_rig.heal()
    with shared_rig.trainer() as trainer:
        yield trainer
    gc.collect()  # Dask's collections are parts of cycles, and hold their futures
    shared_rig.assert_clean()


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("DTRAIN_ORACLE_CASES", "40").split(":"))))
def test_fit_equals_plain_xgboosts(trainer, tmp_path, seed):
    print(case := draw_case(seed))
    rng, estimator = np.random.default_rng(seed), OBJECTIVES[case.objective][0]
    sizes = [ROWS_FOR_RANKS[case.ranks], *rng.choice([300, ROWS_FOR_RANKS[case.ranks]], case.eval_sets)]
    sets = [draw_rows(case, rows, rng) for rows in sizes]
    ours_sets = [for_dtrain(case, *each, trainer, tmp_path / str(number)) for number, each in enumerate(sets)]
    plain_sets = [(for_plain(case, X), by_query(roles)) for X, roles in sets]
    ours_given, plain_given = (arguments(each[0], each[1:]) for each in (ours_sets, plain_sets))
    ours_given |= {"ranks": None} if case.ranks == 1 else {}
    new_ours = lambda: getattr(dtrain, f"DaskXGB{estimator}")(**case.params)  # noqa: E731
    new_plain = lambda: getattr(xgboost, f"XGB{estimator}")(**case.params, enable_categorical=True, n_jobs=1)  # noqa: E731
    fresh = draw_rows(case, 300, rng)[0]
    probe = fresh if case.kind in FRAME_KINDS else for_plain(case, fresh), for_plain(case, fresh)

    ours, plain = trainer.fit(new_ours(), **ours_given), new_plain().fit(**plain_given)
    assert len(ours.report_.workers) >= case.ranks or "on one rank" in " ".join(ours.report_.notes)
    assert_same_scores(ours, plain, *probe)
    assert_same_history(ours, plain)

    ours.save_model(ours_file := tmp_path / "ours.json")
    plain.save_model(plain_file := tmp_path / "plain.json")
    match case.afterwards:
        case "save":
            for file in (ours_file, plain_file):
                (loaded := new_ours()).load_model(file)
                assert_same_scores(loaded, plain, *probe)
            (loaded := new_plain()).load_model(ours_file)
            assert_same_scores(ours, loaded, *probe)
            return
        case "pickle":
            ours = pickle.loads(cloudpickle.dumps(ours))
        case "clone":
            ours = trainer.fit(sklearn.clone(ours), **ours_given)
        case "continue":
            ours = trainer.fit(new_ours(), **ours_given, xgb_model=ours)
            plain = new_plain().fit(**plain_given, xgb_model=plain)
        case "load and continue":
            ours, plain = new_ours(), new_plain()
            if not callable(case.params["objective"]):
                for model in (ours, plain):
                    model.set_params(objective=type(model)().objective).load_model(plain_file)
            trainer.fit(ours, **ours_given, xgb_model=str(plain_file))
            plain.fit(**plain_given, xgb_model=str(plain_file))
    assert_same_scores(ours, plain, *probe)
    assert_same_history(ours, plain)


def test_metric_goes_by_xgboosts_name_and_has_one_value_a_round(trainer):
    """Plain XGBoost at times logs a metric that it respells more than once a round."""
    X = np.random.default_rng(0).random((300, 2)).round(1)
    given = {"X": X, "y": X[:, 0] > 0.5, "eval_set": [(X, X[:, 1] > 0.5)], "verbose": False}
    ours = trainer.fit(dtrain.DaskXGBClassifier(n_estimators=3, eval_metric=["error@0.70", "auc"]), **given)
    assert_same_history(ours, xgboost.XGBClassifier(n_estimators=3, eval_metric=["error@0.7", "auc"]).fit(**given))

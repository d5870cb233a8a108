"""`train`, its matrices and `predict`, against plain XGBoost and `xgboost.dask`."""

import asyncio
import gc
import pickle

import cloudpickle
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import optuna
import pandas as pd
import pytest
import xgboost
import xgboost.dask
from harness import table
from optuna_integration import XGBoostPruningCallback
from scipy import sparse

import dtrain as dxgb

X, y = table()
X = X.assign(a=X.a.mask(X.index % 9 == 0), city=pd.Categorical.from_codes(X.index % 3, ["r", "p", "q"]))
CLASSES, NUMBERS = y + (X.d > 1), X.drop(columns="city").to_numpy()
WEIGHT = (X.index.to_numpy() % 4 + 1) / 2
OTHER = slice(None, None, -2)


@pytest.fixture
def client(rig):
    yield rig.client
    gc.collect()


def chunked(values):
    return (
        dd.from_pandas(values, npartitions=5, sort=False)
        if hasattr(values, "iloc")
        else da.from_array(values, (7000, -1)[: values.ndim])
    )


def plain(features, label=None, **fields):
    return xgboost.DMatrix(features, label, enable_categorical=True, **fields)


def named(client, names):
    return dxgb.DaskDMatrix(client, NUMBERS[:9], y[:9], feature_names=list(names))


def squared(scores, matrix):
    return scores - matrix.get_label(), np.ones(len(scores))


def worst(scores, matrix):
    errors = np.abs(scores - matrix.get_label())
    return [("worst", errors.max()), ("median", np.median(errors * matrix.get_weight()))]


SURVIVAL = {"label_lower_bound": y + 1.0, "label_upper_bound": (y + 2.0).mask(X.b > 1, np.inf)}
FITS = {
    "binary": ({"objective": "binary:logistic", "eta": 0.5, "eval_metric": ["auc", "error"]}, {"label": y}, {}),
    "soft labels": ({"objective": "binary:logistic"}, {"label": y * 0.6 + 0.1, "base_margin": X.b}, {}),
    "absent class": ({"objective": "multi:softmax", "num_class": 5}, {"label": CLASSES * 2}, {}),
    "pairs": ([("max_depth", 2), ("eval_metric", "mae"), ("eval_metric", "rmse")], {"label": y}, {}),
    "own functions": ({}, {"label": y, "weight": WEIGHT}, {"obj": squared, "custom_metric": worst}),
    "maximize": ({}, {"label": y}, {"maximize": True, "early_stopping_rounds": 1}),
    "survival": ({"objective": "survival:aft"}, SURVIVAL, {}),
    "ranking": (
        {"objective": "rank:pairwise", "lambdarank_pair_method": "topk"},
        {"label": y, "qid": y.index // 9},
        {},
    ),
}


@pytest.mark.parametrize(("name", "ranks"), [(name, 3) for name in FITS] + [("own functions", None)])
def test_train_gives_plain_xgboosts_booster_and_history(client, name, ranks):
    params, fields, options = FITS[name]
    rows = [slice(None), slice(20_000)]
    ours = [
        dxgb.DaskDMatrix(client, chunked(X[part]), **{k: chunked(np.asarray(v)[part]) for k, v in fields.items()})
        for part in rows
    ]
    theirs, history = [plain(X[part], **{k: np.asarray(v)[part] for k, v in fields.items()}) for part in rows], {}
    names = ["train", "held-out"]
    found = dxgb.train(client, params, ours[0], 4, evals=list(zip(ours, names, strict=True)), ranks=ranks, **options)
    evals = list(zip(theirs, ["train", "held"], strict=True))
    expected = xgboost.train(params, theirs[0], 4, evals=evals, evals_result=history, verbose_eval=False, **options)
    assert found.keys() == {"booster", "history"} and list(found["history"]) == names
    assert found["booster"].attributes().keys() == expected.attributes().keys()
    np.testing.assert_allclose(found["booster"].predict(theirs[1]), expected.predict(theirs[1]), rtol=1e-4, atol=1e-5)
    for logs, expected_logs in zip(found["history"].values(), history.values(), strict=True):
        assert list(logs) == list(expected_logs)
        np.testing.assert_allclose([*logs.values()], [*expected_logs.values()], atol=1e-4)


def test_names_types_and_missing_of_an_array_and_training_on(client):
    values = np.column_stack([np.nan_to_num(NUMBERS, nan=-9), X.city.cat.codes])
    fields = {"missing": -9, "feature_names": list("vwxyz"), "feature_types": ["q"] * 4 + ["c"]}
    params = {"monotone_constraints": {"w": 1}, "objective": "count:poisson"}
    ours, theirs = (
        dxgb.DaskQuantileDMatrix(client, chunked(values), chunked(y.values), **fields),
        plain(values, y, **fields),
    )
    first = dxgb.train(client, params, ours, 2)
    second = dxgb.train(client, params, ours, 2, xgb_model=first["booster"])
    assert (second["booster"].feature_names, first["booster"].num_boosted_rounds()) == (list("vwxyz"), 2)
    assert dxgb.train(client, params, ours, 1).report_.matrix == "cached" and ours.num_col() == 5
    expected = xgboost.train(params, theirs, 4).predict(theirs)
    np.testing.assert_allclose(second["booster"].predict(theirs), expected, atol=1e-5)
    scores = dxgb.predict(client, second, ours)
    assert scores.chunks[0] == chunked(values).chunks[0]
    np.testing.assert_allclose(scores.compute(), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_linear_booster_and_arguments_by_position(solo):
    client, params = solo.client, {"booster": "gblinear", "objective": "binary:logistic"}
    matrix = dxgb.DaskQuantileDMatrix(client, NUMBERS[:99], y[:99], WEIGHT[:99])
    booster = dxgb.train(client, params, matrix, 2, [(matrix, "train")])["booster"]
    expected = booster.predict(plain(NUMBERS[:99]), output_margin=True)
    np.testing.assert_allclose(dxgb.predict(client, booster, NUMBERS[:99], True), expected, atol=1e-6)


def test_matrix_is_released_when_it_is_collected(rig):
    matrix = dxgb.DaskDMatrix(rig.client, sparse.csr_matrix(np.nan_to_num(NUMBERS)), y)
    dxgb.train(rig.client, {}, matrix, 1)
    assert any("shard" in item for item in rig.held())
    with pytest.raises(TypeError, match="can't be pickled"):
        pickle.dumps(matrix)
    del matrix
    rig.assert_clean()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: dxgb.train(c, {}, dxgb.DaskDMatrix(c, X[:99].astype({"city": str}), y[:99])), "'city' holds text"),
        (lambda c: dxgb.train(c, {}, plain(X[:9], y[:9])), "Expected dtrain's DaskDMatrix"),
        (lambda c: dxgb.train(c, {}, dxgb.DaskDMatrix(c, NUMBERS[:9], y[:9], feature_names=["a"])), "4 different"),
        (lambda c: dxgb.train(c, {"max_bin": 8}, dxgb.DaskQuantileDMatrix(c, X[:9], y[:9], max_bin=4)), "max_bin"),
        (lambda c: dxgb.train(c, {}, m := dxgb.DaskDMatrix(c, X[:9], y[:9]), evals=[m]), "list of matrices"),
        (lambda c: dxgb.train(c, {}, named(c, "abcd"), evals=[(named(c, "dcba"), "valid")]), "same order"),
        (lambda c: dxgb.predict(c, dxgb.train(c, {}, named(c, "abcd"), 1), named(c, "dcba")), "same order"),
        (lambda c: dxgb.predict(c, 7, X), "Expected a Booster"),
        (lambda c: dxgb.DaskDMatrix(X, y), "client must be"),
    ],
)
def test_bad_calls(client, call, message):
    with pytest.raises(dxgb.InputError, match=message):
        call(client)


OUTPUTS = [
    {},
    {"output_margin": True, "iteration_range": (1, 2)},
    {"pred_leaf": True},
    {"pred_contribs": True, "approx_contribs": True},
    {"pred_interactions": True},
    {"strict_shape": True},
    {"strict_shape": True, "pred_leaf": True},
]


@pytest.mark.long
@pytest.mark.parametrize("classes", [2, 3])
def test_predictions_have_stocks_types_and_values(new_rig, classes):
    client, features, label = new_rig(1).client, X[:300].drop(columns="city"), CLASSES[:300] % classes
    params = {"objective": "binary:logistic"} if classes == 2 else {"objective": "multi:softprob", "num_class": 3}
    booster = xgboost.train(params | {"max_depth": 2}, plain(features, label), 3)
    booster.best_iteration = 0  # which the functions pass over
    with client.as_current():
        frame, array = chunked(features), da.from_array(features.to_numpy(), (100, -1))
        held_frame, held_array = client.persist([frame, array])
        for data in (frame, held_frame, held_array, None):
            calls = [("predict", options) for options in OUTPUTS]
            calls += [("inplace_predict", {"predict_type": "margin"})] * (data is not None)
            for name, options in calls:
                ours, theirs = (
                    data if data is not None else x.DaskDMatrix(client, array) for x in (dxgb, xgboost.dask)
                )
                options = {**options, "validate_features": data is frame}
                found = getattr(dxgb, name)(client, booster, ours, **options)
                margin = {"output_margin": True} if name == "inplace_predict" else options
                expected = booster.predict(plain(features), **margin)
                np.testing.assert_allclose(found.compute(), expected, atol=1e-6)
                if expected.ndim <= 2 and (data is not frame or not options.keys() - {"validate_features"}):
                    stock = getattr(xgboost.dask, name)(client, booster, theirs, **options)
                    assert isinstance(found, type(stock)) and found.ndim == stock.ndim, (name, options)
                    assert found.npartitions == stock.npartitions


def test_booster_as_a_future_on_an_asynchronous_client_and_inside_a_task(rig, client):
    async def script():
        async with distributed.Client(scheduler_file=str(rig.file), asynchronous=True) as client:
            matrix = await dxgb.DaskDMatrix(client, chunked(X), chunked(y))
            booster = await client.scatter((await dxgb.train(client, {}, matrix, 2))["booster"], direct=True)
            return await client.compute(await dxgb.predict(None, booster, matrix))

    def task(features, label):
        import dtrain

        return dtrain.train(None, {}, dtrain.DaskDMatrix(None, features, label), 2)["booster"].inplace_predict(features)

    expected = xgboost.train({}, plain(X, y), 2).predict(plain(X))
    np.testing.assert_allclose(asyncio.run(script()), expected, atol=1e-6)
    inputs = client.scatter([X, y], direct=True)
    np.testing.assert_allclose(client.submit(task, *inputs).result(), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", ["Classifier", "Regressor"])
def test_random_forests(solo, kind):
    params = {"n_estimators": 3, "subsample": 1, "colsample_bynode": 1}
    ours = solo.fit(getattr(dxgb, f"DaskXGBRF{kind}")(**params), NUMBERS, y)
    theirs = getattr(xgboost, f"XGBRF{kind}")(**params).fit(NUMBERS, y)
    assert (ours.get_booster().num_boosted_rounds(), len(ours.get_booster().get_dump())) == (1, 3)
    np.testing.assert_allclose(
        ours.predict(NUMBERS, output_margin=True), theirs.predict(NUMBERS, output_margin=True), atol=1e-5
    )
    assert ours.get_params()["n_estimators"] == 3 and isinstance(ours, getattr(xgboost.dask, f"DaskXGBRF{kind}"))


@pytest.mark.parametrize("missing", [np.inf, -np.inf])
def test_infinity_as_the_missing_value(solo, tmp_path, missing):
    values = np.nan_to_num(NUMBERS, nan=missing)
    ours = solo.fit(dxgb.DaskXGBRegressor(n_estimators=2, missing=missing), values, y, eval_set=[(values[:9], y[:9])])
    ours.save_model(tmp_path / "model.json")
    (loaded := dxgb.DaskXGBRegressor()).load_model(tmp_path / "model.json")
    expected = xgboost.XGBRegressor(n_estimators=2).fit(NUMBERS, y).predict(NUMBERS)
    np.testing.assert_allclose(loaded.predict(values), expected, atol=1e-6)
    with pytest.raises(dxgb.InputError, match="inf"):
        solo.fit(ours, -values, y)


@pytest.mark.parametrize("objective", ["multi:softprob", "multi:softmax"])
def test_two_classes_under_a_multiclass_objective(solo, objective):
    params = {"n_estimators": 2, "objective": objective, "num_class": 2, "eval_metric": "mlogloss"}
    ours = solo.fit(dxgb.DaskXGBClassifier(**params), NUMBERS, y, eval_set=[(NUMBERS, y)])
    expected = xgboost.XGBClassifier(**params).fit(NUMBERS, y).predict_proba(NUMBERS)
    np.testing.assert_allclose(ours.predict_proba(NUMBERS), expected, atol=1e-6)
    np.testing.assert_array_equal(ours.predict(NUMBERS), expected.argmax(axis=1))


def test_memory_limits_the_classes_and_a_quantity_gets_advice(solo):
    model, numbers = dxgb.DaskXGBClassifier(n_estimators=1, max_depth=1), np.arange(1200)
    assert len(solo.fit(model, numbers[:, None], numbers).classes_) == 1200
    with pytest.raises(dxgb.InputError, match="use a regressor"):
        solo.fit(model, numbers[:, None], numbers / 7)
    prices = np.arange(2_000_000) % 90_000
    with pytest.raises(dxgb.OutOfMemory, match=r"90,000 classes.*use a regressor"):
        solo.fit(model, prices[:, None], prices)


class Enough(KeyError):
    def __init__(self, first, best):
        super().__init__(first)
        self.best = best


class Raising(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        raise Enough("enough", best=3)


def test_what_a_callback_raises_is_caught_by_its_own_type(solo):
    with pytest.raises(Enough) as caught:
        solo.fit(dxgb.DaskXGBRegressor(callbacks=[Raising()]), NUMBERS[:99], y[:99])
    for error in (caught.value, pickle.loads(cloudpickle.dumps(caught.value))):
        assert isinstance(error, dxgb.TrainingFailed) and isinstance(error, Enough) and error.best == 3
        assert str(error).startswith("Worker") and error.report.status == "TrainingFailed"


def test_optunas_own_callback_prunes(solo):
    def objective(trial):
        pruning = XGBoostPruningCallback(trial, "valid-rmse")
        params = {"eta": [0.5, 0.4, 0.001][trial.number]}
        return dxgb.train(solo.client, params, matrix, 6, evals=[(matrix, "valid")], callbacks=[pruning])["history"][
            "valid"
        ]["rmse"][-1]

    matrix, study = dxgb.DaskDMatrix(solo.client, X, y), optuna.create_study(pruner=optuna.pruners.MedianPruner(2))
    study.optimize(objective, n_trials=3)
    assert [(t.state.name, len(t.intermediate_values)) for t in study.trials] == [("COMPLETE", 6)] * 2 + [("PRUNED", 1)]


def test_every_public_name_of_stock_is_there():
    assert not [name for name in [*xgboost.dask.__all__, "Booster", "CollConfig"] if not hasattr(dxgb, name)]

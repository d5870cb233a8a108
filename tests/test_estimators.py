"""What xgboost.dask's estimators offer, checked against plain XGBoost or scikit-learn."""

import pickle

import distributed
import numpy as np
import pandas as pd
import pytest
import sklearn
import xgboost
from harness import ROWS, table
from sklearn import metrics

from dtrain import DaskXGBClassifier, DaskXGBRanker, DaskXGBRegressor, InputError

X, y = table()
target = (X.a + X.b * X.c + y).to_numpy()


def squared(truth, scores):
    return scores - truth, np.ones(len(truth))


@pytest.mark.parametrize(
    "params",
    [
        {"monotone_constraints": {"a": 1}, "interaction_constraints": [["a", "b"], ["c", "d"]]},
        {"missing": 0.0},
        {"objective": squared},
        {"objective": "reg:absoluteerror"},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8]},
        {"objective": "survival:cox"},
        {"tree_method": "exact", "enable_categorical": False},
        {"tree_method": "approx"},
        {"booster": "dart", "rate_drop": 0.0},
        {"booster": "gblinear", "updater": "coord_descent"},
        {"grow_policy": "lossguide", "max_leaves": 9, "num_parallel_tree": 2},
        {"colsample_bynode": 0.5, "feature_weights": [1, 1, 1, 0.001]},
        {"callbacks": [xgboost.callback.LearningRateScheduler([0.5, 0.1, 0.3, 0.05])]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_parameters_act_as_in_plain_xgboost(trainer, solo, params):
    # Sampling draws differently on each number of ranks.
    ours = (solo if "colsample_bynode" in params else trainer).fit(
        DaskXGBRegressor(n_estimators=4, **params), X, target
    )
    plain = xgboost.XGBRegressor(n_estimators=4, **params).fit(X, target)
    np.testing.assert_allclose(trainer.predict(ours, X), plain.predict(X), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_several_targets_and_labels(trainer, strategy):
    params = {"n_estimators": 3, "multi_strategy": strategy}
    targets = pd.DataFrame({"u": target, "v": X.d})
    ours = trainer.fit(DaskXGBRegressor(**params), X, targets, eval_set=[(X[:3], targets[:3])])
    np.testing.assert_allclose(ours.predict(X), xgboost.XGBRegressor(**params).fit(X, targets).predict(X), atol=1e-5)
    labels = (targets > 0).astype(int)
    ours, plain = (trainer.fit(DaskXGBClassifier(**params), X, labels), xgboost.XGBClassifier(**params).fit(X, labels))
    np.testing.assert_array_equal(trainer.predict(ours, X), plain.predict(X))


def test_margins_ranges_leaves_and_shap(trainer):
    margin = X.d.to_numpy()
    ours = trainer.fit(DaskXGBClassifier(n_estimators=4), X, y, base_margin=margin)
    plain = xgboost.XGBClassifier(n_estimators=4).fit(X, y, base_margin=margin)
    options = {"base_margin": margin, "iteration_range": (1, 3), "output_margin": True}
    np.testing.assert_allclose(trainer.predict(ours, X, **options), plain.predict(X, **options), atol=1e-5)
    np.testing.assert_array_equal(ours.apply(X), plain.apply(X))
    np.testing.assert_allclose(ours.feature_importances_, plain.feature_importances_, atol=1e-5)
    shap = ours.get_booster().predict(xgboost.DMatrix(X), pred_contribs=True)
    np.testing.assert_allclose(trainer.explain(ours, X), shap, atol=1e-6)
    assert ours.score(X, y) == metrics.accuracy_score(y, ours.predict(X))


@pytest.mark.parametrize("objective", ["multi:softmax", "binary:logitraw"])
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_objectives_that_give_no_probabilities_still_do(solo, objective):
    labels = y + (X.d > 1) * (objective == "multi:softmax")
    model = solo.fit(DaskXGBClassifier(n_estimators=5, objective=objective), X, labels)
    proba = model.predict_proba(X)
    np.testing.assert_allclose(proba.sum(axis=1), 1, atol=1e-5)
    assert proba.min() >= 0
    np.testing.assert_array_equal(proba.argmax(axis=1), model.predict(X))


def test_adding_to_a_model_with_other_cuts(trainer):
    fine, truth = table(seed=3, digits=5)
    base = xgboost.XGBClassifier(n_estimators=5, tree_method="exact", enable_categorical=False).fit(
        fine[:2000], truth[:2000]
    )
    with trainer.place(fine, truth) as data:
        before = trainer.fit(DaskXGBClassifier(n_estimators=3, max_bin=8), data)
        model = trainer.fit(DaskXGBClassifier(n_estimators=3, max_bin=8), data, xgb_model=base)
        after = trainer.fit(DaskXGBClassifier(n_estimators=3, max_bin=8), data)
    margin = base.predict(fine, output_margin=True)
    rest = trainer.fit(DaskXGBClassifier(n_estimators=3, max_bin=8), fine, truth, base_margin=margin)
    assert model.get_booster().num_boosted_rounds() == 8
    np.testing.assert_allclose(model.predict_proba(fine), rest.predict_proba(fine, base_margin=margin), atol=1e-5)
    np.testing.assert_array_equal(before.predict_proba(fine), after.predict_proba(fine))


def plain_aucpr(truth, scores, sample_weight):
    matrix = xgboost.DMatrix(np.zeros((len(truth), 1)), truth, weight=sample_weight, base_margin=scores)
    return float(xgboost.train({"eval_metric": "aucpr", "eta": 0}, matrix, 1).eval(matrix).split(":")[1])


@pytest.mark.parametrize("weighted", [False, True])
def test_metrics_cover_all_rows_though_the_positives_are_on_one_worker(trainer, weighted):
    valid, truth = table(seed=4)
    truth[15_000:] *= np.arange(ROWS - 15_000) % 500 == 0
    weight = np.random.default_rng(0).random(ROWS) if weighted else None
    chosen = ["auc", "logloss", "aucpr", metrics.brier_score_loss]
    model = DaskXGBClassifier(n_estimators=3, eval_metric=chosen)
    trainer.fit(model, X, y, eval_set=[(valid, truth)], sample_weight_eval_set=[weight])
    scores, logs = model.predict_proba(valid)[:, 1], model.evals_result()["validation_0"]
    assert list(logs) == ["auc", "logloss", "aucpr", "brier_score_loss"]
    references = [metrics.roc_auc_score, metrics.log_loss, plain_aucpr, metrics.brier_score_loss]
    for log, reference in zip(logs.values(), references, strict=True):
        assert log[-1] == pytest.approx(reference(truth, scores, sample_weight=weight), abs=1e-6)


def test_multiclass_auc_drives_early_stopping(trainer):
    valid, truth = table(seed=5)
    truth = truth + (valid.d > 1)
    model = DaskXGBClassifier(eval_metric="auc", early_stopping_rounds=2, learning_rate=1, max_depth=9)
    trainer.fit(model, X, y + (X.d > 1), eval_set=[(valid, truth)])
    expected = metrics.roc_auc_score(truth, model.predict_proba(valid), multi_class="ovr", average="weighted")
    assert model.best_score == max(model.evals_result()["validation_0"]["auc"]) == pytest.approx(expected, abs=1e-6)


def test_validation_far_outside_the_training_range(trainer):
    holed = X.assign(a=X.a.where(y == 1))
    drifted = holed.assign(a=holed.a + 1000)
    model = trainer.fit(DaskXGBRegressor(n_estimators=5), holed, target, eval_set=[(drifted, target)])
    expected = metrics.root_mean_squared_error(target, model.predict(drifted))
    assert model.evals_result()["validation_0"]["rmse"][-1] == pytest.approx(expected, rel=1e-5)


def test_fewer_validation_rows_than_workers(trainer):
    coded = X.assign(e=np.where(X.d > 0, "p", "q"))
    model = DaskXGBClassifier(n_estimators=2, eval_metric=["logloss", "auc", metrics.brier_score_loss])
    truth = np.array([0, 1, 1])
    trainer.fit(model, coded, y, eval_set=[(coded[:3], truth)])
    scores = model.predict_proba(coded[:3])[:, 1]
    expected = [f(truth, scores) for f in (metrics.log_loss, metrics.roc_auc_score, metrics.brier_score_loss)]
    assert [log[-1] for log in model.evals_result()["validation_0"].values()] == pytest.approx(expected, abs=1e-6)


def test_callback_that_stops_one_rank_stops_them_all(trainer):
    class StopOnOne(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            return epoch == 2 and xgboost.collective.get_rank() == 1

    assert trainer.fit(DaskXGBClassifier(callbacks=[StopOnOne()]), X, y).get_booster().num_boosted_rounds() == 3


def test_early_stopping_callback(trainer):
    stop = xgboost.callback.EarlyStopping(rounds=2, save_best=True)
    model = trainer.fit(DaskXGBClassifier(callbacks=[stop], learning_rate=1), X, y, eval_set=[table(500, 1)])
    assert model.get_booster().num_boosted_rounds() == model.best_iteration + 1 == len(model.report_.rounds) - 2


def ndcg(relevance, scores):
    gains = 2.0**relevance - 1
    discounts = 1 / np.log2(np.arange(len(gains)) + 2)
    best = np.sort(gains)[::-1] @ discounts
    return gains[np.argsort(-scores, kind="stable")] @ discounts / best if best else 1.0


def test_interleaved_queries_with_large_ids_stay_whole(trainer, solo):
    qid = 2**40 + np.arange(ROWS) % 200
    relevance = np.clip(target.round(), 0, 3)
    fits = [
        t.fit(
            DaskXGBRanker(n_estimators=3, eval_metric="ndcg@300"),
            X,
            relevance,
            qid=qid,
            eval_set=[(X, relevance), (X[:9], relevance[:9])],
            eval_qid=[qid, [7] * 9],
        )
        for t in (trainer, solo)
    ]
    assert len(fits[0].report_.workers) == 3
    scores = fits[0].predict(X)
    np.testing.assert_allclose(scores, fits[1].predict(X), atol=1e-6)
    expected = [
        np.mean([ndcg(relevance[qid == q], scores[qid == q]) for q in set(qid)]),
        ndcg(relevance[:9], scores[:9]),
    ]
    assert [logs["ndcg@300"][-1] for logs in fits[0].evals_result().values()] == pytest.approx(expected, abs=1e-5)
    with trainer.place(X, relevance, qid=qid.astype(str)) as data:
        np.testing.assert_array_equal(trainer.predict(fits[0], data), scores)


def test_survival_bounds(trainer):
    lower = np.exp(target / 3)
    upper = np.where(X.d > 0, np.inf, lower)
    model = DaskXGBRegressor(n_estimators=3, objective="survival:aft")
    trainer.fit(model, X, label_lower_bound=lower, label_upper_bound=upper, eval_set=[(X[:5], lower[:5], upper[:5])])
    matrix = xgboost.DMatrix(X, label_lower_bound=lower, label_upper_bound=upper)
    np.testing.assert_allclose(
        model.predict(X), xgboost.train({"objective": "survival:aft"}, matrix, 3).predict(matrix), rtol=1e-5
    )
    assert np.isfinite(model.evals_result()["validation_0"]["aft-nloglik"]).all()
    with pytest.raises(InputError, match="both bounds"):
        trainer.fit(model, X, lower)


@pytest.mark.parametrize("kind", [DaskXGBClassifier, DaskXGBRegressor, DaskXGBRanker])
def test_clone_pickle_and_client(rig, kind):
    stock = getattr(xgboost.dask, kind.__name__)
    model = sklearn.clone(kind(n_estimators=2, max_depth=3, max_cached_hist_node=99))
    assert isinstance(model, stock)
    assert model.get_params().keys() == stock(max_cached_hist_node=99).get_params().keys()
    model.client = rig.client
    model.fit(X, y, ranks=3, **({"qid": np.arange(ROWS) // 10} if kind is DaskXGBRanker else {}))
    assert model.client is rig.client
    with distributed.Client(scheduler_file=str(rig.file), set_as_default=False) as other, other.as_current():
        assert (kind().client, model.client) == (other, rig.client)
    assert kind().client is None
    assert len(model.report_.workers) == 3
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.predict(X), model.predict(X))
    assert copy.feature_names_in_.tolist() == list(X)


def test_plain_xgboost_model_loads(tmp_path):
    coded = X.assign(e=pd.Categorical(np.where(X.d > 0, "q", "p"), ["q", "p"]), f=pd.Categorical(y * 7))
    plain = xgboost.XGBRegressor(n_estimators=2, enable_categorical=True).fit(coded, target)
    plain.save_model(tmp_path / "plain.json")
    model = DaskXGBRegressor()
    model.load_model(tmp_path / "plain.json")
    np.testing.assert_array_equal(model.predict(coded.astype({"e": str, "f": int})), plain.predict(coded))

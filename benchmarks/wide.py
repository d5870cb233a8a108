"""Other shapes, inputs and outputs, each beside xgboost.dask. Fits are of 4 rounds, and then predict."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import xgboost.dask
from distributed import Client, wait
from scipy import sparse

import dtrain
from benchmarks.measure import Bench, Engine, cluster, connect
from dtrain.soaking.iteration import higgs_shaped

Case = Iterator[dict[str, Engine]]
CASES: dict[str, Callable[[Client], Case]] = {}
rng = np.random.default_rng(0)


def case(function: Callable[[Client], Case]) -> None:
    CASES[str(function.__doc__)] = function


def run(bench: Bench) -> None:
    for name, make in CASES.items():
        if bench.wants(name):
            with cluster() as launcher, connect(launcher) as client:
                for engines in make(client):
                    bench.race(name, engines)


def _fit(package: ModuleType, data: Callable[[], tuple[Any, ...]], kind: str = "Classifier") -> Engine:
    def engine() -> None:
        X, y, *qid = data()
        # Stock would otherwise shuffle the rows into a partition for each query, which takes many minutes.
        ranking = {"allow_group_split": True} if qid else {}
        model = getattr(package, f"DaskXGB{kind}")(n_estimators=4, enable_categorical=True, **ranking)
        predicted = model.fit(X, y, **({"qid": qid[0]} if qid else {})).predict(X)
        if not isinstance(predicted, np.ndarray):
            predicted.compute()

    return engine


def _cut(*tables: Any) -> tuple[Any, ...]:
    """In 8 partitions."""
    rows = -(-tables[0].shape[0] // 8)
    return tuple(
        dd.from_pandas(each, chunksize=rows)
        if hasattr(each, "iloc")
        else da.from_array(each, (rows, *each.shape[1:]), asarray=False)
        for each in tables
    )


def _both(*tables: Any, kind: str = "Classifier") -> dict[str, Engine]:
    stock = _fit(xgboost.dask, partial(_cut, *tables), kind)
    return {"dtrain": _fit(dtrain, lambda: tables, kind), "xgboost.dask": stock}


@case
def _columns(client: Client) -> Case:
    """20k rows of 2,000 columns"""
    X = pd.DataFrame(rng.standard_normal((20_000, 2000), np.float32)).add_prefix("x")
    yield _both(X, (X.x0 + X.x1 > 0).astype(int))


@case
def _text(client: Client) -> Case:
    """1M rows of 10 text columns, with 10 to 5,120 categories"""
    words = np.array([f"word {number}" for number in range(5120)], object)
    X = pd.DataFrame({f"x{n}": words[rng.integers(0, 10 << n, 1_000_000)] for n in range(10)})
    y = (X.x0 < "word 5").astype(int)
    stock = _fit(xgboost.dask, lambda: _cut(X.astype("category"), y))
    yield {"dtrain": _fit(dtrain, lambda: (X, y)), "xgboost.dask": stock}


@case
def _sparse(client: Client) -> Case:
    """300k sparse rows of 20,000 columns, 30 filled in each"""
    X = sparse.random(300_000, 20_000, 0.0015, "csr", np.float32, rng)
    yield _both(X, (X[:, :500].getnnz(axis=1) > 0).astype(int))


@case
def _classes(client: Client) -> Case:
    """300k rows, 20 classes"""
    X, _ = higgs_shaped(300_000)
    yield _both(X, pd.qcut(X.x0 + X.x1, 20, labels=False))


@case
def _ranking(client: Client) -> Case:
    """500k rows in 10,000 queries"""
    X, y = higgs_shaped(500_000)
    yield _both(X, y, pd.Series(np.arange(len(X)) // 50), kind="Ranker")


@case
def _inputs(client: Client) -> Case:
    """1M rows of NumPy, Arrow and nullable pandas"""
    X, y = higgs_shaped(1_000_000)
    engines = _both(np.ascontiguousarray(X), y.to_numpy())
    for name, table in [("Arrow", pa.table(X)), ("nullable", X.astype("Float64"))]:
        engines[f"dtrain, {name}"] = _fit(dtrain, lambda table=table: (table, y))
    yield engines


@case
def _files(client: Client) -> Case:
    """1,000 CSV files of 500 rows"""
    X, y = higgs_shaped(500_000)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1000):
            part = X.assign(y=y)[500 * number : 500 * (number + 1)].round(6)
            part.to_csv(Path(folder, f"{number}.csv"), index=False)

        def read() -> tuple[Any, Any]:
            data = dd.read_csv(f"{folder}/*.csv").persist()
            return data.drop(columns="y"), data.y

        yield {"dtrain": _fit(dtrain, lambda: (folder, "y")), "xgboost.dask": _fit(xgboost.dask, read)}


def _held(client: Client) -> tuple[Any, Any]:
    X = da.random.default_rng(0).standard_normal((1_000_000, 28), chunks=(50_000, 28))
    held = client.persist([X, (X[:, 0] + X[:, 1] > 0).astype(int)])
    wait(held)
    return tuple(held)


@case
def _collections(client: Client) -> Case:
    """1M rows that the workers hold"""
    held = _held(client)
    yield {"dtrain": _fit(dtrain, lambda: held), "xgboost.dask": _fit(xgboost.dask, lambda: held)}


@case
def _scoring(client: Client) -> Case:
    """100 trees: scores of 1M rows, SHAP values of 10k"""
    X, y = higgs_shaped(1_000_000)
    ours = dtrain.DaskXGBClassifier().fit(X[:100_000], y[:100_000])
    unnamed = dtrain.DaskXGBClassifier().fit(X[:100_000].to_numpy(), y[:100_000])

    def timed(work: Callable[[], Any]) -> Engine:
        def engine() -> None:
            work()

        return engine

    def stock(rows: Any) -> Any:
        return xgboost.dask.inplace_predict(client, ours.get_booster(), *_cut(rows)).compute()

    def stock_shap(rows: Any) -> Any:
        return xgboost.dask.predict(client, ours.get_booster(), *_cut(rows), pred_contribs=True).compute()

    yield {"dtrain, scores": timed(lambda: ours.predict_proba(X)), "xgboost.dask": timed(lambda: stock(X))}
    few = X[:10_000]
    yield {"dtrain, SHAP": timed(lambda: ours.explain(few)), "xgboost.dask": timed(lambda: stock_shap(few))}
    held = _held(client)[0]
    yield {
        "dtrain, held scores": timed(lambda: unnamed.predict_proba(held).compute()),
        "xgboost.dask": timed(lambda: xgboost.dask.inplace_predict(client, unnamed.get_booster(), held).compute()),
    }

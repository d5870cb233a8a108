"""`dtrain fit` as a whole process, beside a script that has xgboost.dask's workers read the same file."""

import subprocess
import sys
from functools import partial

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.measure import Bench, cluster
from dtrain.soaking.iteration import higgs_shaped

STOCK = """
import sys
import dask.dataframe as dd
from distributed import Client
from xgboost.dask import DaskXGBClassifier

with Client(scheduler_file="scheduler.json"):
    data = (dd.read_csv if sys.argv[1].endswith("csv") else dd.read_parquet)(sys.argv[1])
    data = data.persist()  # or Dask cuts the features and the label differently, and the fit fails
    DaskXGBClassifier(n_estimators=2).fit(data.drop(columns="y"), data.y).save_model("stock.json")
"""


def run(bench: Bench) -> None:
    for rows, size in [(10_000, "10k"), (5_000_000, "5M")]:
        for form in ("csv", "parquet"):
            if bench.wants(case := f"{size} rows of {form}"):
                _race(bench, case, rows, form)


def _race(bench: Bench, case: str, rows: int, form: str) -> None:
    with cluster() as launcher:
        X, y = higgs_shaped(rows)
        folder = launcher.scheduler_file.parent
        table, path = pa.table(X.assign(y=y)), str(folder / f"data.{form}")
        if form == "csv":  # seven digits, as much as a float32 holds
            pyarrow.csv.write_csv(pa.table(X.round(6).assign(y=y)), path)
        else:
            pyarrow.parquet.write_table(table, path, row_group_size=250_000)
        del X, y, table

        def python(*arguments: str) -> None:
            subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)

        fit = ["-m", "dtrain", "fit", path, "--label", "y", "-p", "n_estimators=2"]
        engines = {
            "dtrain fit": partial(python, *fit, "--scheduler-file", "scheduler.json"),
            "embedded cluster": partial(python, *fit),
            "xgboost.dask script": partial(python, "-c", STOCK, path),
        }
        bench.race(case, engines)

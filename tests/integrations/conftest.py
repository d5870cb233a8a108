import numpy as np
import pandas as pd
import pytest

import dtrain


@pytest.fixture(scope="session")
def orders():
    """Rows with an ID, text, whole-number categories, a date with a zone, gaps and text labels."""
    rng, rows = np.random.default_rng(0), 1500
    X = pd.DataFrame(
        {
            "id": [f"order{number}" for number in range(rows)],
            "placed": pd.Timestamp("2024-01-01", tz="Europe/Paris")
            + pd.to_timedelta(rng.integers(0, 400_000, rows), "min"),
            "city": rng.choice(["Rome", "Oslo", "Bern"], rows),
            "shop": pd.Categorical(rng.choice([30, 10, 20], rows)),
            "size[kg]": rng.integers(0, 9, rows).astype(float),
        },
        index=np.arange(rows) * 2,
    )
    signal = (X.placed.dt.day_of_week == 0) + (X.placed.dt.hour > 12) * 1.0 + (X.city == "Oslo") + (X.shop == 20)
    y = pd.Series(np.where(signal + (X["size[kg]"] == 0) + rng.normal(0, 0.5, rows) > 1.5, "late", "on time"), X.index)
    return X.assign(city=X.city.mask(X.index % 50 == 0), placed=X.placed.mask(X.index % 70 == 0)), y


@pytest.fixture(scope="session")
def model(solo, orders):
    """A classifier of `orders` that stopped early. Its missing value is also a category's code and a weekday."""
    X, y = orders
    estimator = dtrain.DaskXGBClassifier(n_estimators=60, learning_rate=0.8, early_stopping_rounds=3, missing=0)
    solo.fit(estimator, X[:1000], y[:1000], eval_set=[(X[1000:], y[1000:])])
    assert estimator.best_iteration + 1 < estimator.get_booster().num_boosted_rounds()
    return estimator

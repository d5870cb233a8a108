"""The random forests of `xgboost.dask`. They stand apart since XGBoost means to remove the classes that they extend."""

import xgboost.dask

from dtrain.estimators import DaskXGBClassifier, DaskXGBRegressor


class DaskXGBRFClassifier(DaskXGBClassifier, xgboost.dask.DaskXGBRFClassifier):
    """Takes the parameters of `xgboost.dask.DaskXGBRFClassifier`, and labels of any type."""


class DaskXGBRFRegressor(DaskXGBRegressor, xgboost.dask.DaskXGBRFRegressor):
    """Takes the parameters of `xgboost.dask.DaskXGBRFRegressor`."""

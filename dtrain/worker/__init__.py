"""Runs inside a Dask worker: shards and supervision. Nothing here imports XGBoost."""

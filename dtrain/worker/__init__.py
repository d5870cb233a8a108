"""Runs inside a Dask worker: shards, reservations and the supervision of ranks. Nothing here imports XGBoost."""

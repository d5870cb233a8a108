"""Runs in the rank, the worker's child process: matrices, boosting and prediction."""

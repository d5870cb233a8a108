"""The words for a worker that this client reaches only through the scheduler, or whose software doesn't match."""

RELAYED = (
    "This machine can't reach the workers directly, so rows, models and predictions are relayed through the scheduler."
)
SAME_SOFTWARE = (
    "Install a dtrain of the same protocol, and the same XGBoost and Python, here and on every worker. "
    "Restart the workers that you change."
)

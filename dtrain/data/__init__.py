"""Sources to batches, and batches to features and bins."""

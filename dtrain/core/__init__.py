"""What every process shares: a fit's specification, schemas, batches, bins, models and checkpoints."""

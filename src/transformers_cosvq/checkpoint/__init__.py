"""Reading, validating and atomically writing a checkpoint."""

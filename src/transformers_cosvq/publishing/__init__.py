"""Hub uploads and model cards."""

"""The transformers plugin. Python imports this package at start-up, so it must import nothing."""

from checkpoint_fixtures import checkpoint_copy  # noqa: F401

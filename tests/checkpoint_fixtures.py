"""Fixtures that `tests/checkpoint/` and `tests/integrations/` share."""

import shutil

import pytest


@pytest.fixture
def checkpoint_copy(saved_checkpoint, tmp_path):
    """Return a writable copy of the test module's `saved_checkpoint` fixture."""
    return shutil.copytree(saved_checkpoint, tmp_path / "model")

import os
import sys
import time

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")


@pytest.fixture
def script():
    from scripts import fuzz_checkpoints  # which needs `resource`

    return fuzz_checkpoints


def test_a_short_run_finds_no_failure(script, tmp_path):
    outcomes, failures = script.fuzz_checkpoints(0, 80, tmp_path)
    assert not failures
    assert outcomes[script.CORRUPT_HEADER, "refused"] > 20 and outcomes[script.CORRUPT, "refused"] > 5
    assert outcomes[script.HARMLESS, "ran"] and outcomes[script.NEW_VALUES, "ran"]


def test_each_wrong_outcome_is_a_failure(script):
    logits = np.ones(3)
    for effect, result, inspect_result, expected in [
        (script.CORRUPT, logits, "accepted", "it loaded"),
        (script.CORRUPT_HEADER, "refused", "accepted", "inspect accepted it"),
        (script.HARMLESS, "refused", "accepted", "refused"),
        (script.HARMLESS, -logits, "accepted", "the logits changed"),
        (script.MAYBE_VALID, logits * np.nan, "accepted", "the logits are not finite"),
        (script.MAYBE_VALID, "loading raised KeyError()", "refused", "loading raised KeyError()"),
    ]:
        assert script.find_failure(effect, result, inspect_result, logits) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [((0.1, time.sleep, 60), "timed out"), ((60, os._exit, 1), "died"), ((60, bytes, 1 << 30), "died")],
)
def test_the_worker_reports_a_timeout_a_crash_and_out_of_memory(script, call, message):
    worker = script.Worker()
    try:
        worker.call(60, script.limit_memory, 1 << 28)
        with pytest.raises(ChildProcessError, match=message):
            worker.call(*call)
    finally:
        worker.stop()

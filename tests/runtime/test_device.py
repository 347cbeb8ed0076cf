import pytest
import torch

from transformers_cosvq.runtime.device import resolve_device


def test_auto_selects_the_cpu_when_the_only_accelerator_is_mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert resolve_device("auto") == torch.device("cpu")


@pytest.mark.parametrize("name", ["meta", "cuda:99", "gpu"])
def test_unusable_device_raises_a_one_line_error(name):
    with pytest.raises(ValueError, match=rf"^cannot work on device '{name}': [^\n]+$"):
        resolve_device(name)

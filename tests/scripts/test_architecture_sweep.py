import json

import pytest

from scripts import architectures
from transformers_cosvq.nn import CosVQStack


@pytest.fixture
def run_sweep(tmp_path, monkeypatch):
    page, results = tmp_path / "page.md", tmp_path / "results.json"
    page.write_text("Kept.\n")

    def run(*model_types):
        kinds = {"Some": (architectures.AutoModelForCausalLM, model_types)}
        monkeypatch.setattr(architectures, "KINDS", kinds)
        architectures.main(["--page", str(page), "--results", str(results)])
        return json.loads(results.read_text())["Some"], page.read_text()

    return run


def test_outcomes_are_classified_and_the_sweep_resumes(run_sweep, monkeypatch):
    run_sweep("olmoe", "jetmoe", "no_such_model")
    dequantize = CosVQStack.dequantize
    monkeypatch.setattr(CosVQStack, "dequantize", lambda *arguments: 5 * dequantize(*arguments))
    results, page = run_sweep("olmoe", "mixtral")
    assert {name: result["outcome"] for name, result in results.items()} == {
        "olmoe": "works",
        "jetmoe": "refused",
        "no_such_model": "no tiny model",
        "mixtral": "broken",
    }
    assert "differ from the dequantized model" in results["mixtral"]["note"]
    assert page.startswith("Kept.") and page.count("| Some | 1 | 1 | 1 | 1 |") == 1
    assert "| works, with experts | `olmoe` |" in page
    assert results["olmoe"]["dense"] == ["mlp.gate"]

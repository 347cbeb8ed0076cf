import pytest
from scripts.paper_protocol import ZERO_SHOT
from scripts.scoreboard.plot import draw_plot
from scripts.scoreboard.report import write_report
from scripts.scoreboard.results import get_result_path, read_results

from transformers_cosvq.checkpoint.files import write_json

PAGE = """Before.
<!-- scoreboard:scores -->
stale
<!-- /scoreboard:scores -->
Between.
<!-- scoreboard:settings -->
<!-- /scoreboard:settings -->
<!-- scoreboard:tasks --><!-- /scoreboard:tasks -->
<!-- scoreboard:ablations --><!-- /scoreboard:ablations -->
<!-- scoreboard:steps --><!-- /scoreboard:steps -->
After.
"""


def add_result(directory, name, method, bits, kl, model="openai-community/gpt2", **overrides):
    scores = {"kl": kl, "kl_interval": [kl * 0.9, kl * 1.1], "kl_p99": 4 * kl, "top1": 0.5}
    result = {
        "name": name,
        "method": method,
        "model": model,
        "settings": {"bits": int(bits)},
        "versions": {"package": "1.0", "torch": "2"},
        "calibration": {"sha256": "a" * 64},
        "evaluation": {"sha256": "e" * 64},
        "cpu_seconds": 1234.0,
        "bits_per_weight": bits,
        "details": {},
        "scores": scores | {"perplexity": 60.0, "reference_perplexity": 30.0},
    }
    write_json(get_result_path(directory, model, name), result | overrides)


@pytest.fixture
def directory(tmp_path):
    tmp_path /= "scoreboard"
    add_result(tmp_path, "gptq-3", "GPTQ", 3.3, 0.5)
    add_result(tmp_path, "gptq-2", "GPTQ", 2.3, 2.0)
    add_result(tmp_path, "cosvq-fast-2.0", "CoS-VQ fast", 2.05, 0.7)
    (tmp_path / "benchmarks.md").write_text(PAGE)
    return tmp_path


def build_page(directory):
    write_report(directory, directory)
    return (directory / "benchmarks.md").read_text(encoding="utf-8")


def test_only_the_marked_regions_change(directory):
    page = build_page(directory)
    assert page.startswith("Before.\n") and "\nBetween.\n" in page and page.endswith("\nAfter.\n")
    assert "stale" not in page
    assert "| `gptq-2` | 2.300 | 2.000 | 1.800 to 2.200 | 8.00 | 50.0% | 60.0 | 1,234 |" in page
    assert page.index("`cosvq-fast-2.0`") < page.index("`gptq-2`") < page.index("`gptq-3`")
    assert "different tokens" not in page
    assert (directory / "scoreboard.png").read_bytes().startswith(b"\x89PNG")
    assert build_page(directory) == page


def test_task_and_ablation_results_beside_the_scoreboard_get_tables(directory):
    for name, value in (("cosvq", 0.4), ("original", 0.5)):
        scores = {"value": value, "stderr": 0.014}
        result = {"results": dict.fromkeys(ZERO_SHOT, scores), "means": {"zeroshot": scores}}
        write_json(directory.parent / "tasks" / "gpt2" / f"{name}.json", result)
    row = {"bits_per_weight": 2.16, "scores": {"kl": 0.9, "kl_interval": [0.8, 1], "perplexity": 99}}
    settings = {"model": "gpt2", "num_samples": 32, "seq_len": 512}
    write_json(directory.parent / "ablations" / "gpt2.json", {"settings": settings, "rows": {"start": row}})
    page = build_page(directory)
    assert f"| gpt2, `original` |{' 50.0 |' * 6} 50.0 ± 1.4 |\n| gpt2, `cosvq` | 40.0 |" in page
    assert "| start | 2.160 | 0.900 | 0.800 to 1.000 | 99.0 |" in page


def test_settings_table_lists_what_the_entries_of_a_method_share(directory):
    for bits in (2, 3):
        add_result(directory, f"hqq-{bits}", "HQQ", bits + 0.5, 1.0, settings={"nbits": bits, "axis": 0})
    assert "| HQQ | package 1.0 | `axis=0` |" in build_page(directory)


def test_different_calibration_tokens_are_disclosed(directory):
    add_result(directory, "hqq-2", "HQQ", 2.5, 3.0, calibration={"sha256": "b" * 64})
    assert "different tokens than the other entries: `hqq-2`." in build_page(directory)


def test_different_evaluation_text_is_rejected(directory):
    add_result(directory, "hqq-2", "HQQ", 2.5, 3.0, evaluation={"sha256": "b" * 64})
    with pytest.raises(ValueError, match="same text"):
        build_page(directory)


def test_a_page_without_its_markers_is_not_modified(directory):
    invalid_page = PAGE.replace("<!-- /scoreboard:settings -->", "")
    (directory / "benchmarks.md").write_text(invalid_page)
    with pytest.raises(ValueError, match="scoreboard:settings"):
        build_page(directory)
    assert (directory / "benchmarks.md").read_text() == invalid_page


def test_plot_has_a_panel_for_each_model_and_a_line_for_each_method(directory):
    add_result(directory, "autoround-2", "AutoRound", 2.3, 1.5, model="z/other", settings={"iters": 50})
    first, second = draw_plot(read_results(directory)).axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in first.get_lines()}
    assert lines == {"CoS-VQ fast": [[2.05, 0.7]], "GPTQ": [[2.3, 2.0], [3.3, 0.5]]}
    assert first.get_yscale() == "log"
    assert [line.get_label() for line in second.get_lines()] == ["AutoRound (short run: 50 steps)"]

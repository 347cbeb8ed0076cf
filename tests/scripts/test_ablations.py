import json

import pytest
import transformers

from scripts import ablations
from tiny import make_tiny_texts, save_tiny_model


def test_rows_differ_and_resume_and_other_settings_are_rejected(tmp_path, capsys, monkeypatch):
    model, output = save_tiny_model(tmp_path / "model", "qwen3", head_dim=16), tmp_path / "rows.json"
    (tmp_path / "data.txt").write_text("\n\n".join(make_tiny_texts()))
    (tmp_path / "text.txt").write_text(" ".join(make_tiny_texts(seed=1)))
    command = [str(model), "--data", str(tmp_path / "data.txt"), "--text", str(tmp_path / "text.txt")]
    command += ["--output", str(output), "--num-samples", "96", "--seq-len", "48", "--window-len", "48"]

    ablations.main([*command, "--rows", "start", "joint, tuned scales", "joint, d = 4, K = 256"])
    rows = json.loads(output.read_text())["rows"]
    assert rows["start"]["versions"]["transformers"] == transformers.__version__
    small_codebook_row = rows["joint, d = 4, K = 256"]
    assert (
        2
        < small_codebook_row["bits_per_weight"]
        < min(small_codebook_row["stored_bits_per_weight"] - 1, rows["start"]["bits_per_weight"])
    )
    assert rows["joint, tuned scales"]["scores"]["kl"] < rows["start"]["scores"]["kl"]
    ablations.main([*command, "--rows", "default"])
    assert (
        json.loads(output.read_text())["rows"]["default"]["bits_per_weight"]
        < rows["start"]["bits_per_weight"]
    )
    assert str(tmp_path) not in output.read_text()

    capsys.readouterr()
    monkeypatch.setattr(ablations, "run_ablation", None)
    ablations.main([*command, "--rows", "start"])
    assert f"| {rows['start']['scores']['kl']:.3f} |" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        ablations.main([*command, "--windows", "2"])
    assert "holds results for other settings" in capsys.readouterr().err
    with pytest.raises(SystemExit):  # one window has no interval
        ablations.main([*command, "--windows", "1", "--output", str(tmp_path / "other.json")])
    assert "needs at least 2" in capsys.readouterr().err

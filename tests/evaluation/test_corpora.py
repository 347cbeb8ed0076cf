import gzip
import json
import random

import pyarrow as pa
import pytest
from huggingface_hub import HfFileSystem
from pyarrow import parquet
from tokenizers.processors import TemplateProcessing

from local_hub import local_hub, record_sleeps
from tiny import make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.cli import main
from transformers_cosvq.evaluation.corpora import CORPORA, read_corpus, read_file

WIKI_ROWS = ["", " = Title = \n", "", *make_tiny_texts(3)]


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path) as hub:
        yield hub


def serve_c4(hub, rows):
    path = hub.add_repo("allenai/c4") / "en/c4-validation.00000-of-00008.json.gz"
    path.parent.mkdir()
    lines = "".join(json.dumps({"text": row, "url": ""}) + "\n" for row in rows)
    path.write_bytes(gzip.compress(lines.encode(), compresslevel=0))
    return path


def test_wikitext_is_the_default_and_its_rows_are_joined_by_blank_lines(hub, tmp_path, capsys):
    path = hub.add_repo("Salesforce/wikitext") / "wikitext-2-raw-v1/test-00000-of-00001.parquet"
    path.parent.mkdir()
    parquet.write_table(pa.table({"text": WIKI_ROWS}), path)
    assert "".join(read_corpus(CORPORA["wikitext2"])) == "\n\n".join(WIKI_ROWS)

    (tmp_path / "joined.txt").write_text("\n\n".join(WIKI_ROWS))
    model = str(save_tiny_model(tmp_path / "model"))
    assert main(["eval", model]) == 0
    from_hub = capsys.readouterr().out
    assert main(["eval", model, "--text", str(tmp_path / "joined.txt")]) == 0
    assert from_hub == capsys.readouterr().out


def test_c4_is_the_first_1100_documents_and_the_rest_is_not_downloaded(hub):
    rng = random.Random(0)
    rows = [rng.randbytes(500).hex() for _ in range(20_000)]
    path = serve_c4(hub, rows)
    assert "".join(read_corpus(CORPORA["c4"])) == " ".join(rows[:1100])
    assert hub.bytes_sent < path.stat().st_size / 3


def test_c4_stops_at_256_windows(hub, tmp_path, capsys):
    serve_c4(hub, make_tiny_texts(10))
    model = str(save_tiny_model(tmp_path / "model", num_hidden_layers=1))
    assert main(["eval", model, "--dataset", "c4", "--seq-len", "4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["windows"] == 256


def test_unreachable_hub_raises_after_one_retry(hub):
    hub.stop()
    with record_sleeps() as delays, pytest.raises(OSError, match="cannot read allenai/c4 from the Hub"):
        read_corpus(CORPORA["c4"])
    assert delays == [1]


@pytest.mark.parametrize("failure", [503, "drop", "truncate"])
def test_transient_failure_of_any_request_does_not_change_the_text(hub, failure):
    serve_c4(hub, make_tiny_texts())
    read_corpus(CORPORA["c4"])
    request_count = len(hub.requests)
    assert request_count >= 3
    for index in range(request_count):
        hub.requests.clear()
        HfFileSystem.clear_instance_cache()
        hub.failures = dict.fromkeys([index, index + 1], failure)
        with record_sleeps():
            assert "".join(read_corpus(CORPORA["c4"])) == " ".join(make_tiny_texts())


TEXTS = [*make_tiny_texts(2), "é " * 9000]
JSON_LINES = "\n".join(json.dumps({"id": index, "text": text}) for index, text in enumerate(TEXTS))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", JSON_LINES, "\n\n".join(TEXTS)),
        ("a.JSON.gz", JSON_LINES, "\n\n".join(TEXTS)),
        ("a.json", json.dumps(TEXTS, indent=1), "\n\n".join(TEXTS)),
        ("a.jsonl", json.dumps("a\ud83d"), "a?"),
        ("wiki.test.raw", JSON_LINES, JSON_LINES),
        ("a.raw.gz", " \n" * 600 + "a\n", " \n" * 600 + "a\n"),
    ],
    ids=["JSON Lines", "gzip", "JSON array", "surrogate", "plain text", "blank lines"],
)
def test_read_file_returns_the_text_of_rows_or_the_plain_text(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(
        gzip.compress(content.encode()) if name.endswith(".gz") else content.encode()
    )
    assert "".join(read_file(tmp_path / name)) == expected


def test_read_file_renders_conversations_without_a_second_bos_token(tmp_path):
    path, tokenizer = tmp_path / "a.jsonl", make_tiny_tokenizer(chat=True)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    path.write_text(2 * (json.dumps({"messages": [{"role": "user", "content": "a"}]}) + "\n"))
    assert "".join(read_file(path, tokenizer)) == "<user>a<end>\n\n<s><user>a<end>"
    with pytest.raises(ValueError, match="need a tokenizer with a chat template"):
        read_file(path)

import gzip
import json
import shutil
import socket
import tempfile
import tracemalloc
from contextlib import contextmanager

import pytest
import torch

from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer
from transformers_cosvq.pipeline.text import calibration, check_dataset, files, json_files, load_calibration
from transformers_cosvq.pipeline.text.dataset_kind import parse_dataset

TEXTS = make_tiny_texts()
PLAIN_TEXT = "\n".join(TEXTS) + "\n"
JSON_LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
JSON_ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=1)


def sample_calibration(dataset, chat=False):
    check_dataset(dataset)
    return load_calibration(
        dataset, make_tiny_tokenizer(chat), make_tiny_model(), num_samples=8, seq_len=64, seed=0, device="cpu"
    )


def encode_as_windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


@pytest.mark.parametrize(
    ("name", "content", "equivalent_dataset"),
    [
        ("a.txt", PLAIN_TEXT.encode(), [PLAIN_TEXT]),
        ("A.TXT", encode_as_windows(PLAIN_TEXT), [PLAIN_TEXT]),
        ("a.txt", PLAIN_TEXT.replace("\n", "\r").encode(), [PLAIN_TEXT]),
        ("a.txt.GZ", gzip.compress(encode_as_windows("é" + PLAIN_TEXT)), ["é" + PLAIN_TEXT]),
        ("a.txt", f"{PLAIN_TEXT}\0".encode(), [f"{PLAIN_TEXT}\0"]),
        ("a::b.txt", PLAIN_TEXT.encode(), [PLAIN_TEXT]),
        ("a.jsonl", JSON_LINES.encode(), TEXTS),
        ("a.JSONL", encode_as_windows("\n" + JSON_LINES.replace("\n", "\n \n")), TEXTS),
        ("a.jsonl.gz", gzip.compress(encode_as_windows(JSON_LINES)), TEXTS),
        ("a.jsonl", ('{"text": null}\n' + JSON_LINES).encode(), TEXTS),
        (
            "a.jsonl",
            "\n".join(json.dumps({"text": text, text[:3]: 1, "m": [text, {}]}) for text in TEXTS).encode(),
            TEXTS,
        ),
        ("a.ndjson", JSON_LINES.encode(), TEXTS),
        ("a.json", encode_as_windows(JSON_ARRAY), TEXTS),
        ("a.json", json.dumps([{"text": text, "hash": 2**64 - 1} for text in TEXTS]).encode(), TEXTS),
        ("a.json", json.dumps(TEXTS).encode(), TEXTS),
        ("a.json", encode_as_windows("\n" + json.dumps({"text": PLAIN_TEXT}, indent=1)), [PLAIN_TEXT]),
        ("a.json", encode_as_windows("\n" + JSON_LINES), TEXTS),
        ("a.json.gz", gzip.compress(JSON_LINES.encode()), TEXTS),
        ("a[1] *?.jsonl", JSON_LINES.encode(), TEXTS),
        ("a[1] *?.JSON.GZ", gzip.compress(JSON_ARRAY.encode()), TEXTS),
        ("a#é %20.jsonl", JSON_LINES.encode(), TEXTS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_variants_give_the_same_tokens(tmp_path, name, content, equivalent_dataset):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "a1 xy.jsonl").write_text("matched only if the name were a pattern")
    assert torch.equal(
        sample_calibration(str(tmp_path / name)).tokens, sample_calibration(equivalent_dataset).tokens
    )


@pytest.mark.parametrize("name", ["chats.jsonl", "chats.json"])
def test_messages_are_rendered_with_the_chat_template(tmp_path, name):
    chats = [
        [{"role": "user", "content": text[:9]}, {"role": "assistant", "content": text[:20]}] for text in TEXTS
    ]
    (tmp_path / name).write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    tokens = sample_calibration(tmp_path / name, chat=True).tokens
    assert torch.equal(tokens, sample_calibration(chats, chat=True).tokens)
    assert "<end><assistant>" in make_tiny_tokenizer().decode(tokens.flatten())


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.txt", b"", "contains no text"),
        ("a.txt", b" \n\n", "contains no text"),
        ("a.jsonl", b'{"text": ""}', "contains no text"),
        ("a.json", b"", "contains no text"),
        ("a.json", b"[]", "contains no text"),
        ("a.json", b'[\n{"text": "a"', "row 1: not valid JSON"),
        ("a.json", b'[{"body": "a"}]', "row 1: no 'text' or 'messages' field"),
        ("a.json", JSON_ARRAY.encode("utf-16"), "UTF-8"),
        ("a.json", '{"text": "café"}'.encode("latin-1"), "UTF-8"),
        ("a.txt", PLAIN_TEXT.encode("utf-16"), "not UTF-8"),
        ("a.txt", PLAIN_TEXT.encode("utf-16-le"), "as UTF-16 does"),
        ("a.txt.gz", gzip.compress("тихая река".encode("utf-16-be")), "as UTF-16 does"),
        ("a.jsonl", JSON_LINES.encode("utf-16-le"), "as UTF-16 does"),
        ("a.jsonl", '{"text": "café"}'.encode("latin-1"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "line 3: no 'text' or 'messages' field .*'body'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": 5}', "line 1: expected a text"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "line 1: each chat message"),
        ("a.jsonl", b'{"messages": [{"role": null, "content": "a"}]}', "line 1: each chat message"),
        ("a.jsonl", b'{"messages": [{"role": "user", "value": "a"}]}', "line 1: each chat message"),
        (
            "a.jsonl",
            b'[{"role": "user", "content": [{"type": "text", "value": "a"}]}]',
            "line 1: a content part",
        ),
        ("a.jsonl", JSON_ARRAY.encode(), "line 1: not valid JSON Lines"),
        ("a.txt.gz", gzip.compress("café".encode("cp1252")), "not UTF-8"),
        ("a.txt.gz", PLAIN_TEXT.encode(), "cannot be read"),
        ("a.txt.gz", gzip.compress(PLAIN_TEXT.encode())[:-30], "cannot be read"),
        ("a.csv", b"text\na", "must end in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_gives_a_one_line_error_with_its_path(tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises((ValueError, OSError), match=expected_message) as error_info:
        sample_calibration(tmp_path / name)
    assert str(error_info.value).startswith(str(tmp_path / name))
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(("name", "template"), [("a.jsonl", "{}"), ("a.json", "[{}]")])
def test_tool_call_needs_no_content(tmp_path, name, template):
    tool_calls = [{"name": "2020-01-01", "arguments": {"x": 0.1}}]
    chat = [{"role": "user", "content": "42"}, {"role": "assistant", "tool_calls": tool_calls}]
    (tmp_path / name).write_text(template.format(json.dumps({"messages": chat})))
    assert list(files.read_documents(tmp_path / name)) == [chat]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_does_not_depend_on_chunk_boundaries(tmp_path, monkeypatch, indent):
    texts = ['a "], b', "\\", "é\n😀", "long " * 30, "],["]
    array = json.dumps([texts[0], *({"text": text, "n": [1.5e3, {}]} for text in texts[1:])], indent=indent)
    invalid_arrays = {
        array[:-1]: 6,
        array + "\n[]": 6,
        array.replace('"long', "long"): 4,
        array.replace("},", "}", 1): 3,
    }
    path = tmp_path / "a.json"
    for chunk_length in range(1, 60):
        monkeypatch.setattr(json_files, "_CHUNK_CHARACTERS", chunk_length)
        path.write_text(array)
        assert list(files.read_documents(path)) == texts
        for invalid_array, row_number in invalid_arrays.items():
            path.write_text(invalid_array)
            with pytest.raises(ValueError, match=f"row {row_number}: not valid JSON"):
                list(files.read_documents(path))


@pytest.mark.parametrize(
    ("name", "template"), [("a.jsonl", '"a"\n{}\n'), ("a.json", '["a", {}]'), ("a.json", '{{\n"text": {}}}')]
)
def test_oversized_row_is_rejected_without_being_read(tmp_path, monkeypatch, name, template):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 100_000)
    size = (tmp_path / name).write_text(template.format(json.dumps("long " * 1_000_000)))
    with track_peak_memory() as get_peak:
        with pytest.raises(ValueError, match="limit of 100,000 characters"):
            list(files.read_documents(tmp_path / name))
        assert get_peak() < size / 4


def test_reading_needs_no_network_or_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("opened a socket"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    for name, content in {"a.txt": PLAIN_TEXT, "a.jsonl": JSON_LINES, "a.json": JSON_ARRAY}.items():
        (tmp_path / name).write_text(content)
    assert sample_calibration(tmp_path).description["files"] == 3


def test_directory_sample_is_balanced_and_independent_of_its_path(tmp_path, monkeypatch):
    directory = tmp_path / "private"
    (directory / "inner").mkdir(parents=True)
    (directory / "large.txt").write_text("\n".join(make_tiny_texts(500)).upper())
    (directory / "inner" / "small.jsonl").write_text(JSON_LINES)
    (directory / "README.md").write_text("ignored")
    (directory / "._large.txt").write_bytes(b"\xff")
    result = sample_calibration(directory)
    assert sum(make_tiny_tokenizer().decode(row).isupper() for row in result.tokens) == 4
    assert result.description.keys() == {"source", "files", "skipped_files", "sequences", "seq_len", "sha256"}
    assert result.description.items() >= {"source": "files", "files": 2, "skipped_files": 1}.items()

    shutil.move(directory, tmp_path / "moved [2]")
    monkeypatch.chdir(tmp_path)
    assert sample_calibration("moved [2]").description == result.description
    assert sample_calibration(
        ["moved [2]/inner", "moved [2]/large.txt"]
    ).description == result.description | {"skipped_files": 0}


def write_files(directory, names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("\n".join(make_tiny_texts(seed=index)))


@pytest.mark.parametrize(
    ("expected_used", "expected_skipped"),
    [
        (["train.txt", "constraints.txt", "Driving test.txt"], ["test.txt", "validation.txt"]),
        (["wiki.train.txt", "blood_test.txt"], ["wiki.test.txt", "wiki.valid.txt", "test.txt"]),
        (["train/a.txt", "train/b.txt", "notes/a.txt"], ["test/c.txt", "dev/a.txt"]),
        (["Training/a.txt"], ["Testing/a.txt"]),
        (["train.txt"], ["dataset_info.json"]),
        (["training_data.txt"], ["test_data.txt", "evalSet.txt"]),
        (["en/c4-train.00000-of-01024.txt"], ["en/c4-validation.00003-of-00008.txt"]),
        (["my corpus train.txt"], ["my corpus test.txt"]),
        (["notes.txt"], ["wiki.train.raw", "wiki.test.txt"]),
        (["Fire safety training.txt", "Driving test.txt", "policy 1.txt", "test.txt"], []),
        (["Driving training.txt", "Driving test.txt", "driving_training.txt", "driving_test.txt"], []),
        (["Night train.txt", "Driving test.txt", "Evaluation.txt", "contest.txt"], ["figure.png"]),
        (["test.txt", "validation.txt"], []),
    ],
    ids=lambda names: "".join(names[:1]),
)
def test_directory_skips_only_evaluation_splits_and_unsupported_types(
    tmp_path, expected_used, expected_skipped
):
    write_files(tmp_path, expected_used + expected_skipped)
    form = parse_dataset(tmp_path)
    assert set(form.paths) == {tmp_path / name for name in expected_used}
    assert set(form.skipped) == {tmp_path / name for name in expected_skipped}


def test_skipped_files_are_counted_and_logged_but_never_stored(tmp_path, caplog):
    write_files(tmp_path, ["secret.train.txt", "secret.test.txt", "secret.pdf", "Fire safety training.txt"])
    description = sample_calibration(tmp_path).description
    assert (description["files"], description["skipped_files"]) == (2, 2)
    assert "secret" not in str(description)
    assert [record.message for record in caplog.records] == [
        f"Calibration skips 1 file(s) (unsupported file type): {tmp_path / 'secret.pdf'}",
        f"Calibration skips 1 file(s) (test or validation split): {tmp_path / 'secret.test.txt'}",
    ]
    description = sample_calibration([tmp_path, tmp_path / "secret.test.txt"]).description
    assert (description["files"], description["skipped_files"]) == (3, 1)


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    write_files(tmp_path, ["corpus/a.txt", "elsewhere/b.txt"])
    (tmp_path / "corpus/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/cycle").symlink_to(tmp_path / "corpus")
    assert [path.name for path in parse_dataset(tmp_path / "corpus").paths] == ["a.txt", "b.txt"]


def test_directory_without_text_files_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"has no \.txt"):
        check_dataset(tmp_path)


@pytest.mark.parametrize(
    "dataset",
    [
        "my texts.txt",
        "some text, given bare",
        ["my texts.txt"],
        ["corpus"],
        ["/my data/set"],
        [*TEXTS, "a.txt"],
    ],
)
def test_mistyped_path_is_not_treated_as_text(dataset):
    with pytest.raises(
        (FileNotFoundError, ValueError), match=r"(no such calibration|not a) file or directory"
    ):
        check_dataset(dataset)


def test_long_line_is_sampled_throughout(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(100_000, 300_000))))
    starts = [
        int(make_tiny_tokenizer().decode(row).split()[0])
        for row in sample_calibration(tmp_path / "a.txt").tokens
    ]
    assert min(starts) >= 100_000
    assert max(starts) - min(starts) > 100_000


@contextmanager
def track_peak_memory():
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure_peak_memory(dataset):
    sample_calibration(TEXTS)  # imports and caches are not measured
    with track_peak_memory() as get_peak:
        sample_calibration(dataset)
        return get_peak()


@pytest.mark.parametrize(
    ("name", "join"),
    [
        ("a.txt", "\n".join),
        ("a.jsonl", lambda texts: "\n".join(map(json.dumps, texts))),
        ("a.json", json.dumps),
    ],
)
def test_large_file_is_not_held_in_memory(tmp_path, name, join):
    size = (tmp_path / name).write_text(join([f"{index} {' '.join(TEXTS[:7])}" for index in range(6000)]))
    assert measure_peak_memory(tmp_path) < size / 2


def test_long_line_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_TEXT_DOCUMENT_CHARACTERS", 1 << 16)
    line = " ".join(TEXTS) * 1000
    (tmp_path / "a.txt").write_text(line)
    assert measure_peak_memory(tmp_path) < len(line) / 4
    assert "".join(files.read_documents(tmp_path / "a.txt")) == line


SORTED_ROWS = [f"{letter * 30} é😀 {index}" for letter in "ABCD" for index in range(5000)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", encode_as_windows("\n".join(SORTED_ROWS))),
        ("a.txt", " ".join(SORTED_ROWS).encode()),
        (
            "a.jsonl",
            encode_as_windows(
                "\n".join(json.dumps({"text": row}, ensure_ascii=False) for row in SORTED_ROWS)
            ),
        ),
        ("a.json", json.dumps(SORTED_ROWS).encode()),
        ("a.txt.gz", gzip.compress("\n".join(SORTED_ROWS).encode(), compresslevel=0)),
    ],
    ids=["lines", "one line", "JSON Lines", "JSON array", "gzip"],
)
def test_large_sorted_file_is_sampled_throughout(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(calibration, "_SAMPLED_BYTES", 1)
    monkeypatch.setattr(files, "_BLOCK_BYTES", 1001)
    (tmp_path / name).write_bytes(content)
    result = sample_calibration(tmp_path)
    text = make_tiny_tokenizer().decode(torch.cat([result.tokens, result.held_out]).flatten())
    assert set(filter(str.isupper, text)) == set("ABCD")
    assert not set(text) & set('\r\ufeff"{')


def test_block_sampling_reads_distinct_whole_rows_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 1001)
    size = (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, SORTED_ROWS)))
    for fraction in (0.1, 0.99):
        rows = list(files.sample_documents(tmp_path / "a.jsonl", int(fraction * size), seed=0))
        assert len(rows) == len(set(rows)) == pytest.approx(fraction * len(SORTED_ROWS), rel=0.03)
        assert set(rows) <= set(SORTED_ROWS)


def test_reaching_the_streaming_limit_is_logged_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(calibration, "_STREAMED_CHARACTERS", 1)
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_text(json.dumps(SORTED_ROWS))
    sample_calibration(tmp_path)
    assert caplog.text.count("Only the first 196,608 characters") == 1

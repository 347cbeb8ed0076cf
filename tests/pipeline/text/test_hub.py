import json
import logging
import random
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants
from transformers.utils import logging as transformers_logging

from local_hub import local_hub, record_sleeps
from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer
from transformers_cosvq.pipeline.text import load_calibration, redpajama
from transformers_cosvq.pipeline.text.dataset_kind import parse_dataset
from transformers_cosvq.pipeline.text.hub import read_hub_dataset
from transformers_cosvq.pipeline.text.remote_file import RemoteFile

# Source -> (the letter that identifies its text, row count, meta), in row order. Two sources are rare.
SOURCES = {
    "arxiv": ("A", 40, {"yymm": "1607", "arxiv_id": "1607.1"}),
    "c4": ("B", 1800, {"url": "https://en.wikipedia.org/wiki/x", "source": "c4"}),
    "commoncrawl": ("C", 2400, {"pred_label": "__label__wiki", "source": "cc/2019-30/en_head"}),
    "github": ("D", 200, {"content_hash": "0", "repo_name": "a/b"}),
    "stackexchange": ("E", 20, {"source": "stackexchange", "question_score": "1"}),
    "wikipedia": ("F", 340, {"title": "X", "url": "https://bg.wikipedia.org/wiki/x"}),
}


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path) as hub:
        yield hub


@pytest.fixture(autouse=True)
def delays():
    with record_sleeps() as delays:
        yield delays


def sample_calibration(dataset, seed=0, num_samples=48, chat=False):
    return load_calibration(
        dataset,
        make_tiny_tokenizer(chat),
        make_tiny_model(),
        num_samples=num_samples,
        seq_len=64,
        seed=seed,
        device="cpu",
    )


def count_letters(tokens):
    return Counter(letter for letter in make_tiny_tokenizer().decode(tokens.flatten()) if letter.isupper())


def serve_redpajama(hub, shard_count=3, text_bytes=600, sources=SOURCES, **options):
    """Serve rows of `text_bytes` random bytes in hexadecimal, and return the total file size."""
    rng = random.Random(0)
    rows = [
        {"text": rng.randbytes(text_bytes).hex().replace("a", letter), "meta": str(meta)}
        for letter, count, meta in sources.values()
        for _ in range(count)
    ]
    directory = hub.add_repo(redpajama.REPO, commit=redpajama.REVISION) / "data"
    directory.mkdir()
    rows_per_shard = len(rows) // shard_count
    for shard in range(shard_count):
        table = pa.Table.from_pylist(rows[shard * rows_per_shard : (shard + 1) * rows_per_shard])
        pq.write_table(table, directory / f"train-{shard:05}.parquet", **{"row_group_size": 20} | options)
    return sum(path.stat().st_size for path in directory.iterdir())


@pytest.mark.parametrize("dataset", [None, "redpajama"])
def test_redpajama_sample_is_balanced_and_downloads_a_fraction(hub, dataset):
    size = serve_redpajama(hub)
    calibration = sample_calibration(dataset)
    counts = count_letters(calibration.tokens)
    assert calibration.tokens.shape == (48, 64)
    assert sorted(counts) == list("ABCDEF")
    assert max(counts.values()) < 2 * min(counts.values())
    assert calibration.description["mix"] == list(SOURCES)
    assert calibration.description["revision"] == redpajama.REVISION
    assert 0 < hub.bytes_sent < size / 5
    assert all(redpajama.REVISION in path for _, path in hub.requests if redpajama.REPO in path)


def test_first_text_rows_of_a_chat_model_include_every_source(hub):
    serve_redpajama(hub)
    calibration = sample_calibration(None, chat=True)
    assert calibration.description.items() >= {"source": "redpajama", "written_chats": 12}.items()
    assert all(make_tiny_tokenizer().decode(row).startswith("<") for row in calibration.tokens[1::4])
    assert sorted(count_letters(calibration.tokens[[0, 2, 3, 4, 6, 7]])) == list("ABCDEF")


def test_redpajama_sample_depends_on_the_seed(hub):
    serve_redpajama(hub)
    first, repeated, other = (sample_calibration(None, seed).description["sha256"] for seed in (0, 0, 1))
    assert first == repeated != other


def test_only_the_start_of_a_large_row_group_is_fetched(hub):
    sources = {"c4": ("B", 4800, SOURCES["c4"][2])}
    size = serve_redpajama(
        hub, shard_count=1, text_bytes=2500, sources=sources, row_group_size=10**6, write_batch_size=16
    )
    assert sample_calibration(None).tokens.shape == (48, 64)
    assert hub.bytes_sent < size / 5


def test_page_above_the_download_limit_is_never_requested(hub, monkeypatch):
    monkeypatch.setattr(redpajama, "BYTES_PER_SHARD", 1 << 20)
    serve_redpajama(
        hub,
        shard_count=1,
        text_bytes=2500,
        row_group_size=10**6,
        use_dictionary=False,
        data_page_size=1 << 30,
    )
    with pytest.raises(OSError, match="without a large download"):
        sample_calibration(None)
    assert hub.bytes_sent <= 1 << 20


@pytest.mark.parametrize("failure", [401, 403, 404, "files blocked", "refused", "offline"])
def test_only_the_default_dataset_falls_back_to_self(hub, failure, monkeypatch, caplog, delays):
    serve_redpajama(hub, text_bytes=4)
    if failure == "refused":
        hub.stop()
    elif failure == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif failure == "files blocked":
        hub.file_status = 403
    else:
        hub.status = failure
    with caplog.at_level(logging.WARNING):
        calibration = sample_calibration(None, num_samples=2)
    assert calibration.description["source"] == "self"
    assert delays == ([1] if failure == "refused" else [])
    assert "RedPajama" in calibration.description["note"]
    assert ["writes its own" in record.message for record in caplog.records] == [True]
    with pytest.raises(ConnectionError, match="RedPajama"):
        sample_calibration("redpajama")


@pytest.mark.parametrize("status", [429, 500])
def test_persistent_server_error_raises_after_the_retries(hub, status, delays):
    hub.status = status
    with pytest.raises(OSError, match=f"HTTP {status}"):
        sample_calibration(None)
    assert delays == [1, 2, 4, 8, 8]


@pytest.mark.parametrize("failure", [503, "drop", "truncate"])
@pytest.mark.parametrize("dataset", [None, "me/texts"])
def test_transient_failure_of_any_request_does_not_change_the_documents(hub, dataset, failure):
    sources = {name: (letter, 20, meta) for name, (letter, _, meta) in list(SOURCES.items())[:2]}
    serve_redpajama(hub, shard_count=1, text_bytes=40, sources=sources)
    pq.write_table(pa.table({"text": make_tiny_texts()}), hub.add_repo("me/texts") / "train.parquet")

    def read_documents():
        hub.requests.clear()
        HfFileSystem.clear_instance_cache()
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
        return read_hub_dataset(parse_dataset(dataset), 1, 0) if dataset else redpajama.read_redpajama(0)

    expected = read_documents()
    request_count = len(hub.requests)
    assert request_count > 5
    for index in range(request_count):
        # With delays of 1 and 2 seconds, the third attempt is the first after a two-second outage.
        hub.failures = dict.fromkeys([index, index + 1], failure)
        assert read_documents() == expected, index


def test_truncated_response_is_resumed(hub):
    content = random.Random(0).randbytes(100_000)
    (hub.add_repo("me/data") / "file").write_bytes(content)
    hub.failures = dict.fromkeys(range(10), "truncate")
    url = f"{hub.url}/datasets/me/data/resolve/main/file"
    assert RemoteFile(url, len(content), len(content)).read() == content
    assert (hub.bytes_sent, len(hub.requests)) == (len(content), 11)


BOOKS = ("G", 5, {"short_book_title": "X", "publication_date": 1900})


@pytest.mark.parametrize("arxiv_count", [3, 27, 35, 38])
def test_source_that_starts_no_row_group_is_sampled(hub, arxiv_count):
    sources = {"arxiv": ("A", arxiv_count, SOURCES["arxiv"][2]), "books": BOOKS, "c4": SOURCES["c4"]}
    serve_redpajama(hub, shard_count=1, text_bytes=40, sources=sources)
    documents = redpajama.read_redpajama(seed=0)
    assert list(documents) == ["arxiv", "books", "c4"]
    assert len(documents["books"]) == len(set(documents["books"])) == 5


def test_source_with_a_large_page_uses_the_remaining_limit_of_other_shards(hub, monkeypatch):
    monkeypatch.setattr(redpajama, "BYTES_PER_SHARD", 1 << 20)
    serve_redpajama(hub, text_bytes=40, sources={"c4": ("B", 60, SOURCES["c4"][2])})
    books = pa.table({"text": [random.Random(0).randbytes(800_000).hex()], "meta": [str(BOOKS[2])]})
    pq.write_table(books, hub.root / "dataset" / redpajama.REPO / "data/train-00003.parquet")
    assert list(redpajama.read_redpajama(seed=0)) == ["books", "c4"]
    assert 1 << 20 < hub.bytes_sent < 4 << 20


def test_sorted_parquet_file_on_the_hub_is_sampled_throughout(hub, monkeypatch):
    monkeypatch.setattr("transformers_cosvq.pipeline.text.hub._MIN_CHARACTERS", 1)
    texts = [text.replace("e", letter) for letter in "ABCD" for text in make_tiny_texts(1500)]
    pq.write_table(pa.table({"text": texts}), hub.add_repo("me/texts") / "train.parquet", row_group_size=250)
    assert sorted(count_letters(sample_calibration("me/texts").tokens)) == list("ABCD")


@pytest.mark.parametrize("failure", ["refused", "files blocked"])
def test_persistent_failure_during_the_download_raises(hub, monkeypatch, failure):
    serve_redpajama(hub, shard_count=1, text_bytes=4)
    probe_row_groups = redpajama._ShardReader._probe_row_groups

    def fail_and_probe(shard):
        if failure == "refused":
            hub.stop()
        hub.file_status = 403
        return probe_row_groups(shard)

    monkeypatch.setattr(redpajama._ShardReader, "_probe_row_groups", fail_and_probe)
    with pytest.raises(OSError, match="cannot be read"):
        sample_calibration(None)


@pytest.mark.parametrize(
    ("dataset", "label"), [("redpajama", "Reading Red"), ("me/texts", "Reading me"), ("self", "Writing")]
)
def test_progress_bars_follow_the_transformers_setting(hub, monkeypatch, capsys, dataset, label):
    serve_redpajama(hub, shard_count=1, text_bytes=4)
    write_rows(hub.add_repo("me/texts") / "train.jsonl", [{"text": text} for text in make_tiny_texts()])
    for is_enabled in (True, False):
        monkeypatch.setattr(transformers_logging, "_tqdm_active", is_enabled)
        sample_calibration(dataset, num_samples=2)
        assert (label in capsys.readouterr().err) == is_enabled


def test_corrupt_shard_raises(hub):
    (hub.add_repo(redpajama.REPO, commit=redpajama.REVISION) / "data").mkdir()
    (hub.root / "dataset" / redpajama.REPO / "data/train-0.parquet").write_bytes(b"not Parquet" * 9)
    with pytest.raises(OSError, match="cannot be read"):
        sample_calibration(None)


def test_server_without_range_support_raises(hub):
    serve_redpajama(hub, text_bytes=4)
    hub.ranges = False
    with pytest.raises(OSError, match="ignores range requests"):
        sample_calibration(None)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_hub_dataset_is_sampled_from_its_training_shards(hub):
    directory = hub.add_repo("me/texts")
    for name, letter in {"train-0": "A", "train-1": "B", "test": "T"}.items():
        texts = [text.replace("e", letter) for text in make_tiny_texts(60)]
        pq.write_table(pa.table({"text": texts, "id": range(60)}), directory / f"{name}.parquet")
    calibration = sample_calibration("me/texts")
    assert sorted(count_letters(calibration.tokens)) == ["A", "B"]
    assert (
        calibration.description.items() >= {"source": "hub", "dataset": "me/texts", "sequences": 48}.items()
    )


def test_hub_chat_dataset_requires_a_subset(hub):
    directory = hub.add_repo("me/chats")
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in ("en", "fr")]
    (directory / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    for name in ("en", "fr"):
        write_rows(
            directory / f"{name}.jsonl",
            [{"messages": [{"role": name, "content": text[:40]}]} for text in make_tiny_texts()],
        )
    assert (
        make_tiny_tokenizer()
        .decode(sample_calibration("me/chats:fr", chat=True).tokens[0])
        .startswith("<fr>")
    )
    with pytest.raises(ValueError, match=r"me/chats:SUBSET, from \['en', 'fr'\]"):
        sample_calibration("me/chats")


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("train.jsonl", [{"body": "x"}], r"me/data: .*no 'text' or 'messages' field .*'body'"),
        ("train.jsonl", [{"text": " "}], "me/data: contains no text"),
        ("test.jsonl", [{"text": "x"}], "me/data: has no training split"),
    ],
)
def test_invalid_hub_dataset_error_names_the_repository(hub, name, rows, message):
    write_rows(hub.add_repo("me/data") / name, rows)
    with pytest.raises(ValueError, match=message):
        sample_calibration("me/data")


def test_missing_hub_dataset_has_no_fallback(hub):
    with pytest.raises(FileNotFoundError, match="me/absent: no such file or directory"):
        sample_calibration("me/absent")


@pytest.mark.parametrize("name", ["data/calibraton", "dta/texts.jsonl", "texts", "./a/b", ["dta/texts.TXT"]])
def test_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch, name):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="no such calibration file"):
        sample_calibration(name)
    assert hub.requests == []

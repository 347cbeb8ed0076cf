import hashlib
import re

import pytest
import torch
from tokenizers.processors import TemplateProcessing

from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer
from transformers_cosvq.pipeline.text import check_dataset, load_calibration

BOS = 257
MODEL = make_tiny_model(vocab_size=258)


def sample_calibration(dataset, tokenizer=None, model=MODEL, num_samples=16, seq_len=64, seed=0):
    tokenizer = tokenizer or make_tiny_tokenizer()
    return load_calibration(
        dataset, tokenizer, model, num_samples=num_samples, seq_len=seq_len, seed=seed, device="cpu"
    )


def make_bos_tokenizer():
    tokenizer = make_tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def make_unique_texts(text_count, word_count):
    """Return texts in which no word occurs twice."""
    return [
        " ".join(f"w{document:04}{word:04}" for word in range(word_count)) for document in range(text_count)
    ]


def find_words(tokens):
    return [word for row in tokens for word in re.findall(r"w\d{8}", make_tiny_tokenizer().decode(row))]


def test_sample_depends_on_the_seed_and_its_hash_is_recorded():
    first, repeated, other = (sample_calibration(make_tiny_texts(200), seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first.tokens, repeated.tokens) and torch.equal(first.held_out, repeated.held_out)
    assert not torch.equal(first.tokens, other.tokens)
    assert (first.tokens.dtype, first.held_out.shape) == (torch.int64, (32, 64))
    digest = hashlib.sha256(first.tokens.numpy().tobytes()).hexdigest()
    assert first.description == {
        "source": "list",
        "documents": 200,
        "sequences": 16,
        "seq_len": 64,
        "sha256": digest,
    }


def test_plain_text_tokens_match_the_recorded_hash():
    """Published results are keyed by this hash."""
    assert (
        sample_calibration(make_unique_texts(100, 60), make_bos_tokenizer()).description["sha256"][:16]
        == "9201b85542ec40e1"
    )


def test_every_document_is_sampled_despite_a_long_one():
    texts = [make_unique_texts(1, 9000)[0], *make_unique_texts(16, 20)[1:]]
    assert len({word[:5] for word in find_words(sample_calibration(texts).tokens)}) == 16


@pytest.mark.parametrize("make_tokenizer", [make_tiny_tokenizer, make_bos_tokenizer])
@pytest.mark.parametrize(
    ("text_count", "word_count"), [(1, 3), (1, 40), (3, 30), (40, 2), (7, 13), (500, 9), (1, 4000)]
)
@pytest.mark.parametrize("seq_len", [2, 31, 64, 4096])
def test_no_text_is_used_twice(make_tokenizer, text_count, word_count, seq_len):
    texts = make_unique_texts(text_count, word_count)
    calibration = sample_calibration(texts + texts, make_tokenizer(), seq_len=seq_len)
    used = find_words(calibration.tokens) + find_words(calibration.held_out)
    assert len(used) == len(set(used))
    token_count = sum(len(make_tokenizer().encode(text)) for text in texts)
    assert 2 <= calibration.held_out.numel() <= min(2048, token_count / 8 + 1)
    assert calibration.tokens.numel() >= min(16 * seq_len, token_count * 7 // 8 - seq_len)
    if make_tokenizer is make_bos_tokenizer:
        assert (calibration.tokens[:, 0] == BOS).all() and (calibration.held_out[:, 0] == BOS).all()


def test_short_documents_are_packed_with_eos_and_bos():
    tokenizer = make_bos_tokenizer()
    for row in sample_calibration(make_unique_texts(400, 2), tokenizer, seq_len=63).tokens:
        assert re.fullmatch(r"(<s>w\d{8} w\d{8}<end>){3}", tokenizer.decode(row))


def test_small_dataset_gives_fewer_sequences_and_a_warning(caplog):
    calibration = sample_calibration(make_unique_texts(4, 10))
    assert (calibration.tokens.shape, calibration.held_out.shape) == ((5, 64), (1, 49))
    assert calibration.description["note"] == "the text fills only 5 × 64 of 16 × 64 tokens"
    assert "Too little calibration text" in caplog.text


def test_tokenized_length_is_proportional_to_the_sample(monkeypatch):
    tokenizer, lengths = make_tiny_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    sample_calibration(make_unique_texts(100, 2000), tokenizer)
    assert 16 * 64 < sum(lengths) < 30_000


def test_duplicates_do_not_displace_unique_texts():
    assert sample_calibration(["the same few words"] * 40_000 + make_unique_texts(40, 4)).tokens.shape == (
        16,
        64,
    )


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "is empty"),
        ("", "is empty"),
        ([" ", "\n"], "has no text"),
        (7, "must be a name"),
        (["a text", 7], r"dataset\[1\]: expected a text"),
        ([{"role": "user", "content": "one chat, not a list of them"}], "no 'text' or 'messages'"),
    ],
)
def test_invalid_lists_are_rejected_by_check_dataset(dataset, message):
    with pytest.raises(ValueError, match=message):
        check_dataset(dataset)


def test_dataset_below_the_minimum_size_is_rejected():
    with pytest.raises(ValueError, match="only 3 tokens"):
        sample_calibration(["a b"])


@pytest.mark.parametrize("prompt_count", [1, 3])
@pytest.mark.parametrize("word_count", [1, 30])
def test_shared_system_prompt_does_not_fill_the_sequences(prompt_count, word_count):
    system_prompts = make_tiny_texts(prompt_count, 120)
    chats = [
        [
            {"role": "system", "content": system_prompts[index % prompt_count]},
            {"role": "user", "content": text},
        ]
        for index, text in enumerate(make_unique_texts(300, word_count))
    ]
    first, repeated = (
        sample_calibration(chats, make_tiny_tokenizer(chat=True), num_samples=48) for _ in range(2)
    )
    assert first.description == repeated.description
    rows = torch.cat([first.tokens, first.held_out])
    assert len(rows.unique(dim=0)) == len(rows) == 48 + 32
    assert sum(bool(find_words([row])) for row in rows) >= len(rows) - prompt_count


def test_identical_chat_windows_are_deduplicated():
    chats = [[{"role": "user", "content": f"{index} " + "abcdefghij" * 9}] for index in range(200)]
    calibration = sample_calibration(chats, make_tiny_tokenizer(chat=True), num_samples=48)
    rows = torch.cat([calibration.tokens, calibration.held_out])
    assert len(rows.unique(dim=0)) == len(rows) < 48 + 32
    assert "note" in calibration.description


def test_single_long_chat_fills_all_sequences():
    calibration = sample_calibration(
        [[{"role": "user", "content": make_unique_texts(1, 200)[0]}]], make_tiny_tokenizer(chat=True)
    )
    used = find_words(calibration.tokens) + find_words(calibration.held_out)
    assert calibration.tokens.shape == (16, 64) and len(used) == len(set(used))


def test_chats_need_a_template_that_accepts_them():
    chats = [[{"role": "user", "content": text}] for text in make_tiny_texts()]
    tokenizer = make_tiny_tokenizer()
    with pytest.raises(ValueError, match="no chat template"):
        sample_calibration(chats, tokenizer)
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match="rejects a conversation: roles must alternate"):
        sample_calibration(chats, tokenizer)


@pytest.mark.parametrize("dataset", [make_tiny_texts(), "self"])
def test_token_ids_outside_the_embedding_are_rejected(dataset):
    with pytest.raises(ValueError, match="token id 257, but the model has only 257 embeddings"):
        sample_calibration(dataset, make_bos_tokenizer(), make_tiny_model())

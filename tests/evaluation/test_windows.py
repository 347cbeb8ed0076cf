import random
from itertools import count, islice

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tiny import make_tiny_texts, make_tiny_tokenizer
from transformers_cosvq.evaluation.windows import cut_windows, stream_tokens

_rng = random.Random(0)
TEXT = "".join(
    text + _rng.choice([" ", "\n\n", "   \n ", "。日本語🙂", " 1234567 ", "<s>"])
    for text in make_tiny_texts(250)
)
TEXT = TEXT[:20_000] + "7" * 20_001 + " " * 9_000 + TEXT[20_000:]
PRE_TOKENIZERS = {
    "bytes": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "sentencepiece": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    "digit triples": pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated"),
}


def train_tokenizer(pre_tokenizer, template="<s> $A"):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=250, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator([TEXT[:5000], "777 " * 99, " " * 99], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("size", [1001, 8192])
@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS)
def test_streaming_changes_no_token(pre_tokenizer, size):
    tokenizer = train_tokenizer(PRE_TOKENIZERS[pre_tokenizer])
    pieces = [TEXT[start : start + size] for start in range(0, len(TEXT), size)]
    assert list(stream_tokens(pieces, tokenizer)) == tokenizer(TEXT).input_ids


def test_eos_is_not_inserted_at_split_points():
    tokenizer = train_tokenizer(PRE_TOKENIZERS["bytes"], "<s> $A <s>")
    assert list(stream_tokens(TEXT.splitlines(True), tokenizer)) == tokenizer(TEXT).input_ids[:-1]


def test_read_ahead_is_bounded():
    piece_counter = count()
    infinite_pieces = ("word " * 200 for _ in piece_counter)
    assert len(list(islice(stream_tokens(infinite_pieces, make_tiny_tokenizer()), 50_000))) == 50_000
    assert next(piece_counter) < 50 + 20


def test_windows_do_not_overlap_and_the_remainder_is_dropped():
    assert [window.tolist() for window in cut_windows(range(8), 3)] == [[0, 1, 2], [3, 4, 5]]

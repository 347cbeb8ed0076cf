import re

import pytest
import torch
from transformers import AutoModel

from tiny import CHAT_TEMPLATE, make_tiny_model, make_tiny_tokenizer
from transformers_cosvq import CosVQConfig
from transformers_cosvq.pipeline.run_plan import plan_run
from transformers_cosvq.pipeline.text import generation, load_calibration, prepare_calibration

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>REASONING_PREFIX{% endif %}"
)
THINKING_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
CONVERSATION_PATTERN = r"(<system>[^<]+<stop>)?(<user>[^<]+<stop><assistant>ok!<stop>)+"


def make_chat_tokenizer(reasoning_prefix=""):
    tokenizer = make_tiny_tokenizer()
    tokenizer.add_tokens(["<stop>", "<system>", "<user>", "<assistant>", "<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE.replace("REASONING_PREFIX", reasoning_prefix)
    return tokenizer


def make_bigram_model(successors=None, stop_tokens=("<stop>",)):
    """Return a model whose next token depends only on the last. It answers "ok!", or else repeats "z."."""
    to_id = make_chat_tokenizer().convert_tokens_to_ids
    model = make_tiny_model(vocab_size=263, max_position_embeddings=2048, num_hidden_layers=1)
    model.generation_config.eos_token_id = to_id(list(stop_tokens))
    next_ids = torch.full((263,), to_id("z"))
    transitions = {"<assistant>": "o", "</think>": "o", "Ċ": "o", "o": "k", "k": "!", "!": "<stop>", "z": "."}
    for last, successor in (transitions | (successors or {})).items():
        next_ids[to_id(last)] = to_id(successor)
    logits, input_stack = 50 * torch.eye(263)[next_ids], []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: input_stack.append(inputs[0]))
    model.lm_head.register_forward_hook(
        lambda _, __, output: logits[input_stack.pop()[:, -output.shape[1] :]]
    )
    return model


def make_unique_texts(count):
    """Return texts in which no word occurs twice."""
    return [" ".join(f"w{document:03}{word:03}" for word in range(70)) for document in range(count)]


def sample_calibration(dataset, tokenizer=None, model=None, num_samples=16, seq_len=256):
    tokenizer, model = tokenizer or make_chat_tokenizer(), model or make_bigram_model()
    return load_calibration(
        dataset, tokenizer, model, num_samples=num_samples, seq_len=seq_len, seed=0, device="cpu"
    )


def decode_rows(tokens):
    return [make_chat_tokenizer().decode(row) for row in tokens]


def find_chat_rows(tokens):
    return [index for index, row in enumerate(decode_rows(tokens)) if row.startswith(("<user>", "<system>"))]


@pytest.mark.parametrize("dataset", [make_unique_texts(80), "self"], ids=["texts", "self"])
def test_every_fourth_row_is_a_generated_conversation(dataset):
    calibration = sample_calibration(dataset)
    assert (calibration.tokens.shape, calibration.held_out.shape) == ((16, 256), (8, 256))
    assert (find_chat_rows(calibration.tokens), find_chat_rows(calibration.held_out)) == (
        [1, 5, 9, 13],
        [1, 5],
    )
    assert calibration.description["written_chats"] == 4 and "note" not in calibration.description
    for row in decode_rows(calibration.tokens[1::4]) + decode_rows(calibration.held_out[1::4]):
        finished = row[: row.rindex("ok!<stop>")] + "ok!<stop>"
        assert re.fullmatch(CONVERSATION_PATTERN, finished) and finished.count("<assistant>") > 1
    assert torch.equal(sample_calibration(dataset).tokens, calibration.tokens)


def test_text_rows_are_the_dataset_prefix_and_prompts_quote_the_remainder():
    plain, mixed = (
        sample_calibration(make_unique_texts(200), tokenizer, num_samples=32)
        for tokenizer in (make_tiny_tokenizer(), make_chat_tokenizer())
    )
    assert torch.equal(mixed.tokens[torch.arange(32) % 4 != 1], plain.tokens[:24])
    quoted = re.findall(r"w\d{6}", " ".join(decode_rows(mixed.tokens[1::4])))
    assert quoted and set(quoted) <= set(re.findall(r"w\d{6}", " ".join(decode_rows(plain.tokens[24:]))))
    words = re.findall(r"w\d{6}", " ".join(decode_rows(mixed.tokens) + decode_rows(mixed.held_out)))
    assert len(words) == len(set(words))


@pytest.mark.parametrize("text_count", [1, 2, 4, 7])
def test_small_dataset_keeps_all_its_rows(text_count):
    plain, mixed = (
        sample_calibration(make_unique_texts(text_count), tokenizer)
        for tokenizer in (make_tiny_tokenizer(), make_chat_tokenizer())
    )
    kept = [row for index, row in enumerate(decode_rows(mixed.tokens)) if index % 4 != 1]
    assert kept == decode_rows(plain.tokens)[:12]
    assert find_chat_rows(mixed.tokens) == list(range(1, len(mixed.tokens), 4)) != []
    assert find_chat_rows(mixed.held_out) == [1]


@pytest.mark.parametrize("dataset", [make_unique_texts(80), "self"], ids=["texts", "self"])
def test_single_held_out_row_gets_a_conversation_added(dataset, monkeypatch):
    for module in ("sequences", "mixing"):
        monkeypatch.setattr(f"transformers_cosvq.pipeline.text.{module}.HELD_OUT_TOKENS", 100)
    calibration = sample_calibration(dataset, num_samples=1, seq_len=128)
    assert (calibration.tokens.shape, calibration.held_out.shape) == ((1, 128), (2, 100))
    assert (find_chat_rows(calibration.tokens), find_chat_rows(calibration.held_out)) == ([], [1])


def test_model_runs_only_when_the_deferred_calibration_is_called():
    model = make_bigram_model()
    with model.register_forward_pre_hook(lambda *_: pytest.fail("too early")):
        deferred = prepare_calibration(
            make_unique_texts(80),
            make_chat_tokenizer(),
            model,
            num_samples=4,
            seq_len=128,
            seed=0,
            device="cpu",
        )
    assert find_chat_rows(deferred().tokens) == [1]


@pytest.mark.parametrize("rendered", [False, True])
def test_no_conversations_are_added_to_a_chat_dataset(rendered):
    chats = [
        [{"role": "user", "content": text[:90]}, {"role": "assistant", "content": "no"}]
        for text in make_unique_texts(80)
    ]
    calibration = sample_calibration(
        make_chat_tokenizer().apply_chat_template(chats, tokenize=False) if rendered else chats
    )
    assert "written_chats" not in calibration.description
    assert "ok!" not in "".join(decode_rows(calibration.tokens))


@pytest.mark.parametrize("dataset", [make_unique_texts(80), "self"], ids=["texts", "self"])
def test_base_model_with_a_template_gets_no_conversations(dataset):
    tokenizer = make_chat_tokenizer()
    tokenizer.eos_token = "<stop>"
    calibration = sample_calibration(dataset, tokenizer, make_bigram_model(stop_tokens=["<end>"]), seq_len=64)
    assert find_chat_rows(calibration.tokens) == [] and "written_chats" not in calibration.description


def test_chat_model_is_detected_without_a_declared_stop_token():
    model = make_bigram_model({".": "<stop>"}, stop_tokens=["<end>"])
    assert find_chat_rows(sample_calibration(make_unique_texts(80), model=model, seq_len=128).tokens) == [
        1,
        5,
        9,
        13,
    ]


def test_model_without_lm_head_gets_no_conversations():
    model = AutoModel.from_config(make_bigram_model().config)
    assert torch.equal(
        sample_calibration(make_unique_texts(80), model=model).tokens,
        sample_calibration(make_unique_texts(80), make_tiny_tokenizer()).tokens,
    )


@pytest.mark.parametrize(
    "reasoning_prefix", [THINKING_SWITCH, "<think>"], ids=["the model opens it", "the template opens it"]
)
def test_long_reasoning_block_is_closed_before_the_answer(reasoning_prefix):
    model = make_bigram_model({"<assistant>": "<think>"})
    rows = decode_rows(
        sample_calibration(
            make_unique_texts(200), make_chat_tokenizer(reasoning_prefix), model, num_samples=48
        ).tokens[1::4]
    )
    answers = {answer for row in rows for answer in re.findall(r"<assistant>(.*?<stop>)", row, re.DOTALL)}
    expected = {f"<think>{'z.' * 16}\n</think>\n\nok!<stop>"}
    assert answers == expected | (
        {"<think></think>ok!<stop>"} if reasoning_prefix == THINKING_SWITCH else set()
    )


def test_short_reasoning_block_is_unchanged():
    model = make_bigram_model({"<assistant>": "<think>", "<think>": "y", "y": "</think>"})
    rows = "".join(decode_rows(sample_calibration(make_unique_texts(80), model=model).tokens))
    assert set(re.findall(r"<assistant>(.*?<stop>)", rows)) == {"<think>y</think>ok!<stop>"}


def test_truncated_answer_has_no_end_of_turn_token(monkeypatch):
    monkeypatch.setattr(generation, "_CPU_BATCH_BYTES", 1 << 20)
    rows = decode_rows(
        sample_calibration("self", model=make_bigram_model({"<assistant>": "z"}), seq_len=512).tokens[1::4]
    )
    for row in rows:
        assert row.count("<assistant>") == 2 and "<end>" not in row
        assert not re.search(r"<assistant>[z.]*<stop>", row)


def test_long_default_system_prompt_is_replaced():
    tokenizer = make_chat_tokenizer()
    tokenizer.chat_template = (
        "{% if messages[0].role != 'system' %}{{ 'x' * 999 }}{% endif %}" + tokenizer.chat_template
    )
    assert all(
        row.startswith("<system>")
        for row in decode_rows(sample_calibration(make_unique_texts(80), tokenizer).tokens[1::4])
    )


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [("x" * 999 + CHAT_TEMPLATE, "a larger seq_len"), ("{{ raise_exception('images only') }}", "plain text")],
    ids=["long", "rejecting"],
)
def test_unusable_template_logs_a_warning(template, expected_message, caplog):
    tokenizer = make_chat_tokenizer()
    tokenizer.chat_template = template
    calibration = sample_calibration(
        make_unique_texts(80), tokenizer, make_bigram_model(stop_tokens=["<end>"])
    )
    assert "written_chats" not in calibration.description and expected_message in caplog.text


@pytest.mark.parametrize(("recipe", "chat_count"), [("default", 4), ("paper", 0)])
def test_paper_recipe_adds_no_conversations(recipe, chat_count):
    config = CosVQConfig(dataset=make_unique_texts(200), recipe=recipe, num_samples=16, seq_len=128)
    assert (
        len(
            find_chat_rows(
                plan_run(make_bigram_model(), config, make_chat_tokenizer()).load_calibration().tokens
            )
        )
        == chat_count
    )

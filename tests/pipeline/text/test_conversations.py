"""Message content: lists of parts, templates that drop content, and the size limit."""

import pytest
import torch

from tiny import CHAT_TEMPLATE, make_tiny_model, make_tiny_texts, make_tiny_tokenizer
from transformers_cosvq.pipeline.text import documents, encoding, load_calibration

MODEL = make_tiny_model()
IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}, "text": None}
PARTS_LOOP = "{% for part in message.content %}{{ part.text }}{% endfor %}"
CONTENT_EXPRESSIONS = {
    "prints any value": "{{ message.content }}",
    "strings only": "{% if message.content is string %}{{ message.content }}{% endif %}",
    "parts only": PARTS_LOOP,
    "rejects strings": "{% if message.content is string %}{{ raise_exception('no') }}{% endif %}"
    + PARTS_LOOP,
    "system string": "{% if message.role == 'system' %}{{ message.content }}{% else %}"
    + PARTS_LOOP
    + "{% endif %}",
}
CONTENT_FORMS = {
    "string": lambda text: text,
    "one part": lambda text: [{"type": "text", "text": text}],
    "bare part": lambda text: {"type": "text", "text": text},
    "mixed parts": lambda text: [text[:3], IMAGE, {"type": "output_text", "text": text[3:]}],
}


def make_tokenizer(content_expression="{{ message.content }}"):
    tokenizer = make_tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ message.content }}", content_expression)
    return tokenizer


def make_chats(wrap=str, roles=("system", "user", "assistant")):
    return [
        [{"role": role, "content": wrap(f"{role} {text}")} for role in roles]
        for text in make_tiny_texts(8, 4)
    ]


def sample_tokens(dataset, tokenizer):
    return load_calibration(dataset, tokenizer, MODEL, num_samples=4, seq_len=64, seed=0, device="cpu").tokens


@pytest.mark.parametrize("template_name", CONTENT_EXPRESSIONS)
def test_content_parts_give_the_tokens_of_the_same_string(template_name):
    expected = sample_tokens(make_chats(), make_tokenizer())
    tokenizer = make_tokenizer(CONTENT_EXPRESSIONS[template_name])
    for form_name, wrap in CONTENT_FORMS.items():
        assert torch.equal(sample_tokens(make_chats(wrap), tokenizer), expected), form_name


def test_conversation_without_text_is_omitted_with_a_warning(caplog):
    documents._warn_about_part_type.cache_clear()
    tokens = sample_tokens([*make_chats(), [{"role": "user", "content": [IMAGE, IMAGE]}]], make_tokenizer())
    assert torch.equal(tokens, sample_tokens(make_chats(), make_tokenizer()))
    assert caplog.text.count("'image_url' have no text") == 1


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_template_that_drops_content_is_rejected(role):
    tokenizer = make_tokenizer(f"{{% if message.role != '{role}' %}}{{{{ message.content }}}}{{% endif %}}")
    with pytest.raises(ValueError, match=rf"drops the content of message \d \(role '{role}'\)"):
        sample_tokens(make_chats(), tokenizer)


def test_content_of_another_type_is_rejected():
    with pytest.raises(ValueError, match="message 0 has content of type list"):
        sample_tokens(make_chats(lambda text: [{"value": text}]), make_tokenizer())


def test_template_may_edit_content_and_serialize_tool_results():
    tokenizer = make_tokenizer(
        "{% if message.tool_calls %}call{% elif message.role == 'tool' %}{{ message.content | tojson }}"
        "{% else %}{{ message.content.split('</think>')[-1] | trim }}{% endif %}"
    )
    messages = [
        {"role": "assistant", "content": "dropped", "tool_calls": [{"name": "f"}]},
        {"role": "tool", "content": [{"type": "city"}]},
        {"role": "assistant", "content": "<think>hm</think> yes "},
    ]
    token_ids = encoding.Encoder(tokenizer)(documents.parse_document(messages, "test"))
    assert (
        tokenizer.decode(token_ids) == '<assistant>call<end><tool>[{"type": "city"}]<end><assistant>yes<end>'
    )


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": " ".join(make_tiny_texts(400))}],
        [{"role": "user", "content": text} for text in make_tiny_texts(400)],
        [
            {"role": "user", "content": "a"},
            {"role": "tool", "content": {"result": " ".join(make_tiny_texts(400))}},
        ],
    ],
    ids=["long message", "many messages", "long tool result"],
)
def test_only_a_prefix_of_a_huge_conversation_is_tokenized(monkeypatch, messages):
    for module in (documents, encoding):
        monkeypatch.setattr(module, "MAX_CONVERSATION_CHARACTERS", 5000)
    tokenizer, lengths = make_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    assert sample_tokens([messages], tokenizer).shape == (4, 64)
    assert 4000 < max(lengths) <= 5000

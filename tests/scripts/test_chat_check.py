import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import save_random_checkpoint
from scripts import chat_check
from tiny import make_tiny_model, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.evaluation.subject import Subject
from transformers_cosvq.pipeline.text import prompts

END_TOKEN = 256


@pytest.fixture
def original(tmp_path):
    return save_tiny_model(tmp_path / "original", chat=True)


def test_the_batched_report_equals_unbatched_generation(original, tmp_path, capsys):
    save_random_checkpoint(tmp_path / "quantized")
    command = [str(tmp_path / "quantized"), "--reference", str(original), "--max-new-tokens", "6"]
    chat_check.main([*command, "--json"])
    report = json.loads(capsys.readouterr().out)

    tokenizer, teacher = make_tiny_tokenizer(), make_tiny_model()
    student, divergences = AutoModelForCausalLM.from_pretrained(tmp_path / "quantized"), []
    for prompt, answer in zip(chat_check.PROMPTS, report["reference"]["answers"], strict=True):
        ids = tokenizer(f"<user>{prompt}<end><assistant>", return_tensors="pt").input_ids
        sequences = teacher.generate(ids, max_new_tokens=6, do_sample=False)
        assert answer == tokenizer.decode(sequences[0, ids.shape[1] :])
        with torch.no_grad():
            p, q = (
                model(sequences).logits[0, ids.shape[1] - 1 : -1].log_softmax(-1)
                for model in (teacher, student)
            )
        divergences += (p.exp() * (p - q)).sum(-1).tolist()
    assert report["kl"] == pytest.approx(sum(divergences) / len(divergences), rel=1e-3)
    assert report["model"]["answers"] != report["reference"]["answers"]

    chat_check.main(command)
    assert f"{report['kl']:.4f}" in capsys.readouterr().out


def test_each_answer_is_truncated_at_its_stop_token():
    model, prompts = make_tiny_model(), [[1, 2, 3, 4], [5], [6, 7]]
    sequences = chat_check.generate_answers(model, prompts, {END_TOKEN}, 8)
    stop = sequences[1][2]
    expected = [answer[: answer.index(stop) + 1] if stop in answer else answer for answer in sequences]
    assert chat_check.generate_answers(model, prompts, {stop, END_TOKEN}, 8) == expected != sequences


def test_stops_and_leaks_are_counted(original):
    chat = chat_check.Chat(Subject(original))
    texts = ["The user asks.<end>", "on and on", "Hi<user>more<end>", "Hi\nassistant\nHi", "Hi\nUser: more"]
    summary = chat_check.summarize_answers(chat, [*map(chat.encoder.encode_text, texts)], {END_TOKEN})
    assert (summary["stopped"], summary["leaked"]) == (2 / 5, 3 / 5)
    assert chat.has_role_marker([1, END_TOKEN, 2])


def test_prompts_do_not_overlap_with_calibration_prompts():
    templates = [*prompts.REQUESTS, *prompts.OPEN_REQUESTS, *prompts.QUOTE_REQUESTS, *prompts.FOLLOW_UPS]
    prefixes = tuple(prefix for template in templates if (prefix := template.partition("{")[0]))
    assert not [prompt for prompt in chat_check.PROMPTS if prompt.startswith(prefixes)]


def test_invalid_arguments_exit_with_an_error(original, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    with pytest.raises(SystemExit, match="has no chat template"):
        chat_check.main([str(base), "--reference", str(base)])
    with pytest.raises(SystemExit, match="exceed the model's context of 128"):
        chat_check.main([str(original), "--reference", str(original)])

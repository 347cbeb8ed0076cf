import json
import statistics

import pytest

from scripts import paper_protocol
from tiny import make_tiny_texts, save_tiny_model
from transformers_cosvq.evaluation.tasks import TaskSet

pytest.importorskip("lm_eval")


def write_lines(path, items):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(item) + "\n" for item in items))


@pytest.fixture
def directory(tmp_path):
    save_tiny_model(tmp_path / "model", chat=True)
    items = [
        {
            "query": query + "\n",
            "choices": ["north", "a river"],
            "context": query,
            "context_options": [query, "why"],
            "continuation": "stone",
            "gold": index % 2,
        }
        for index, query in enumerate(make_tiny_texts(8, 3))
    ]
    for name, file in paper_protocol.LOCAL_FILES.items():
        write_lines(
            tmp_path / "data" / file,
            items if name in paper_protocol.ZERO_SHOT else make_tiny_texts(seed=name),
        )
    return tmp_path


def run_protocol(directory, *options):
    paths = [directory / "model", f"--output={directory / 'out.json'}", "--data", directory / "data"]
    paper_protocol.main([str(argument) for argument in (*paths, "--limit", 5, "--windows", 2, *options)])
    return json.loads((directory / "out.json").read_text())


def test_both_suites_and_their_means(directory, capsys):
    report = run_protocol(directory)
    results, means = report["results"], report["means"]
    assert means["perplexity"]["value"] == (results["wikitext2"]["value"] + results["c4"]["value"]) / 2
    tasks = [results[name] for name in paper_protocol.ZERO_SHOT]
    assert [task["metric"] for task in tasks] == ["acc_norm"] * 3 + ["acc", "acc_norm", "acc"]
    assert {task["samples"] for task in tasks} == {5}
    assert means["zeroshot"]["value"] == pytest.approx(statistics.fmean(task["value"] for task in tasks))
    assert means["zeroshot"]["stderr"] == pytest.approx(sum(task["stderr"] ** 2 for task in tasks) ** 0.5 / 6)
    assert f"{means['zeroshot']['value']:.4f}" in capsys.readouterr().out.splitlines()[-1]
    assert report["runs"][0]["command"].endswith("MODEL --output OUTPUT --data DATA --limit 5 --windows 2")
    assert {"torch", "transformers", "lm_eval"} <= set(report["runs"][0]["versions"])
    assert str(directory) not in json.dumps(report)


def test_an_interrupted_run_resumes(directory, monkeypatch):
    evaluate, calls = TaskSet.evaluate, []

    def interrupt_third_call(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return evaluate(*arguments, **options)

    monkeypatch.setattr(TaskSet, "evaluate", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        run_protocol(directory)
    assert list(json.loads((directory / "out.json").read_text())["means"]) == ["perplexity"]
    resumed = run_protocol(directory)
    assert len(calls) == 3 + 4
    (directory / "out.json").unlink()
    assert resumed["results"] == run_protocol(directory)["results"]


def test_results_with_other_settings_are_neither_merged_nor_overwritten(directory):
    report = run_protocol(directory, "--suites", "perplexity")
    with pytest.raises(ValueError, match="another limit"):
        run_protocol(directory, "--limit", 6)
    save_tiny_model(directory / "model", initializer_range=0.09)
    with pytest.raises(ValueError, match="another model"):
        run_protocol(directory)
    assert json.loads((directory / "out.json").read_text()) == report
    (directory / "out.json").write_text("my notes")
    with pytest.raises(ValueError, match="not a result file"):
        run_protocol(directory)


def test_invalid_data_fails_before_any_scoring(directory):
    write_lines(directory / "data/zeroshot/winogrande.jsonl", [{"sentence": "a"}])
    with pytest.raises(ValueError, match=r"winogrande\.jsonl must be a JSON object with context_options"):
        run_protocol(directory)
    assert not (directory / "out.json").exists()


def test_local_wikitext_is_joined_as_the_papers_join_it(directory):
    (directory / "data/wikitext2/wiki.test.raw").write_bytes(b" \r\n = A = \r\n \r\n text \r\n")
    assert (
        "".join(paper_protocol.read_corpus_chunks("wikitext2", directory / "data"))
        == "\n\n = A = \n\n\n\n\n text \n"
    )


@pytest.mark.parametrize(
    ("name", "requests"),
    [
        ("piqa", [("Q\nAnswer:", " a"), ("Q\nAnswer:", " b")]),
        ("lambada_openai", [("C", " end")]),
        ("winogrande", [("x", " end"), ("y", " end")]),
    ],
)
def test_local_prompts_are_those_of_lm_eval(tmp_path, name, requests):
    from lm_eval.api.task import ConfigurableTask

    item = {"query": "Q\n", "choices": ["a", "b"], "context": "C", "context_options": ["x", "y"]}
    write_lines(tmp_path / paper_protocol.LOCAL_FILES[name], [item | {"continuation": "end", "gold": 1}])
    task = ConfigurableTask(config=paper_protocol.build_task_spec(name, tmp_path))
    task.build_all_requests()
    assert [instance.args for instance in task.instances] == requests


def test_built_in_reasoning_tasks_grade_the_text_after_the_think_tag(directory, monkeypatch):
    from lm_eval.models.huggingface import HFLM

    # `datasets` prefers a directory of the same name to a Hub dataset.
    monkeypatch.chdir(directory)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", directory / "cache")
    write_lines(directory / "math-ai/aime25/test.jsonl", [{"problem": "?", "answer": n} for n in "7778"])
    answers = dict.fromkeys(["Correct Answer", *(f"Incorrect Answer {n}" for n in "123")], "same")
    write_lines(directory / "Idavidrein/gpqa/train.jsonl", [{"Question": "?"} | answers] * 2)
    card = {"configs": [{"config_name": "gpqa_diamond", "data_files": "train.jsonl"}]}
    (directory / "Idavidrein/gpqa/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    generate, prompts = HFLM._model_generate, []

    def generate_answer(self, context, **options):
        prompts.append(self.tokenizer.decode(context[0]))
        assert generate(self, context, **options).shape[1] <= 128
        return self.tokenizer([prompts[-1] + "$8$ (B) </think> $7$ (A)"], return_tensors="pt").input_ids

    monkeypatch.setattr(HFLM, "_model_generate", generate_answer)
    results = run_protocol(directory, "--suites", "reasoning")["results"]
    assert [results[name]["value"] for name in paper_protocol.REASONING] == [0.75, 1.0]
    assert len(prompts) == 6 and all(prompt.endswith("<assistant>") for prompt in prompts)


def test_one_command_quantizes_and_scores_a_qwen3(directory):
    save_tiny_model(directory / "model", "qwen3", head_dim=16, num_hidden_layers=1)
    (directory / "text.txt").write_text("\n".join(make_tiny_texts()))
    calibration = ["--dataset", directory / "text.txt", "--num-samples", 16, "--seq-len", 32]
    quantize = [
        "--quantize",
        directory / "quantized",
        "--recipe",
        "paper",
        "--solver-tuning-passes",
        1,
        *calibration,
    ]
    original = run_protocol(directory, "--suites", "perplexity")
    (directory / "out.json").unlink()

    run_protocol(directory, "--suites", "perplexity", *quantize)
    report = run_protocol(
        directory, *quantize
    )  # resumes: quantizing again would reject the existing directory
    assert list(report["means"]) == ["perplexity", "zeroshot"]
    stored = json.loads((directory / "quantized/config.json").read_text())["quantization_config"]
    assert (stored["recipe"], stored["solver"]["tuning_passes"]) == ("paper", 1)
    assert report["results"]["c4"]["value"] != original["results"]["c4"]["value"]
    assert str(directory) not in json.dumps(report)
    with pytest.raises(ValueError, match="another quantize"):
        run_protocol(directory, *quantize, "--bits", 3)

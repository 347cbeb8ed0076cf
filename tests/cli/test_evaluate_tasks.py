import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from checkpoints import save_random_checkpoint
from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.cli import main
from transformers_cosvq.evaluation.subject import Subject
from transformers_cosvq.evaluation.tasks import TaskSet, sample_items

pytest.importorskip("lm_eval")

ITEMS = [
    {"query": query, "choices": make_tiny_texts(3, 2, seed=index), "gold": index % 3}
    for index, query in enumerate(make_tiny_texts(30, 5))
]
DEFINITIONS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    },
    "completion": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[0][:2]}}",
        "metric_list": [{"metric": "perplexity"}],
    },
}


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    task_directory = tmp_path_factory.mktemp("tasks")
    save_tiny_model(task_directory / "model")
    (task_directory / "items.jsonl").write_text("\n".join(map(json.dumps, ITEMS)))
    (task_directory / "tasks").mkdir()
    data = {
        "data_files": {"test": str(task_directory / "items.jsonl")},
        "cache_dir": str(task_directory / "cache"),
    }
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "query"}
    for name, definition in DEFINITIONS.items():
        (task_directory / "tasks" / f"{name}.yaml").write_text(
            json.dumps({"task": name} | common | definition)
        )
    group = {"group": "all", "task": ["choice"], "aggregate_metric_list": [{"metric": "acc"}]}
    unsafe = {"task": "unsafe", "unsafe_code": True} | common | DEFINITIONS["completion"]
    missing = common | {
        "task": "missing",
        "dataset_kwargs": {"data_files": str(task_directory / "missing.jsonl")},
    }
    for name, definition in {"all": group, "unsafe": unsafe, "missing": missing}.items():
        (task_directory / "tasks" / f"{name}.yaml").write_text(json.dumps(definition))
    return task_directory


@pytest.fixture
def run_eval(task_directory, monkeypatch, capsys):
    monkeypatch.chdir(task_directory)

    def run(line):
        capsys.readouterr()
        assert main(["eval", *line.split(), "--include-path", str(task_directory / "tasks")]) == 0
        return capsys.readouterr()

    return run


@torch.no_grad()
def is_correct(model, item):
    def compute_log_likelihood(choice):
        tokens = torch.tensor([make_tiny_tokenizer()(f"{item['query']} {choice}").input_ids])
        labels = tokens.clone()
        labels[:, : len(item["query"])] = -100
        return -model(tokens, labels=labels).loss * (len(choice) + 1)

    return max(item["choices"], key=compute_log_likelihood) == item["choices"][item["gold"]]


def test_the_sample_is_deterministic_and_uniform():
    sample = sample_items(1000, 100)
    assert sample == sample_items(1000, 100)
    assert len(set(sample)) == 100
    assert 400 < statistics.mean(sample) < 600
    assert sample_items(3, 100) == [0, 1, 2]


def test_accuracy_is_that_of_the_sampled_items(run_eval):
    model = make_tiny_model()
    answers = [is_correct(model, item) for item in ITEMS]
    sampled = [answers[index] for index in sample_items(30, 12)]
    assert sum(sampled) != sum(answers[:12])

    task = json.loads(run_eval("model --tasks choice --limit 12 --batch-size 4 --json").out)["tasks"][
        "choice"
    ]
    assert task["samples"] == 12
    expected = {"value": statistics.fmean(sampled), "stderr": statistics.stdev(sampled) / 12**0.5}
    assert task["metrics"] == {"acc": pytest.approx(expected)}


def test_the_table_has_columns_for_the_model_and_the_reference(run_eval):
    table = run_eval("model --reference model --tasks choice completion --limit 12").out
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines()}
    assert list(rows) == ["task", "choice", "completion"]
    assert rows["completion"][:2] == ["perplexity", "12"]
    assert rows["completion"][2:5] == rows["completion"][5:]


def test_a_group_has_its_own_row(task_directory):
    rows = TaskSet(["all"], include_path=task_directory / "tasks", limit=12).evaluate(
        Subject(task_directory / "model")
    )
    assert rows["all"]["samples"] == 12
    assert rows["all"]["metrics"]["acc"] == pytest.approx(rows["choice"]["metrics"]["acc"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hellaswog", "no task 'hellaswog' .similar: hellaswag"),
        ("missing", "cannot load missing: .*missing.jsonl"),
        ("unsafe", "runs code that the model writes"),
    ],
)
def test_a_task_that_cannot_run_is_rejected_without_a_model(task_directory, name, message):
    with pytest.raises(ValueError, match=message):
        TaskSet([name], include_path=task_directory / "tasks")


def test_a_quantized_model_scores_like_its_dequantized_copy_and_in_the_lm_eval_command(
    run_eval, task_directory
):
    save_random_checkpoint(
        task_directory / "quantized"
    )  # random indices, so the scores do not depend on the solver
    AutoModelForCausalLM.from_pretrained("quantized").dequantize().save_pretrained("dequantized")
    make_tiny_tokenizer().save_pretrained("dequantized")

    def get_scores(name):
        tasks = json.loads(run_eval(f"{name} --tasks choice,completion --json").out)["tasks"]
        return [
            tasks["choice"]["metrics"]["acc"]["value"],
            tasks["completion"]["metrics"]["perplexity"]["value"],
        ]

    quantized = get_scores("quantized")
    assert quantized == pytest.approx(get_scores("dequantized"), rel=1e-3)
    assert quantized != pytest.approx(get_scores("model"), rel=1e-2)

    lm_eval_flags = "--model hf --model_args pretrained=quantized --device cpu --tasks choice,completion"
    command = f"-m lm_eval {lm_eval_flags} --include_path tasks --output_path stock"
    subprocess.run([sys.executable, *command.split()], check=True)
    results = json.loads(next(task_directory.glob("stock/*/results_*.json")).read_text())["results"]
    assert [results["choice"]["acc,none"], results["completion"]["perplexity,none"]] == pytest.approx(
        quantized
    )


def test_task_results_reach_the_card_without_local_paths(run_eval, tmp_path):
    save_random_checkpoint(tmp_path, num_hidden_layers=1)
    run_eval(f"{tmp_path} --reference model --tasks choice --limit 10 --update-card")
    card = ModelCard.load(tmp_path / "README.md")
    task = TaskSet(["choice"], include_path=Path("tasks"), limit=10).evaluate(Subject(tmp_path))["choice"]
    assert [
        (result.dataset_name, result.metric_type, result.metric_value) for result in card.data.eval_results
    ] == [("choice", "acc", task["metrics"]["acc"]["value"])]
    assert "--reference REFERENCE --tasks choice --limit 10 --include-path TASKS --dtype float32" in card.text
    assert tmp_path.parent.name not in card.content + (tmp_path / "config.json").read_text()

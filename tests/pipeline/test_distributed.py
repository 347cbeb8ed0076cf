"""Two CPU processes. They are forked, since importing the libraries again would take most of the time."""

import multiprocessing
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checkpoints import assert_same_tensors, make_fast_config
from tiny import make_tiny_texts, save_tiny_model
from transformers_cosvq.checkpoint.files import summarize_directory
from transformers_cosvq.cli import main
from transformers_cosvq.runtime.store import DiskStore
from transformers_cosvq.sequential import block_quantizer

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork"),
]
BASE_COMMAND = (
    "quantize source --dataset text.txt --num-samples 24 --seq-len 32 --device cpu --solver-beam-width 2"
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model("source")
    Path("text.txt").write_text("\n\n".join(make_tiny_texts(48)))


def launch_processes(target):
    """Run `target(rank)` in two processes, and return their exit codes. Their stderr goes to `RANK.err`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def run_rank(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
        torch.set_num_threads(1)
        with Path(f"{rank}.err").open("w") as error_file, pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.stderr", error_file)
            exit_code = target(rank)
        os._exit(exit_code or 0)

    processes = [
        multiprocessing.get_context("fork").Process(target=run_rank, args=[rank]) for rank in range(2)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(240)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def make_command(flags):
    return lambda _: main(f"{BASE_COMMAND} {flags}".split())


@pytest.mark.parametrize(
    ("flags", "model_options"),
    [
        ("", {}),
        ("--recipe paper --bits 4 --solver-sweeps 1", {"num_hidden_layers": 1}),
        ("", {"model_type": "mixtral", "num_hidden_layers": 1, "num_local_experts": 3}),
    ],
    ids=["default", "paper", "experts"],
)
def test_two_processes_match_one(flags, model_options):
    save_tiny_model("source", **model_options)
    assert main(f"{BASE_COMMAND} {flags} --output one".split()) == 0
    missing_dataset = " --dataset absent.txt"  # only the main process reads it
    assert launch_processes(
        lambda rank: make_command(f"{flags} --output two{missing_dataset * rank}")(rank)
    ) == [0, 0]
    expected, actual = (summarize_directory(Path(name)) for name in ("one", "two"))
    assert actual["calibration"] == expected["calibration"]
    assert actual["held_out"]["tokens"] == expected["held_out"]["tokens"]
    assert actual["held_out"]["kl"] == pytest.approx(expected["held_out"]["kl"], rel=0.3)
    assert not list(Path().glob("*.partial"))


def test_the_hessian_includes_the_tokens_of_all_processes(monkeypatch):
    def save_and_interrupt(self, *arguments):
        statistics = collect_statistics(self, *arguments)
        torch.save((statistics.G, statistics.token_count), f"{os.environ.get('RANK', 'single')}.pt")
        raise KeyboardInterrupt

    collect_statistics = block_quantizer.BlockQuantizer._collect_statistics
    monkeypatch.setattr(block_quantizer.BlockQuantizer, "_collect_statistics", save_and_interrupt)
    assert main(f"{BASE_COMMAND} --output one".split()) == 130
    assert launch_processes(make_command("--output two")) == [130, 130]
    for rank in range(2):
        torch.testing.assert_close(torch.load(f"{rank}.pt"), torch.load("single.pt"))


def test_a_killed_process_ends_the_job_with_an_error_and_the_job_resumes():
    def run_with_rank_1_killed(rank):
        def save_or_kill(self, key, value):
            if rank == 1 and key == "blocks/1":
                os.kill(os.getpid(), signal.SIGKILL)
            save(self, key, value)

        save, DiskStore.save = DiskStore.save, save_or_kill
        return make_command("--output resumed")(rank)

    assert launch_processes(run_with_rank_1_killed) == [1, -signal.SIGKILL]
    assert "cosvq: error: lost another process" in Path("0.err").read_text()
    assert (
        launch_processes(make_command("--output resumed"))
        == launch_processes(make_command("--output uninterrupted"))
        == [0, 0]
    )
    assert_same_tensors(*(load_file(f"{name}/model.safetensors") for name in ("resumed", "uninterrupted")))


def test_processes_with_different_settings_are_refused():
    assert launch_processes(lambda rank: make_command(f"--output out --seed {rank}")(rank)) == [1, 1]
    assert "differ in their seed" in Path("0.err").read_text()


def test_from_pretrained_is_distributed_only_on_request():
    def quantize_rank(rank):
        torch.distributed.init_process_group("gloo")
        if rank == 0:
            AutoModelForCausalLM.from_pretrained("source", quantization_config=make_fast_config())
        model = AutoModelForCausalLM.from_pretrained(
            "source", quantization_config=make_fast_config(distributed=True)
        )
        torch.save(model.state_dict(), f"{rank}.pt")
        with suppress(RuntimeError):  # the other process may have exited
            torch.distributed.barrier()

    assert launch_processes(quantize_rank) == [0, 0]
    assert_same_tensors(torch.load("0.pt"), torch.load("1.pt"))
    with pytest.raises(ValueError, match="needs a process group"):
        AutoModelForCausalLM.from_pretrained("source", quantization_config=make_fast_config(distributed=True))

import json
import shutil
from pathlib import Path

import pytest

from transformers_cosvq.checkpoint.atomic import STAGING_NAME, open_transaction
from transformers_cosvq.checkpoint.output_directory import OutputDirectory

OLD = {"config.json": "old", "model.safetensors": "old", "stale.json": "old", "notes/a.txt": "mine"}
NEW = {"config.json": "new", "model.safetensors": "new", "templates/tools.jinja": "new"}
RENAME_COUNT = 6


def write_tree(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def read_tree(root):
    return {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*") if path.is_file()}


def commit_new_files(directory):
    with open_transaction(directory) as transaction:
        write_tree(transaction.staged, NEW)
        transaction.commit(NEW, ["stale.json"])


def test_a_commit_replaces_and_deletes_only_the_named_files(tmp_path):
    commit_new_files(write_tree(tmp_path, OLD))
    assert read_tree(tmp_path) == NEW | {"notes/a.txt": "mine"}


def test_a_new_directory_appears_only_with_the_commit(tmp_path):
    directory = tmp_path / "a" / "out"
    with open_transaction(directory) as transaction:
        write_tree(transaction.staged, NEW)
        assert not directory.exists()
    assert not any(tmp_path.iterdir())
    commit_new_files(directory)
    assert read_tree(tmp_path / "a") == {f"out/{name}": text for name, text in NEW.items()}


@pytest.mark.parametrize("failing_rename", range(RENAME_COUNT))
def test_an_interrupt_or_a_kill_at_any_rename_loses_nothing(tmp_path, monkeypatch, failing_rename):
    directory, killed = write_tree(tmp_path / "out", OLD), tmp_path / "killed"
    replace, calls = Path.replace, []

    def replace_or_interrupt(path, target):
        calls.append(path)
        if len(calls) == failing_rename + 1:
            shutil.copytree(directory, killed)
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        commit_new_files(directory)
    assert read_tree(directory) == OLD

    assert (killed / "config.json").exists() == (failing_rename == 0)  # a mixture has no config to load
    with open_transaction(killed):
        pass
    assert read_tree(killed) == OLD


def test_a_forged_journal_moves_nothing_outside_the_directory(tmp_path):
    staging = {"journal.json": json.dumps(["../outside.txt"]), "new/config.json": ""}
    write_tree(tmp_path / "out" / STAGING_NAME, staging)
    commit_new_files(write_tree(tmp_path, {"outside.txt": "mine"}) / "out")
    assert (tmp_path / "outside.txt").read_text() == "mine"


def test_two_saves_cannot_share_a_directory(tmp_path):
    with open_transaction(tmp_path), pytest.raises(OSError, match="another run is using"):
        commit_new_files(tmp_path)


def test_a_file_system_without_modes_is_no_error(tmp_path, monkeypatch):
    def raise_permission_error(*arguments):
        raise PermissionError

    monkeypatch.setattr(Path, "chmod", raise_permission_error)
    commit_new_files(tmp_path)
    assert read_tree(tmp_path) == NEW


@pytest.mark.parametrize("name", ["file", "file/out", "x" * 300], ids=["file", "under a file", "too long"])
def test_an_unusable_path_is_refused(tmp_path, name):
    with pytest.raises(OSError, match=name[:40]):
        commit_new_files(write_tree(tmp_path, {"file": "mine"}) / name)
    assert read_tree(tmp_path) == {"file": "mine"}


def test_two_runs_cannot_share_an_output(tmp_path):
    with OutputDirectory(str(tmp_path / "out"), False).lock():
        same_output = OutputDirectory(f"{tmp_path}/x/../out", True)
        with pytest.raises(OSError, match="another run is using the output"), same_output.lock():
            pass
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("config", [None, "not JSON", '{"quantization_config": {"quant_method": "gptq"}}'])
def test_the_command_replaces_only_a_cosvq_checkpoint(tmp_path, config, overwrite):
    write_tree(tmp_path, {"config.json": config} if config else {"notes.txt": "mine"})
    with pytest.raises(FileExistsError, match="neither empty nor") as error:
        OutputDirectory(str(tmp_path), overwrite).check_destination()
    assert "--overwrite" not in str(error.value)

"""Upload a quantized model's directory to the Hub, with its tokenizer and its card."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..publishing.hub import Repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="a directory that holds a CoS-VQ model")
    parser.add_argument("repo", help="the repository, such as me/my-model; it is created if absent")
    add_target_arguments(parser)


def add_target_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--private", action="store_true", help="upload only to a private repository")
    parser.add_argument("--branch", help="the branch to upload to, created if absent (default: main)")


def run(arguments: argparse.Namespace) -> None:
    from ..checkpoint.files import summarize_directory
    from ..checkpoint.tokenizer import load_tokenizer

    directory = arguments.directory.expanduser()
    summarize_directory(directory)  # refuses a damaged checkpoint before a repository is created
    load_tokenizer(directory, "save one into it")
    upload_checkpoint(open_repository(arguments.repo, arguments), directory, arguments)


def open_repository(repo_id: str, arguments: argparse.Namespace) -> "Repository":
    from ..checkpoint.remote import wrap_hub_errors
    from ..publishing.hub import Repository

    with wrap_hub_errors(f"cannot upload to {repo_id}"):
        return Repository(repo_id, private=arguments.private or None, revision=arguments.branch)


def upload_checkpoint(repository: "Repository", directory: Path, arguments: argparse.Namespace) -> None:
    from ..checkpoint.remote import wrap_hub_errors

    retry_command = ["cosvq", "push", str(directory), repository.id]
    retry_command += ["--private"] if arguments.private else []
    retry_command += ["--branch", arguments.branch] if arguments.branch else []
    with wrap_hub_errors(
        f"the upload failed, and the model is kept; try again with `{shlex.join(retry_command)}`"
    ):
        commit = repository.upload(directory, overwrite=True)
    print(f"Uploaded to {commit.commit_url}")

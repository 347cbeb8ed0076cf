"""Quantize a model and save it to a directory. Repeating the command resumes an interrupted run."""

import argparse
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import processes, push
from .arguments import add_dtype_argument, add_model_arguments
from .settings import add_config_arguments, build_config

if TYPE_CHECKING:
    from ..config import CosVQConfig
    from ..integrations.peft import AdapterSource

_SHARD_SIZE = "2GB"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "the directory or Hub id of a model, or of a PEFT adapter to merge")
    parser.add_argument(
        "--output", required=True, metavar="DIR", help="the output directory, written on success"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the CoS-VQ model that DIR holds")
    add_dtype_argument(parser, "the dtype of dense tensors and activations (default: the model's)")
    parser.add_argument("--prompt", metavar="TEXT", help="reload the saved model and print its answer")

    hub = parser.add_argument_group("publishing", "Log in with `hf auth login`, or set HF_TOKEN.")
    hub.add_argument("--push-to-hub", metavar="REPO", help="also upload the result to this repository")
    push.add_target_arguments(hub)

    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.prompt == "":
        raise ValueError("the prompt is empty")
    if arguments.push_to_hub is None and (arguments.private or arguments.branch):
        raise ValueError("--private and --branch need --push-to-hub")
    config = build_config(arguments)

    from ..checkpoint.files import summarize_directory
    from ..checkpoint.output_directory import OutputDirectory
    from ..checkpoint.quality import get_quality_error
    from ..checkpoint.summary import format_summary
    from ..evaluation.subject import Subject
    from ..integrations.peft import find_adapter
    from ..pipeline.run_plan import resolve_compute_device
    from ..pipeline.text import check_dataset
    from .generate import print_answer

    output = OutputDirectory(arguments.output, arguments.overwrite)
    if config.work_dir and output.contains(config.work_dir):
        raise ValueError(f"--work-dir {config.work_dir} is inside the output; choose another directory")
    config.work_dir, config.output_directory = config.work_dir or output.workspace, output.path
    with ExitStack() as stack:
        if processes.is_main_process(config.distributed):
            stack.enter_context(output.lock())
            output.check_destination()
        distributed = stack.enter_context(processes.join_process_group(config.distributed, config.device))
        adapter, repository = find_adapter(arguments.model, arguments.revision), None
        config.tokenizer = _check_source(arguments, adapter)
        if distributed.is_main_process and arguments.push_to_hub is not None:
            check_dataset(config.dataset)  # so that a mistyped name leaves no empty repository
            repository = push.open_repository(arguments.push_to_hub, arguments)
        with output.open_offload_directory(config.work_dir, distributed) as offload_directory:
            model = _quantize(arguments, config, adapter, offload_directory)
            if distributed.is_main_process:
                output.check_destination()  # the directory may have changed during the run
                model.save_pretrained(output.path, max_shard_size=_SHARD_SIZE)
            dropped_files = model.hf_quantizer.dropped_files
            del model
    if not distributed.is_main_process:
        return

    summary = summarize_directory(output.path)
    print(format_summary(summary, dropped_files))
    print(f"Saved to {output.path}", flush=True)
    if message := get_quality_error(summary["held_out"]):
        raise ValueError(message)
    if repository is not None:
        push.upload_checkpoint(repository, output.path, arguments)
    if arguments.prompt is not None:
        device = str(resolve_compute_device(config.device))
        print_answer(Subject(output.path, device=device, dtype=arguments.dtype), arguments.prompt)


def _check_source(arguments: argparse.Namespace, adapter: "AdapterSource | None") -> Any:
    """Refuse what the source's config shows to be unusable, before any download. Return the tokenizer."""
    from ..checkpoint.tokenizer import load_tokenizer
    from ..integrations.peft import load_adapter_tokenizer
    from ..modeling.loading import get_source_class, load_config
    from ..modeling.source import check_not_quantized
    from .generate import encode_prompt

    name, revision = (
        (adapter.base_name, adapter.base_revision) if adapter else (arguments.model, arguments.revision)
    )
    model_config = load_config(name, revision=revision)
    check_not_quantized(model_config.to_dict())
    source_class = get_source_class(model_config)
    if arguments.tokenizer is not None:
        tokenizer = load_tokenizer(arguments.tokenizer)
    else:
        tokenizer = load_adapter_tokenizer(adapter) if adapter else load_tokenizer(name, revision=revision)
    if arguments.prompt is not None:
        if hasattr(source_class, "can_generate") and not source_class.can_generate():
            raise ValueError(f"--prompt needs a model that generates text, not {source_class.__name__}")
        encode_prompt(arguments.prompt, tokenizer, model_config)
    return tokenizer


def _quantize(
    arguments: argparse.Namespace,
    config: "CosVQConfig",
    adapter: "AdapterSource | None",
    offload_directory: Path,
) -> Any:
    from ..integrations.peft import load_merged_model
    from ..integrations.transformers.quantizer import CosVQHfQuantizer
    from ..modeling.loading import get_source_class, load_model

    if adapter is not None:
        model = load_merged_model(adapter, arguments.dtype)
        CosVQHfQuantizer(config, pre_quantized=False).quantize_loaded(model, adapter=adapter.location)
        return model
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # it warns of any offloading
    return load_model(
        arguments.model,
        get_source_class,
        quantization_config=config,
        dtype=arguments.dtype,
        revision=arguments.revision,
        device_map={"": "disk"},
        offload_folder=str(offload_directory),
    )

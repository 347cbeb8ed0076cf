"""CoS-VQ, through `from_pretrained`. The checkpoint is kept, and the scored weights are loaded from it."""

from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from transformers_cosvq import CosVQConfig
from transformers_cosvq.format.layer_spec import parse_layer_specs

from .job import DriverResult, Job, compute_probe_loss, get_cpu_seconds, get_versions, load_original


def main(job: Job) -> None:
    tokens, checkpoint = job.tokens, Path(job.cache_directory, job.name)
    sequences, seq_len = tokens.shape
    config = CosVQConfig(
        **job.settings,
        dataset=job.data,
        num_samples=sequences,
        seq_len=seq_len,
        seed=job.seed,
        head_bits=16,
        device="cpu",
    )
    start = get_cpu_seconds()
    quantized = AutoModelForCausalLM.from_pretrained(
        job.model, dtype=torch.float32, quantization_config=config
    )
    seconds = get_cpu_seconds() - start
    quantized.save_pretrained(checkpoint)

    model = load_original(str(checkpoint))
    saved = model.config.quantization_config
    if saved.calibration["sha256"] != job.tokens_sha256:
        raise ValueError("CoS-VQ calibrated on different tokens than the peers")
    stored_bytes = sum(spec.stored_bytes for spec in parse_layer_specs(saved.layers).values())
    details = {"config": {key: value for key, value in saved.to_dict().items() if key != "layers"}}
    loss = compute_probe_loss(model, tokens)
    driver_result = DriverResult(stored_bytes, loss, seconds, get_versions("transformers-cosvq"), details)

    # Norms and biases are included, because distillation may have changed them.
    model.dequantize()
    head = model.get_output_embeddings()
    tensors = {
        name: tensor
        for prefix, module in model.named_modules()
        if module is not head and not isinstance(module, nn.Embedding)
        for name, tensor in module.named_parameters(prefix, recurse=False)
    }
    job.write_result(tensors, driver_result)


if __name__ == "__main__":
    main(Job.read())

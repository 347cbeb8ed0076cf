"""AutoRound, saved in its native format and reloaded."""

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoRoundConfig, AutoTokenizer

from .job import (
    DriverResult,
    Job,
    compute_probe_loss,
    count_packed_bytes,
    extract_weights,
    get_cpu_seconds,
    get_versions,
    load_original,
)


def main(job: Job) -> None:
    tokens = job.tokens
    quantizer = AutoRound(
        load_original(job.model),
        AutoTokenizer.from_pretrained(job.model),
        dataset=list(tokens.split(1)),
        nsamples=tokens.shape[0],
        seqlen=tokens.shape[1],
        seed=job.seed,
        device_map="cpu",
        amp=False,
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
        **job.settings,
    )
    start = get_cpu_seconds()
    _, saved = quantizer.quantize_and_save(str(job.get_path("checkpoint")), format="auto_round")
    seconds = get_cpu_seconds() - start

    original = load_original(job.model)
    model = AutoModelForCausalLM.from_pretrained(
        saved, dtype=torch.float32, device_map="cpu", quantization_config=AutoRoundConfig(backend="torch")
    )
    torch.nn.Module.float(model)  # its loader forces FP16, and transformers refuses `model.float()`
    stored_bytes = count_packed_bytes(original, model.get_submodule)
    driver_result = DriverResult(
        stored_bytes, compute_probe_loss(model, tokens), seconds, get_versions("auto-round")
    )
    job.write_result(extract_weights(original, model.get_submodule), driver_result)


if __name__ == "__main__":
    main(Job.read())

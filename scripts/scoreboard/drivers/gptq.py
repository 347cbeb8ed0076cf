"""GPTQ, as the gptqmodel package implements it."""

import os

import torch
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.quantization import FORMAT, GPTQConfig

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

BATCH_SIZE = 4


def main(job: Job) -> None:
    # Its loader needs two workers, and on two cores its default is one.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    # The older format shifts the zero points, and layers compute wrongly with it until they are reloaded.
    config = GPTQConfig(**job.settings, format=FORMAT.GPTQ_V2, device="cpu", offload_to_disk=False)
    quantizer = GPTQModel.load(job.model, config, dtype=torch.float32)
    samples = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in job.tokens.tolist()]
    start = get_cpu_seconds()
    quantizer.quantize(samples, batch_size=BATCH_SIZE, backend=BACKEND.GPTQ_TORCH)
    seconds = get_cpu_seconds() - start

    original, model = load_original(job.model), quantizer.model.eval()
    stored_bytes = count_packed_bytes(original, model.get_submodule)
    driver_result = DriverResult(
        stored_bytes, compute_probe_loss(model, job.tokens), seconds, get_versions("gptqmodel")
    )
    job.write_result(extract_weights(original, model.get_submodule), driver_result)


if __name__ == "__main__":
    main(Job.read())

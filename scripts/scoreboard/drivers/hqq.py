"""HQQ, which reads no calibration text."""

import torch
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

from .job import (
    DriverResult,
    Job,
    compute_probe_loss,
    extract_weights,
    find_decoder_layers,
    get_cpu_seconds,
    get_versions,
    load_original,
    transpose_if_conv1d,
)


def main(job: Job) -> None:
    original, model = load_original(job.model), load_original(job.model)
    config = BaseQuantizeConfig(**job.settings)
    start, stored_bytes = get_cpu_seconds(), 0
    for name, layer in find_decoder_layers(original).items():
        weight = transpose_if_conv1d(layer, layer.weight.data).contiguous()
        quantized = HQQLinear.from_weights(weight, layer.bias, config, torch.float32, "cpu")
        stored_bytes += quantized.W_q.nbytes
        # HQQ stores these in its compute dtype, which is FP16 by default.
        for key in ("scale", "zero"):
            stored = quantized.meta[key].half()
            quantized.meta[key] = stored.float()
            stored_bytes += stored.nbytes
        model.set_submodule(name, quantized)
    seconds = get_cpu_seconds() - start

    driver_result = DriverResult(
        stored_bytes, compute_probe_loss(model, job.tokens), seconds, get_versions("hqq")
    )
    job.write_result(extract_weights(original, model.get_submodule), driver_result)


if __name__ == "__main__":
    main(Job.read())

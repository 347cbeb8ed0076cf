"""Distillation of the original model into the scales, norms and biases of the quantized model."""

"""Block-by-block quantization: activations, Hessians, sensitivity, recipes and embedding tables."""

"""Pure tensor functions that quantize one matrix, in the notation of `docs/method.md`.

    W  weights [rows, n], in positions of d columns    G  Hessian of the layer's inputs [n, n]
    k  codebook indices [rows, positions]              L  Cholesky factor of G
    s  scales [rows, groups]                           group  positions that share a scale

`sequential/matrix_solver.py` calls them in order, and `cosvq_kernels` selects the kernels.
"""

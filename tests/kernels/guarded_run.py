"""Runs kernels on the format's extremes, with every tensor adjacent to a guard page.

The argument is "cpu" or, under TRITON_INTERPRET=1, "triton".
"""

import ctypes
import mmap
import sys
from itertools import product

import torch

import cosvq_kernels
from cosvq_kernels import CHAINED, FREE, INT8, SIGNED, reference
from cosvq_kernels.layout import round_up
from matrices import make_random_matrix

PAGE_SIZE = mmap.PAGESIZE
# rows, columns, dim, rotation, group, format
MATRIX_CASES = [
    (1, 1, 8, 1, 0, SIGNED),
    (33, 8, 3, 15, 4, SIGNED),
    (32, 104, 6, 1024, 1 << 21, SIGNED),
    (31, 56, 5, 7, 1, FREE),
    (1, 8, 6, 2, 3, FREE),
    (33, 136, 1, 48, 0, INT8),
]
WIDEST_ROTATION = (2, 3, 4, 15 * 1024, 8, SIGNED)
# One step, so that the history precedes the indices; two steps in two tiles; and the portable kernel.
CHAINED_CASES = [(1, 1, 8, 1, 0, CHAINED), (33, 24, 4, 8, 4, CHAINED), (33, 56, 3, 7, 1, CHAINED)]


def copy_with_guard_pages(tensor, at_end):
    if not tensor.numel():
        return tensor
    size = round_up(tensor.nbytes, PAGE_SIZE)
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * PAGE_SIZE), dtype=torch.uint8)
    for offset in (0, PAGE_SIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + offset), PAGE_SIZE, 0) == 0
    start = PAGE_SIZE + (size - tensor.nbytes) * at_end
    # The storage must cover only the tensor, since Triton's interpreter copies whole storages.
    copy = torch.frombuffer(memory.numpy(), dtype=tensor.dtype, count=tensor.numel(), offset=start)
    return copy.view(tensor.shape).copy_(tensor)


def is_close(actual, expected, tolerance):
    return (actual.double() - expected).norm() <= tolerance * expected.double().norm()


def check_kernels(kernels, case, at_end):
    """Use the last codeword and the largest scales if `at_end`, else the first and the smallest."""
    matrix = make_random_matrix(*case)
    matrix.indices.fill_(255 * at_end)
    matrix.scales.fill_(65504 if at_end else 2.0**-24)
    matrix.column_scale.fill_(-65504 if at_end else 2.0**-24)
    matrix = matrix.map_tensors(lambda tensor: copy_with_guard_pages(tensor, at_end))
    rows, columns = case[:2]
    for token_count, dtype in ((1, torch.bfloat16), (5, torch.float32)):
        x = copy_with_guard_pages(
            torch.linspace(1, 2, token_count * columns).view(token_count, columns).to(dtype), at_end
        )
        expected = reference.linear(x.float(), matrix, None)
        assert is_close(kernels.linear(x, matrix, None), expected, 0.05), (case, at_end, dtype)
    selected_rows = torch.tensor([0, rows - 1])
    assert is_close(
        kernels.select_rows(selected_rows, matrix), reference.dequantize(matrix)[selected_rows], 1e-4
    ), case

    # Loading rejects these values, but memory safety must not depend on that.
    matrix.codebook.fill_(-128 if matrix.format is not FREE else torch.nan)
    matrix.scales.fill_(torch.inf)
    kernels.linear(x, matrix, None)


if __name__ == "__main__":
    kernels, cases = cosvq_kernels, product([*MATRIX_CASES, *CHAINED_CASES, WIDEST_ROTATION], (False, True))
    if sys.argv[1] == "triton":
        from triton_device import gpu, launch

        # The interpreter is slow, so it gets fewer cases and no self-check.
        kernels, launch.check_once, cases = gpu, lambda *_: True, product(MATRIX_CASES, [True])
    for case, at_end in cases:
        check_kernels(kernels, case, at_end)
        print("passed", case, at_end)

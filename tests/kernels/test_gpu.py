"""The fused Triton kernels against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import cosvq_kernels
from cosvq_kernels import CHAINED, FREE, INT8, SIGNED, gpu, reference
from cosvq_kernels.codebook import A, B
from cosvq_kernels.layout import round_up
from cosvq_kernels.rotation import rotate
from matrices import DIMS, compute_relative_error, make_random_matrix
from triton_device import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    INTERPRETED,
    MARKS,
    assert_matches_reference,
    clear_self_checks,
    make_matrix,
    needs_gpu,
    needs_two_gpus,
    randn,
)

# isort: split
from triton.runtime.interpreter import interpreter_builder

from cosvq_kernels.gpu import decode, expand, launch, transform
from cosvq_kernels.gpu.batch import BatchKernel
from cosvq_kernels.gpu.decode import DecodeKernel
from cosvq_kernels.gpu.launcher import Launcher

pytestmark = MARKS


def wrap_kernel(kernel):
    """Return a `linear` function without the self-check, which doubles the interpreter's time."""
    return lambda x, matrix, bias: kernel(x, matrix)(x, matrix, bias)


run_unchecked, run_decode, run_batch = (
    wrap_kernel(launch.choose_kernel),
    wrap_kernel(DecodeKernel),
    wrap_kernel(BatchKernel),
)
run_checked = gpu.linear


@pytest.fixture(autouse=True)
def fewer_interpreted_programs(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(decode, "_MIN_ROWS_FOR_LARGE_BLOCKS", 20)


@pytest.fixture
def cleared_self_checks():
    clear_self_checks()


@pytest.mark.parametrize(
    ("dim", "group", "rows"), [(3, 0, 29), (4, 8, 29), (5, 0, 29), (6, 0, 19), (8, 4, 29)]
)
@pytest.mark.parametrize("weight_format", [SIGNED, CHAINED])
def test_decode(dim, group, rows, weight_format):
    matrix = make_matrix(rows, 100, dim, group=group, weight_format=weight_format)
    assert_matches_reference(run_decode, randn(1, 100, dtype=FP16), matrix, randn(rows, dtype=FP16))


def test_decode_of_two_tokens():
    assert_matches_reference(run_decode, randn(2, 12, dtype=FP16), make_matrix(20, 12, 3, 1))


def test_decode_across_spans():
    # Each span has its own scale, and steps of 24 columns straddle the spans' edges.
    x = randn(1, 2100) * torch.tensor([1, 5, 0.2], device=DEVICE).repeat_interleave(1024)[:2100]
    assert_matches_reference(run_decode, x.half(), make_matrix(20, 2100, rotation=1))


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("weight_format", [SIGNED, CHAINED, FREE])
def test_batches_are_accurate_to_float32(dim, weight_format):
    matrix = make_matrix(45, 100, dim, group=7 * (dim % 2), weight_format=weight_format)
    assert_matches_reference(run_unchecked, randn(5, 100), matrix, randn(45))


@pytest.mark.parametrize(
    ("token_count", "rows", "columns", "kernel"),
    [
        (5, 70, 48, "batch 64 x 16"),
        (5, 33, 900, "split batch 64 x 16"),
        (70, 33, 48, "batch 64 x 64"),
        (260, 130, 48, "batch 128 x 128"),
    ],
)
def test_every_block_size(token_count, rows, columns, kernel):
    x, matrix = randn(token_count, columns, dtype=FP16), make_matrix(rows, columns, rotation=1)
    assert launch.choose_kernel(x, matrix).name == kernel
    assert_matches_reference(run_unchecked, x, matrix, randn(rows))


@pytest.mark.parametrize(
    ("token_count", "dtype", "group", "kernel"),
    [
        (4, FP16, 4, "decode"),
        (5, FP16, 0, "batch 64 x 16"),
        (1, FP32, 0, "batch 64 x 16"),
        (1, BF16, 3, "batch 64 x 16"),
        (1024, BF16, 0, "prefill"),
    ],
)
@pytest.mark.parametrize("weight_format", [SIGNED, CHAINED])
def test_kernel_selection(token_count, dtype, group, kernel, weight_format):
    matrix = make_matrix(20, 96, group=group, weight_format=weight_format)
    assert launch.choose_kernel(randn(token_count, 96, dtype=dtype), matrix).name == kernel


@pytest.fixture
def checked_loads(monkeypatch):
    """In the interpreter, assert that every unmasked load reads one of the launch's tensors."""
    if not INTERPRETED:
        yield
        return
    address_ranges, load_counts = [], []
    original_launch, original_load = Launcher.__call__, interpreter_builder.create_masked_load

    def record_launch(launcher, *tensors):
        address_ranges[:] = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if t is not None]
        original_launch(launcher, *tensors)

    def check_load(pointers, mask, *arguments):
        addresses = pointers.data[mask.data.astype(bool)]
        is_inside = np.any([(start <= addresses) & (addresses < stop) for start, stop in address_ranges], 0)
        assert is_inside.all(), "a load is out of bounds"
        load_counts.append(addresses.size)
        return original_load(pointers, mask, *arguments)

    monkeypatch.setattr(Launcher, "__call__", record_launch)
    monkeypatch.setattr(interpreter_builder, "create_masked_load", check_load)
    yield
    assert sum(load_counts) > 0


@pytest.mark.usefixtures("checked_loads")
@pytest.mark.parametrize(
    ("rows", "step_count"),
    # 67 steps span two blocks of the decode kernel, and several splits of the batch kernel.
    [(33, 1), (20, 67)],
)
class TestChainHistory:
    """The history is zero at the start of a tile, and continues across blocks, splits and scale groups."""

    @pytest.fixture
    def matrix(self, rows, step_count):
        return make_matrix(rows, 12 * step_count - 1, 3, 1, 8, CHAINED)

    def test_decode(self, matrix):
        assert_matches_reference(run_decode, randn(2, matrix.layout.columns, dtype=FP16), matrix)

    def test_batch(self, matrix, step_count):
        x = randn(2, matrix.layout.columns)
        assert BatchKernel(x, matrix).name.startswith("split") == (step_count == 67)
        assert_matches_reference(run_batch, x, matrix)

    def test_prefill(self, matrix):
        x = randn(2, matrix.layout.columns, dtype=BF16)
        assert_matches_reference(wrap_kernel(expand.PrefillKernel), x, matrix, rounding_count=3)

    def test_row_lookup(self, matrix, rows):
        selected_rows = torch.tensor([0, rows - 1], device=DEVICE)
        expected = reference.select_rows(selected_rows, matrix)
        assert compute_relative_error(expand.select_rows(selected_rows, matrix), expected) < 1e-6


def test_chained_matrix_passes_the_self_check(cleared_self_checks):
    matrix = make_matrix(20, 100, weight_format=CHAINED)
    assert_matches_reference(run_checked, randn(1, 100, dtype=FP16), matrix)


def test_chained_levels_at_the_limit():
    matrix = make_matrix(32, 40, 3, 1, weight_format=CHAINED)
    matrix.codebook.zero_()
    matrix.codebook[:2] = torch.tensor([63, -64] * 8)
    assert_matches_reference(run_decode, randn(1, 40, dtype=FP16), matrix)
    assert_matches_reference(run_batch, randn(1, 40), matrix)


@pytest.mark.parametrize(
    ("token_count", "columns", "dtype", "kernel"),
    [(1, 1030, FP16, "decode"), (2, 270, FP16, "split batch 64 x 16"), (5, 130, FP32, "batch 64 x 16")],
)
def test_int8_weights(token_count, columns, dtype, kernel):
    x, matrix = randn(token_count, columns, dtype=dtype), make_matrix(45, columns, 1, 2, 0, INT8)
    assert launch.choose_kernel(x, matrix).name == kernel
    assert_matches_reference(run_unchecked, x, matrix, randn(45))


@pytest.mark.parametrize(
    ("group", "weight_format"), [(1, SIGNED), (21, SIGNED), (1001, SIGNED), (4, FREE), (21, FREE)]
)
def test_one_token_with_any_group(group, weight_format):
    assert_matches_reference(
        run_unchecked, randn(1, 200, dtype=FP16), make_matrix(32, 200, 8, 8, group, weight_format)
    )


@pytest.mark.parametrize(
    ("columns", "rotation"), [(1, 1), (1, 16), (7, 2), (100, 128), (100, 48), (576, 576)]
)
def test_any_width(columns, rotation):
    assert_matches_reference(run_decode, randn(1, columns, dtype=FP16), make_matrix(20, columns, 6, rotation))
    assert_matches_reference(
        run_unchecked, randn(2, columns), make_matrix(20, columns, 8, rotation, weight_format=FREE)
    )


def restore_column_order(stored, dim, chunk):
    return stored.view(len(stored), -1, dim, 2, chunk // 2).permute(0, 1, 4, 3, 2).flatten(1)


@pytest.mark.parametrize(
    ("columns", "rotation"),
    [(20, 7), (1100, 10), (1100, 48), (1152, 576), (1536, 1536), (2048, 1024), (7200, 7168), (50, 15 * 64)],
)
def test_input_transforms(columns, rotation):
    x, matrix = randn(1, columns), make_matrix(1, columns, 6, rotation)
    layout = matrix.layout
    expected = rotate(x * matrix.column_scale, layout)

    stored, scales = transform.FloatTransform(1, layout, 16, round_up(layout.padded_columns, 96))(
        x, matrix.column_scale
    )
    actual = restore_column_order(stored, 6, 16) * scales
    assert compute_relative_error(actual[:, : layout.padded_columns], expected) < 1e-6
    assert not actual[:, layout.rotated_columns :].any()

    to_int16 = transform.Int16Transform(1, layout)
    buffer = to_int16(x, matrix.column_scale)[None]
    stored, scales = buffer[:, : layout.padded_columns], buffer[:, -8 * to_int16.span_count :].view(FP32)
    span = torch.arange(layout.padded_columns, device=DEVICE) // 24 * 24 // 1024
    assert compute_relative_error(restore_column_order(stored, 6, 4) * scales[:, span], expected) < 1e-4


def test_levels_at_the_limit_whose_terms_exceed_it():
    matrix = make_matrix(32, 40, 5, rotation=1)
    matrix.codebook.zero_()
    matrix.codebook[A, 0] = torch.tensor([63, -64] * 8)
    matrix.codebook[A, 2] = torch.tensor([127, 100] * 8)
    matrix.codebook[B, 2] = torch.tensor([-128, -70] * 8)
    assert_matches_reference(run_decode, randn(1, 40, dtype=FP16), matrix)
    assert_matches_reference(run_unchecked, randn(1, 40), matrix)


@pytest.mark.parametrize("kernel", [run_decode, run_batch], ids=["decode", "batch"])
class TestRange:
    def test_bfloat16_far_outside_float16(self, kernel):
        x = randn(2, 48) * torch.tensor([[1e25], [1e-25]], device=DEVICE)
        assert_matches_reference(kernel, x.bfloat16(), make_matrix(32, 48, 3, 16))

    def test_float16_that_rotation_takes_out_of_range(self, kernel):
        matrix = make_matrix(32, 120, 8, 120, group=4)
        matrix.column_scale.sign_()
        matrix.scales.mul_(1e-5)
        assert_matches_reference(kernel, matrix.column_scale[None] * 60000, matrix)

    @pytest.mark.filterwarnings("ignore:invalid value")
    def test_zero_and_non_finite_tokens_do_not_affect_other_tokens(self, kernel):
        x = torch.zeros(3, 12, dtype=FP16, device=DEVICE)
        x[1:, 5] = torch.tensor([torch.nan, torch.inf])
        y = kernel(x, make_matrix(32, 12, 3, 1), None)
        assert not y[0].any()
        assert not y[1:].isfinite().any()


@pytest.mark.parametrize(("dtype", "bias_dtype"), [(BF16, BF16), (FP16, torch.float64), (FP32, FP16)])
def test_views_and_biases(dtype, bias_dtype):
    matrix = make_matrix(20, 24, 4, 8, weight_format=FREE)
    shifted = torch.cat([matrix.indices[:1], matrix.indices])[1:]
    x = randn(3, 48, 2, dtype=dtype).permute(2, 0, 1)[..., ::2]
    assert_matches_reference(
        run_checked, x, replace(matrix, indices=shifted), randn(40, dtype=bias_dtype)[::2]
    )


@pytest.mark.parametrize("shape", [(0,), (2, 0), ()])
def test_leading_dimensions(shape):
    assert run_checked(randn(*shape, 24), make_matrix(20, 24, weight_format=FREE), None).shape == (*shape, 20)


@pytest.mark.usefixtures("cleared_self_checks")
class TestSelfCheck:
    def patch_kernel(self, monkeypatch, kernel, implementation):
        monkeypatch.setattr(kernel, "__call__", staticmethod(implementation))

    def test_a_variant_is_checked_once(self, monkeypatch):
        launches = []
        self.patch_kernel(
            monkeypatch, BatchKernel, lambda *operands: launches.append(1) or reference.linear(*operands)
        )
        for token_count in (1, 2, 3, 3):
            run_checked(randn(token_count, 24), make_matrix(20, 24, weight_format=FREE), None)
        assert len(launches) == 5

    def test_the_check_does_not_modify_operands_or_random_state(self, monkeypatch):
        self.patch_kernel(monkeypatch, DecodeKernel, reference.linear)
        x, matrix, bias = randn(3, 24, dtype=FP16), make_matrix(300, 24), randn(300)
        state = torch.get_rng_state()
        assert torch.equal(
            run_checked(x, matrix, bias), reference.linear(randn(3, 24).half(), matrix, randn(300))
        )
        assert torch.equal(state, torch.get_rng_state())

    @pytest.mark.parametrize(
        "wrong_kernel",
        [
            lambda x, matrix, bias: reference.linear(x, matrix, bias).flip(0),
            lambda x, matrix, bias: reference.linear(x, matrix, None),
            lambda x, matrix, bias: reference.linear(x, matrix, bias) * (torch.arange(300).to(x) < 290),
        ],
        ids=["token_count", "bias", "last rows"],
    )
    def test_a_wrong_kernel_is_rejected_on_every_call(self, monkeypatch, wrong_kernel):
        self.patch_kernel(monkeypatch, DecodeKernel, wrong_kernel)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="decode kernel disagrees with the PyTorch reference"):
                run_checked(randn(2, 24, dtype=FP16), make_matrix(300, 24), randn(300))


def test_empty_kernel_launches():
    launch.launch_empty_kernel()


@needs_gpu
def test_the_operator_does_not_fall_back():
    assert gpu._load_kernels(torch.cuda.current_device()) is launch


@needs_gpu
@pytest.mark.parametrize("token_count", [1, 8, 100, 2048])
@pytest.mark.parametrize(
    ("rows", "columns", "rotation"), [(1536, 576, 576), (1024, 4096, 1024), (4096, 14336, 7168)]
)
@pytest.mark.parametrize("weight_format", [SIGNED, CHAINED])
def test_real_sizes_are_correct_and_deterministic(token_count, rows, columns, rotation, weight_format):
    x = randn(token_count, columns, dtype=BF16)
    matrix = make_matrix(rows, columns, rotation=rotation, weight_format=weight_format)
    assert_matches_reference(cosvq_kernels.linear, x, matrix, rounding_count=1 if token_count < 1024 else 2)
    assert torch.equal(cosvq_kernels.linear(x, matrix), cosvq_kernels.linear(x, matrix))


@needs_gpu
@pytest.mark.parametrize("token_count", [1, 8])
@pytest.mark.parametrize(("dim", "weight_format"), [(1, INT8), (3, SIGNED), (3, CHAINED)])
def test_real_heads(token_count, dim, weight_format):
    matrix = make_matrix(32000, 2560, dim, 2560, 0, weight_format)
    assert_matches_reference(cosvq_kernels.linear, randn(token_count, 2560, dtype=BF16), matrix)


@needs_gpu
@pytest.mark.parametrize("token_count", [1, 8])
def test_graph_capture_before_the_check(token_count, cleared_self_checks):
    x, matrix = randn(token_count, 1024, dtype=BF16), make_matrix(256, 1024, rotation=576)
    run_unchecked(x, matrix, None)
    gpu._load_kernels(x.get_device())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = cosvq_kernels.linear(x, matrix)
    x.copy_(randn(token_count, 1024, seed=5))
    graph.replay()
    assert torch.equal(y, cosvq_kernels.linear(x, matrix))


@needs_gpu
def test_torch_compile_before_any_other_call(cleared_self_checks):
    x, matrix = randn(1, 1408, dtype=BF16), make_matrix(256, 1408, rotation=1408)
    compiled = torch.compile(
        lambda x: cosvq_kernels.linear(x, matrix), mode="reduce-overhead", fullgraph=True
    )
    for _ in range(3):
        assert torch.equal(compiled(x), cosvq_kernels.linear(x, matrix))


@needs_two_gpus
def test_a_gpu_other_than_the_current_one():
    assert_matches_reference(
        cosvq_kernels.linear, randn(1, 100).to("cuda:1"), make_random_matrix(40, 100, device="cuda:1")
    )

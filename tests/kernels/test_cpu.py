import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import torch
from llvmlite import binding, ir

import cosvq_kernels
from cosvq_kernels import CHAINED, FREE, INT8, SIGNED, cpu, reference
from cosvq_kernels.cpu import shuffle, targets, workers
from cosvq_kernels.cpu.decoders import build_decoder
from cosvq_kernels.cpu.ir import I32, I64, Emitter, Vector
from matrices import DIMS, compute_relative_error, make_random_matrix

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 1.2e-2}
HAS_AVX2 = "avx2" in targets.list_available_targets()


@dataclass(frozen=True)
class EmulatedTarget(targets.Target):
    """Any register width and the byte dot product, built from AVX2 and plain IR, so that the code paths of
    every target run on any x86 machine."""

    real: targets.Target

    def is_supported(self, *machine):
        return True

    def split_selectors(self, emit, packed):
        return self.real.split_selectors(emit, packed)

    def shuffle(self, emit, table, nibbles):
        if isinstance(self.real, targets.Neon):  # `tbl` returns 0 for an index above 15
            nibbles = emit.select(
                emit.icmp_unsigned(">", nibbles, nibbles.type(15)), nibbles.type(128), nibbles
            )
        return self._run_on_avx2_halves(emit, "shuffle", table, nibbles)

    def add_products(self, emit, sums, weights, x):
        if not self.has_dot:
            return self._run_on_avx2_halves(emit, "add_products", sums, weights, x)
        wide = Vector(I32, self.width)
        products = emit.mul(emit.zext(weights, wide), emit.sext(x, wide))
        for byte in range(4):
            sums = emit.add(sums, emit.permute(products, list(range(byte, self.width, 4))))
        return sums

    def _run_on_avx2_halves(self, emit, name, *operands):
        def get_half(vector, first):
            count = vector.type.count
            return emit.permute(
                vector, [(first * count // 2 + i) % count for i in range(count * 32 // self.width)]
            )

        operation = getattr(targets.TARGETS["avx2"], name)
        low, high = (operation(emit, *(get_half(operand, first) for operand in operands)) for first in (0, 1))
        lanes = operands[0].type.count
        return emit.shuffle_vector(low, high, Vector(I32, lanes)(list(range(lanes))))


@pytest.fixture
def target(request, monkeypatch):
    name = request.param
    targets.get_default_target()  # raises if the environment asks for an unavailable kernel
    if name not in targets.list_available_targets():
        if not HAS_AVX2:
            pytest.skip("needs an x86 CPU with AVX2")
        real, name = targets.TARGETS[name], f"emulated_{name}"
        monkeypatch.setitem(targets.TARGETS, name, EmulatedTarget(real.width, real.has_dot, real))
    monkeypatch.setattr(cpu, "get_default_target", lambda: name)
    return name


def sample_gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_matches_reference(x, matrix, bias=None):
    actual = cosvq_kernels.linear(x, matrix, bias)
    expected = x.double() @ cosvq_kernels.dequantize(matrix).double().T + (0 if bias is None else bias)
    assert actual.dtype == x.dtype and actual.shape == expected.shape
    assert compute_relative_error(actual, expected) < TOLERANCE[x.dtype]


# Every dim on the native targets, and a sample of the others, which are emulated if necessary.
NATIVE_TARGETS = ("neon_dot" if "neon_dot" in targets.list_available_targets() else "avx2", "portable")
OTHER_TARGET_CASES = [
    ("avx512_vnni", 6),
    ("avx512_vnni", 3),
    ("avx512", 6),
    ("avx2_vnni", 5),
    ("neon_dot", 4),
]
TARGET_CASES = list(
    dict.fromkeys([*((name, dim) for name in NATIVE_TARGETS for dim in DIMS), *OTHER_TARGET_CASES])
)


@pytest.mark.parametrize(("target", "dim"), TARGET_CASES, indirect=["target"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_any_width_batch_and_group(target, dim, dtype):
    shapes = [(48, 1, 1), (1, 7, 4), (7, 48, 48), (100, 100, 10), (70, 1100, 576), (33, 4096, 1024)]
    for seed, (rows, columns, rotation) in enumerate(shapes):
        for group, token_count in ((0, 1), (0, 37), (8, 7), (21, 2)):
            matrix = make_random_matrix(rows, columns, dim, rotation, group, seed=seed)
            bias = sample_gaussian(rows).to((dtype, torch.float32)[seed % 2]) if group or rows == 1 else None
            assert_matches_reference(sample_gaussian(token_count, columns, seed=seed).to(dtype), matrix, bias)


# The chained format decodes in three ways: with selector hashes, sign hashes (dim 3) or parities (dim 4).
CHAINED_CASES = list(
    dict.fromkeys(
        [
            *((NATIVE_TARGETS[0], dim) for dim in DIMS),
            *(("portable", dim) for dim in (8, 4, 3)),
            *(("avx512_vnni", 6), ("avx512", 4), ("avx2_vnni", 5), ("neon_dot", 3)),
        ]
    )
)


@pytest.mark.parametrize(("target", "dim"), CHAINED_CASES, indirect=["target"])
class TestChainedFormat:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_history_crosses_chunks_and_groups_but_not_tiles(self, target, dim, dtype):
        # Rows of one, two and three steps, and rows of several chunks.
        shapes = [(48, 1, 1), (1, 7, 4), (65, 8 * dim, 1), (33, 12 * dim - 1, 1), (200, 1100, 576)]
        for seed, (rows, columns, rotation) in enumerate(shapes):
            for group, token_count in ((0, 1), (0, 2), (0, 37), (4, 1), (8, 7)):
                matrix = make_random_matrix(rows, columns, dim, rotation, group, CHAINED, seed)
                assert cosvq_kernels.get_kernel_name(matrix) == f"Numba {target}"
                x = sample_gaussian(token_count, columns, seed=seed).to(dtype)
                assert_matches_reference(x, matrix, sample_gaussian(rows))

    def test_largest_levels_and_activations_do_not_overflow(self, target, dim):
        matrix = make_random_matrix(32, 96 * dim, dim, rotation=1, weight_format=CHAINED)
        matrix.indices.zero_()  # selects level 0 of every coordinate
        matrix.column_scale.fill_(1)
        for levels in (matrix.codebook, matrix.codebook.flip(1)):  # the largest, then the smallest
            for sign in (1, -1):
                assert_matches_reference(
                    torch.full((1, 96 * dim), sign * 3.0), replace(matrix, codebook=levels)
                )


@pytest.mark.parametrize("dim", [8, 4, 3])
@pytest.mark.parametrize(("group", "token_count"), [(1, 1), (21, 32)])
def test_chained_groups_that_split_a_step_use_the_portable_kernel(dim, group, token_count):
    matrix = make_random_matrix(70, 300, dim, 4, group, CHAINED)
    assert cosvq_kernels.get_kernel_name(matrix) == "Numba portable"
    assert_matches_reference(sample_gaussian(token_count, 300), matrix)


@pytest.mark.parametrize("target", [*NATIVE_TARGETS, "avx512"], indirect=True)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_int8_weights(target, dtype):
    for seed, (rows, columns, rotation) in enumerate(
        [(48, 1, 1), (1, 7, 4), (70, 1100, 576), (33, 4096, 1024)]
    ):
        for token_count in (1, 23, 40):
            matrix, bias = (
                make_random_matrix(rows, columns, 1, rotation, 0, INT8, seed),
                sample_gaussian(rows),
            )
            x = sample_gaussian(token_count, columns, seed=seed) / 16
            assert_matches_reference(x.to(dtype), matrix, bias if rows > 48 else None)


@pytest.mark.parametrize("target", [*NATIVE_TARGETS, "avx512"], indirect=True)
def test_int8_extremes_do_not_overflow_and_nan_stays_in_its_token(target):
    matrix = make_random_matrix(32, 2000, 1, rotation=1, weight_format=INT8)
    matrix.indices.fill_(128)  # -128
    matrix.column_scale.fill_(1)
    x = torch.tensor([[3.0], [-3.0], [0.0], [1.0]]).repeat(1, 2000)
    assert_matches_reference(x, matrix)
    x[3, 5] = torch.nan
    assert cosvq_kernels.linear(x, matrix).isnan().sum(1).tolist() == [0, 0, 0, 32]


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("token_count", [1, 5, 40])
def test_free_codebook(dim, token_count):
    assert_matches_reference(
        sample_gaussian(token_count, 100), make_random_matrix(40, 100, dim, 1, 21, weight_format=FREE)
    )


@pytest.mark.parametrize(("target", "dim"), TARGET_CASES, indirect=["target"])
def test_largest_codewords_and_activations_do_not_overflow(target, dim):
    matrix = make_random_matrix(32, 96 * dim, dim, rotation=1)
    matrix.indices.zero_()  # the codeword at the format's bounds, all positive
    matrix.column_scale.fill_(1)
    for sign in (1, -1):
        assert_matches_reference(torch.full((1, 96 * dim), sign * 3.0), matrix)


@pytest.mark.parametrize("target", NATIVE_TARGETS, indirect=True)
class TestEdgeCases:
    matrix = make_random_matrix(40, 64)

    @pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (64,), (2, 3, 2, 64)])
    def test_shapes(self, target, shape):
        x = sample_gaussian(*shape)
        expected = reference.linear(x, self.matrix, None)
        torch.testing.assert_close(cosvq_kernels.linear(x, self.matrix), expected, atol=1e-3, rtol=0)

    def test_non_contiguous(self, target):
        assert_matches_reference(sample_gaussian(64, 5).T, self.matrix, sample_gaussian(80)[::2])
        assert_matches_reference(sample_gaussian(1, 128)[:, ::2].expand(3, -1), self.matrix)

    @pytest.mark.parametrize("size", [1e-20, 1e20])
    def test_magnitudes(self, target, size):
        assert_matches_reference((sample_gaussian(2, 64) * size).bfloat16(), self.matrix)

    def test_subnormal_scales(self, target):
        small = replace(
            self.matrix, scales=self.matrix.scales / 4096, column_scale=self.matrix.column_scale / 4e4
        )
        assert_matches_reference(sample_gaussian(2, 64), small)

    @pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
    @pytest.mark.parametrize("value", [torch.nan, torch.inf])
    def test_non_finite_token_does_not_affect_other_tokens(self, target, value, dtype):
        x = sample_gaussian(3, 64).to(dtype)
        x[1, 5], x[2] = value, 0
        y = cosvq_kernels.linear(x, self.matrix)
        assert y[0].isfinite().all() and not y[1].isfinite().any() and not y[2].any()


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("weight_format", [SIGNED, CHAINED], ids=lambda weight_format: weight_format.name)
def test_result_depends_on_neither_threads_nor_batch(monkeypatch, openmp, weight_format):
    if not openmp:
        monkeypatch.setattr(workers, "_find_openmp_parallel", lambda: None)
    matrix, x = make_random_matrix(700, 512, weight_format=weight_format), sample_gaussian(35, 512).bfloat16()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = torch.stack([cosvq_kernels.linear(token, matrix) for token in x])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(cosvq_kernels.linear(x, matrix), expected)


def test_many_python_threads_share_a_matrix():
    matrix, inputs = make_random_matrix(512, 512), sample_gaussian(16, 512)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: cosvq_kernels.linear(x, matrix), inputs))
    assert torch.equal(torch.stack(actual), cosvq_kernels.linear(inputs, matrix))


@pytest.mark.skipif(not HAS_AVX2, reason="needs an x86 build of LLVM")
def test_real_avx512_and_vnni_instructions_compile(tmp_path):
    """The kernels are compiled for a CPU with all these instructions, and not run."""
    program = """
import numba
from cosvq_kernels.cpu import shuffle, targets, workers
shuffle.Worker = lambda function, _: numba.njit("void(int64)", **workers._JIT_OPTIONS)(function)
assert targets.list_available_targets() == ["avx512_vnni", "avx512", "avx2_vnni", "avx2", "portable"]
for name in ("avx512_vnni", "avx512", "avx2_vnni"):
    (assembly,) = shuffle.build_shuffle_worker(name, 6).inspect_asm().values()
    lines = [line.split() for line in assembly.splitlines()]
    for instruction in ("vpshufb", "vpdpbusd" if "vnni" in name else "vpmaddubsw"):
        register = "%zmm" if "512" in name else "%ymm"
        assert any(instruction in line and register in line[-1] for line in lines), (name, instruction)
"""
    features = ",".join(f"+{feature}" for feature in (*targets.TARGETS["avx512_vnni"].features, "avxvnni"))
    settings = {
        "NUMBA_CPU_NAME": "sapphirerapids",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)


@pytest.mark.skipif(not HAS_AVX2, reason="needs an x86 build of LLVM")
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(
    ("name", "architecture", "cpu_name", "instructions", "register"),
    [
        ("avx512_vnni", "x86_64", "sapphirerapids", ("vpshufb", "vpdpbusd"), "%zmm"),
        ("avx512", "x86_64", "skylake-avx512", ("vpshufb", "vpmaddubsw"), "%zmm"),
        ("avx2_vnni", "x86_64", "alderlake", ("vpshufb", "vpdpbusd"), "%ymm"),
        ("neon_dot", "aarch64", "neoverse-n1", ("tbl", "sdot"), ".16b"),
    ],
)
def test_chained_step_compiles_to_real_instructions(
    name, architecture, cpu_name, instructions, register, dim
):
    """One step of one vector is cross-compiled, and not run."""
    module, target = ir.Module(), targets.TARGETS[name]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 5), "multiply_step")
    emit, (scratch, microtile, words, *totals) = (
        Emitter(ir.IRBuilder(function.append_basic_block())),
        function.args,
    )
    weights = build_decoder(emit, target, CHAINED.name, dim, scratch).decode_microtile(microtile, [0, 16])
    shuffle._add_products(emit, target, dim, weights, [(words, totals)])
    emit.ret_void()

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(f"{architecture}-unknown-linux-gnu").create_target_machine(cpu_name)
    lines = machine.emit_assembly(binding.parse_assembly(str(module))).splitlines()
    for instruction in instructions:
        assert sum(instruction in line.split() and register in line for line in lines) >= 2 * dim, instruction


@pytest.mark.parametrize("target", NATIVE_TARGETS[:1], indirect=True)
def test_self_check_rejects_a_wrong_kernel_on_every_call(target, monkeypatch):
    """All-zero indices do not hide the error: the self-check uses random ones."""
    run, matrix = cpu.LinearLauncher.run, make_random_matrix(1, 64)
    matrix.indices.zero_()

    def ignore_indices(launcher, x, matrix, bias):
        return run(launcher, x, replace(matrix, indices=torch.zeros_like(matrix.indices)), bias)

    monkeypatch.setattr(cpu.LinearLauncher, "run", ignore_indices)
    monkeypatch.setattr(cpu, "_workers", {})
    monkeypatch.setattr(cpu._dispatch_cache, "kernels", {})
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{target} kernel disagrees .* the limit is 0.03"):
            cosvq_kernels.linear(sample_gaussian(1, 64), matrix)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(("count", "mirrored"), [(2048, True), (4096, False)])
def test_shortlist_matches_reference(dim, count, mirrored):
    h, codewords = sample_gaussian(2, 37, dim), sample_gaussian(count, dim, seed=1)
    a = codewords.square().sum(1) * torch.tensor([[1.0], [2.0]])
    arguments = (h, a, codewords, sample_gaussian(2, 37, 3, seed=2).abs() + 0.3, 4, mirrored)
    agreement = cosvq_kernels.shortlist(*arguments) == reference.shortlist(*arguments)
    assert agreement.float().mean() > 0.995  # rounding may swap near ties


def test_shortlist_of_nans_stays_in_range():
    codewords = sample_gaussian(2048, 6)
    actual = cosvq_kernels.shortlist(
        torch.full((1, 5, 6), torch.nan), torch.ones(1, 2048), codewords, torch.ones(1, 5, 1), 8, True
    )
    assert actual.min() >= 0 and actual.max() < 4096

"""ctypes bindings of the ggml functions that quantize random weights and run a matmul."""

import ctypes
import itertools
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quant_shape_to_byte_shape
from llama_cpp._logger import set_verbose
from llama_cpp.llama_cpp import _lib, llama_print_system_info
from torch import Tensor

set_verbose(False)
print(f"llama.cpp was built with {llama_print_system_info().decode()}", file=sys.stderr)

_DISTINCT_ROWS = 16  # quantizing is slow, so these are repeated
_F32 = GGMLQuantizationType.F32


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def _bind_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", _lib))


_quantize = _bind_function("quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p)
_new_context = _bind_function("init", c_void_p, _ContextOptions)
_free_context = _bind_function("free", None, c_void_p)
_new_matrix = _bind_function("new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
_mul_mat = _bind_function("mul_mat", c_void_p, *[c_void_p] * 3)
_new_graph = _bind_function("new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)
_add_to_graph = _bind_function("build_forward_expand", None, c_void_p, c_void_p)
_allocate = _bind_function("backend_alloc_ctx_tensors_from_buft", c_void_p, c_void_p, c_void_p)
_free_buffer = _bind_function("backend_buffer_free", None, c_void_p)
_set_tensor = _bind_function("backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
_get_tensor = _bind_function("backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_supports = _bind_function("backend_supports_op", c_bool, c_void_p, c_void_p)
_set_threads = _bind_function("backend_cpu_set_n_threads", None, c_void_p, c_int)
_compute = _bind_function("backend_graph_compute", c_int, c_void_p, c_void_p)
_BACKEND = _bind_function("backend_cpu_init", c_void_p)()
_CPU_BUFFER_TYPE = _bind_function("backend_cpu_buffer_type", c_void_p)()


@cache
def _quantize_random_rows(ggml_type: GGMLQuantizationType, columns: int) -> np.ndarray:
    weights = 0.02 * np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, columns), np.float32)
    importance = np.ones(columns, np.float32)
    packed_weights = np.empty(quant_shape_to_byte_shape(weights.shape, ggml_type), np.uint8)
    _quantize(
        ggml_type, weights.ctypes.data, packed_weights.ctypes.data, 0, *weights.shape, importance.ctypes.data
    )
    return packed_weights


def build_random_weights(ggml_type: GGMLQuantizationType, rows: int, columns: int) -> np.ndarray:
    return np.tile(_quantize_random_rows(ggml_type, columns), (-(-rows // _DISTINCT_ROWS), 1))[:rows]


def _list_buffer_types() -> list[int]:
    """Return the buffer types in llama.cpp's order of preference: weight-repacking types first."""
    get_proc_address = _bind_function("backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    address = get_proc_address(
        _bind_function("backend_cpu_reg", c_void_p)(), b"ggml_backend_dev_get_extra_bufts"
    )
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(None)
    return [*itertools.takewhile(bool, (extras[i] for i in itertools.count())), _CPU_BUFFER_TYPE]


class MatmulGraph:
    """`layer_count` matmuls with `x` in one graph, so that ggml's time includes no call overhead."""

    def __init__(self, ggml_type: GGMLQuantizationType, rows: int, x: Tensor, layer_count: int) -> None:
        (tokens, columns), self._buffers = x.shape, []
        self.packed_weights, self._shape = build_random_weights(ggml_type, rows, columns), (tokens, rows)
        self._contexts = [
            _new_context(_ContextOptions((layer_count + 16) << 12, None, True)) for _ in range(2)
        ]
        weight_context, compute_context = self._contexts
        inputs, values = _new_matrix(compute_context, _F32, columns, tokens), x.float().numpy()
        buffer_type = next(
            candidate
            for candidate in _list_buffer_types()
            if self._supports_buffer_type(candidate, ggml_type, rows, columns, inputs)
        )
        weights = [_new_matrix(weight_context, ggml_type, columns, rows) for _ in range(layer_count)]
        self._graph = _new_graph(compute_context, 2 * layer_count + 2, False)
        for weight in weights:
            self._output = _mul_mat(compute_context, weight, inputs)
            _add_to_graph(self._graph, self._output)
        self._buffers = [_allocate(weight_context, buffer_type), _allocate(compute_context, _CPU_BUFFER_TYPE)]
        for tensor, source in ((inputs, values), *((weight, self.packed_weights) for weight in weights)):
            _set_tensor(tensor, source.ctypes.data, 0, source.nbytes)

    @staticmethod
    def _supports_buffer_type(
        buffer_type: int, ggml_type: GGMLQuantizationType, rows: int, columns: int, inputs: int
    ) -> bool:
        context = _new_context(_ContextOptions(1 << 16, None, True))
        weight = _new_matrix(context, ggml_type, columns, rows)
        buffer = _allocate(context, buffer_type)
        is_supported = _supports(_BACKEND, _mul_mat(context, weight, inputs))
        _free_buffer(buffer)
        _free_context(context)
        return is_supported

    def run(self, threads: int) -> None:
        _set_threads(_BACKEND, threads)
        if _compute(_BACKEND, self._graph):
            raise RuntimeError("ggml could not compute the graph")

    def read_output(self) -> np.ndarray:
        result = np.empty(self._shape, np.float32)
        _get_tensor(self._output, result.ctypes.data, 0, result.nbytes)
        return result

    def close(self) -> None:
        for buffer in self._buffers:
            _free_buffer(buffer)
        for context in self._contexts:
            _free_context(context)

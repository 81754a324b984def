"""Compiles the quantised kernels, attention and the kernels of Gemma and gpt-oss, for a GPU that need not be present.

    python -m tests.engine.kernels.ahead_of_time CAPABILITY

It runs as a process of its own, because the tests' process has Triton's interpreter in place of its compiler.
"""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from engine.kernels.attention.paged import AttentionParams, attention_triton
from engine.kernels.attention.rope import rope_store_triton
from engine.kernels.backend import TensorDescriptor
from engine.kernels.gemm.activation import GEGLU, Activation
from engine.kernels.gemm.experts import ExpertParams, fused_experts_triton, route_torch, route_triton
from engine.kernels.post_norm import add_rms_norm_triton
from engine.kernels.precompile import skipping_kernels
from engine.kernels.quantized.experts import quantized_experts_triton
from engine.kernels.quantized.linear import quantized_linear_triton
from engine.kernels.quantized.weight_only import expand_triton
from tests.engine.kernels.cases import in_fp8, make_kv, make_rows
from tests.engine.kernels.quantized.formats import FORMATS, random_weight

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
TYPE_NAMES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
}


def compile_for(capability, kernel, *args, **options):
    """What `kernel[grid](*args, **options)` would compile on such a GPU."""
    constants = {name: options.pop(name) for name in kernel.arg_names if name in options}
    signature = {}
    aligned = {}
    for index, (name, value) in enumerate(zip(kernel.arg_names, args, strict=False)):
        if isinstance(value, torch.Tensor):
            signature[name] = "*" + TYPE_NAMES[value.dtype]
        elif isinstance(value, TensorDescriptor):
            signature[name] = f"tensordesc<{TYPE_NAMES[value.base.dtype]}{list(value.block_shape)}>"
        elif value is None:
            constants[name] = None
        else:
            signature[name] = "fp32" if isinstance(value, float) else "i32"
        if isinstance(value, torch.Tensor) or (isinstance(value, int) and value and value % 16 == 0):
            aligned[(index,)] = [["tt.divisibility", 16]]
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def launch_products(name, dtype, row_counts, has_fp8):
    form = FORMATS[name]._replace(fp8_activations=FORMATS[name].fp8_activations and has_fp8)
    gate_up, _ = random_weight(form, 2, 512, 1024)
    down, _ = random_weight(form, 2, 1024, 256)
    for rows in row_counts:
        x = torch.zeros(rows, 1024, dtype=dtype)
        quantized_linear_triton(x, gate_up.expert(0), norm_eps=1e-6, norm_weight=x[0], gated=True)
    routes = route_torch(torch.randn(len(x), 2), torch.ones(len(x)), 2, True, slice(0, 2))
    quantized_experts_triton(x, routes, gate_up, down, None)
    if not form.fp8_activations:
        expand_triton(down.expert(0), dtype)


def launch_attention(query_lens):
    metadata = make_rows([3, 20], query_lens)
    kv = in_fp8(make_kv(metadata, 2, 128, torch.bfloat16))
    qkv = torch.zeros(len(metadata.positions), 12 * 128, dtype=torch.bfloat16)
    queries = rope_store_triton(qkv, metadata, torch.zeros(40, 128), kv, None, 1e-6)
    attention_triton(queries, metadata, kv, AttentionParams())


def launch_long_prefill():
    metadata = make_rows([3, 20], [1, 1100])
    kv = make_kv(metadata, 2, 128, torch.bfloat16)
    attention_triton(torch.zeros(1101, 8 * 128, dtype=torch.bfloat16), metadata, kv, AttentionParams())


def launch_windowed_attention(group, head_dim, window, sinks=None, norm_values=False):
    for query_lens in (1, 5, [1, 9]):
        metadata = make_rows([3, 20], query_lens)
        metadata = replace(metadata, page_tables=replace(metadata.page_tables, frees_passed_pages=window > 0))
        kv = make_kv(metadata, 2, head_dim, torch.bfloat16)
        qkv = torch.zeros(len(metadata.positions), (group + 2) * 2 * head_dim, dtype=torch.bfloat16)
        queries = rope_store_triton(qkv, metadata, torch.zeros(40, head_dim), kv, None, 1e-6, norm_values)
        attention_triton(queries, metadata, kv, AttentionParams(window, None, sinks))


def launch_unfused_experts(name, params, hidden_size, intermediate_size):
    gate_up, gate_up_values = random_weight(FORMATS[name], 2, 2 * intermediate_size, hidden_size)
    down, down_values = random_weight(FORMATS[name], 2, hidden_size, intermediate_size)
    for rows in (1, 300):
        x = torch.zeros(rows, hidden_size, dtype=torch.bfloat16)
        routes = route_triton(
            torch.zeros(rows, 2), torch.ones(rows, dtype=torch.int32), 2, True, slice(0, 2), torch.ones(2)
        )
        quantized_experts_triton(x, routes, gate_up, down, None, params)
        fused_experts_triton(x, routes, gate_up_values.bfloat16(), down_values.bfloat16(), None, params)


def launch_gemma_and_gpt_oss():
    launch_windowed_attention(8, 512, 0, norm_values=True)
    launch_windowed_attention(2, 256, 1024, norm_values=True)
    launch_unfused_experts("nvfp4", ExpertParams(GEGLU), 2816, 704)
    hidden = torch.zeros(2, 5376, dtype=torch.bfloat16)
    add_rms_norm_triton(hidden, hidden, 1e-6, torch.ones(5376), 0.5)

    launch_windowed_attention(8, 64, 128, sinks=torch.zeros(16))
    biases = (torch.zeros(2, size, dtype=torch.bfloat16) for size in (2 * 352, 2880))
    launch_unfused_experts("mxfp4", ExpertParams(Activation("clamped_swiglu", 1.702, 7.0), *biases), 2880, 352)


def main(capability):
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda: divmod(capability, 10)
    torch.cuda.get_device_properties = lambda: SimpleNamespace(multi_processor_count=132)

    def check(kernel, *args, **options):
        shared = compile_for(capability, kernel, *args, **options).metadata.shared
        assert shared <= SHARED_MEMORY[capability], (kernel, options, shared)
        print(kernel.__name__)

    with skipping_kernels(check):
        for name in ("fp8-block", "mxfp8", "w4a16", "nvfp4"):
            launch_products(name, torch.bfloat16, (1, 64), capability >= 89)
        launch_products("awq", torch.float16, (1,), capability >= 89)
        launch_products("mxfp4", torch.float32, (1,), capability >= 89)
        launch_attention(1)
        launch_attention([1, 9])
        launch_long_prefill()
        launch_gemma_and_gpt_oss()


if __name__ == "__main__":
    main(int(sys.argv[1]))

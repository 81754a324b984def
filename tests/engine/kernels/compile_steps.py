"""Runs steps of several engines as if on a Hopper GPU, and prints the kernels that they launch: FOLDER.

No kernel runs. Each launch goes through Triton's argument binder and its front end, which need no GPU.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from engine.drafts.base import ProposalSpec
from engine.kernels import backend
from engine.kernels.precompile import skipping_kernels
from engine.kernels.quantized.fp8 import has_fp8_arithmetic
from engine.shard.batch import Shape
from engine.shard.dealer import DealShape
from tests.engine.drafts.variants import save_draft
from tests.engine.support import make_llm
from tests.tiny import QWEN3_NEXT, edit_checkpoint, save_tiny_draft, save_tiny_model

TARGET = GPUTarget("cuda", 90, 32)
COMPILER = make_backend(TARGET)
SIZES = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 256, "num_hidden_layers": 2}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}}
compiled = set()


def compile_front_end(kernel, *args, **options):
    bind = create_function_from_signature(kernel.signature, kernel.params, COMPILER)
    bound, specialization, extra = bind(*args, **options)
    key = (kernel.fn.__name__, str(specialization))
    if key in compiled:
        return
    compiled.add(key)
    parsed, signature, constants, attributes = kernel._pack_args(COMPILER, options, bound, specialization, extra)
    context = ir.context()
    ir.load_dialects(context)
    COMPILER.load_dialects(context)
    source = ASTSource(kernel, signature, constants, attributes)
    source.make_ir(TARGET, parsed, COMPILER.get_codegen_implementation(parsed), COMPILER.get_module_map(), context)


def run_steps(model, draft=None, batch_sizes=(2,), **fields):
    fields = {"device": "cpu", "dtype": "bfloat16", "load_format": "dummy", "max_running_requests": 64} | fields
    shard = make_llm(model, draft, **fields).shard
    shapes = [Shape.for_decode(size, shard.report.draft_length, True) for size in batch_sizes]
    if shard.report.draft_length:
        shapes.append(Shape.for_mixed(32, shard.report, 6))
    with torch.inference_mode(), skipping_kernels(compile_front_end):
        if length := shard.report.draft_length:
            deal = DealShape(2, ProposalSpec(length, shard.report.is_tree(length), with_confidences=True))
            shard.step.dealer.run(deal, torch.tensor(deal.pack(0, []), dtype=torch.int32))
        for shape in (*shapes, Shape.for_prefill(32, 6)):
            shard._run_padding(shape)


def main(folder):
    with (
        patch("torch.cuda.is_available", lambda: True),
        patch("torch.cuda.get_device_capability", lambda: (9, 0)),
        patch("torch.cuda.get_device_properties", lambda: SimpleNamespace(multi_processor_count=132)),
    ):
        for cached in (backend.is_hopper, backend.processor_count, has_fp8_arithmetic):
            cached.cache_clear()
            cached()
    backend.uses_triton = lambda tensor: True

    tiny = save_tiny_model(folder / "tiny")
    run_steps(tiny, save_tiny_draft(folder / "eagle3", tiny), speculative_eagle_topk=2, speculative_num_steps=3)
    for algorithm in ("dflash", "dflash2", "dspark"):
        run_steps(tiny, save_draft(folder / algorithm, tiny, algorithm))
    run_steps(tiny, speculative_algorithm="suffix")
    run_steps(save_tiny_model(folder / "hybrid", **QWEN3_NEXT), speculative_algorithm="mtp")
    experts = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    wide = save_tiny_model(folder / "wide", **SIZES, **experts, mlp_only_layers=[0])
    run_steps(wide, speculative_algorithm="ngram", quantization="fp8", kv_cache_dtype="fp8_e4m3", batch_sizes=(1, 8))
    run_steps(edit_checkpoint(wide, AWQ), batch_sizes=(1, 64))
    print(*sorted({name for name, _ in compiled}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Compiles the kernels of latent attention and of sigmoid routing at real sizes, for a GPU that need not be present.

python -m tests.engine.kernels.latent.ahead_of_time CAPABILITY
"""

import sys
from types import SimpleNamespace

import torch

from engine.kernels.gemm.router import norm_and_score_triton
from engine.kernels.gemm.sigmoid_routes import SigmoidRouting, route_sigmoid_triton
from engine.kernels.latent.dense import latent_attention_triton
from engine.kernels.latent.heads import absorb_queries_triton
from engine.kernels.latent.selection import select_tokens_triton
from engine.kernels.latent.sparse import sparse_attention_triton
from engine.kernels.latent.store import Rotation, rotate_heads_triton, store_keys_triton, store_latents_triton
from engine.kernels.precompile import skipping_kernels
from engine.kernels.speculation.tree import tree_metadata_torch
from tests.engine.kernels.ahead_of_time import SHARED_MEMORY, compile_for
from tests.engine.kernels.cases import make_rows, random_parents


def launch_layer(metadata, heads, dtype, kv_dtype):
    rows = len(metadata.positions)
    rotation = Rotation(torch.zeros(40, 64), interleaved=True)
    plane = torch.zeros(9, 16, 576, dtype=kv_dtype)
    store_latents_triton(torch.zeros(rows, 768 + 576, dtype=dtype), metadata, rotation, plane, 1e-6, torch.zeros(768))
    key_up = torch.zeros(heads, 512, 192, dtype=dtype)
    value_up = torch.zeros(heads, 256, 512, dtype=dtype)
    queries = absorb_queries_triton(torch.zeros(rows, heads, 256, dtype=dtype), key_up, metadata.positions, rotation)
    latent_attention_triton(plane, queries, metadata, 0.1, value_up)

    index_queries = rotate_heads_triton(torch.zeros(rows, 64, 128, dtype=dtype), metadata.positions, rotation)
    index_plane = torch.zeros(9, 16, 128, dtype=kv_dtype)
    store_keys_triton(torch.zeros(rows, 128, dtype=dtype), metadata, rotation, index_plane)
    selection = select_tokens_triton(index_queries, torch.zeros(rows, 64, dtype=dtype), metadata, index_plane, 2048)
    sparse_attention_triton(plane, queries, selection, 0.1, value_up)


def main(capability):
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda: divmod(capability, 10)
    torch.cuda.get_device_properties = lambda: SimpleNamespace(multi_processor_count=132)

    def check(kernel, *args, **options):
        shared = compile_for(capability, kernel, *args, **options).metadata.shared
        assert shared <= SHARED_MEMORY[capability], (kernel, options, shared)
        print(kernel.__name__)

    tree = tree_metadata_torch(random_parents(2, 4), make_rows([3, 20], 4))
    with skipping_kernels(check):
        launch_layer(make_rows([3], 1), 16, torch.bfloat16, torch.bfloat16)
        launch_layer(make_rows([3, 20], [1, 9]), 128, torch.bfloat16, torch.bfloat16)
        launch_layer(tree, 20, torch.bfloat16, torch.float8_e4m3fn)
        launch_layer(make_rows([3], 1), 20, torch.float32, torch.float32)
        norm_and_score_triton(
            torch.zeros(1, 7168, dtype=torch.bfloat16), 1e-6, torch.zeros(7168), torch.zeros(256, 7168)
        )
        routing = SigmoidRouting(8, 4, 2.5)
        route_sigmoid_triton(torch.zeros(8, 256), torch.zeros(256), tree.token_slots, routing, 8, True, slice(0, 256))


if __name__ == "__main__":
    main(int(sys.argv[1]))

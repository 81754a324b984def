"""Compiles the kernels of latent attention and of sigmoid routing at real sizes, for a GPU that need not be present.

python -m tests.engine.kernels.latent.ahead_of_time CAPABILITY
"""

import sys
from types import SimpleNamespace

import torch

from engine.kernels.gemm.sigmoid_routes import SigmoidRouting, route_sigmoid_triton
from engine.kernels.latent.dense import latent_attention_triton
from engine.kernels.latent.selection import select_tokens_triton
from engine.kernels.latent.sparse import sparse_attention_triton
from engine.kernels.latent.store import Rotation, rotate_heads_triton, store_entries_triton
from engine.kernels.latent.tiles import LatentQueries
from engine.kernels.precompile import skipping_kernels
from engine.kernels.speculation.tree import tree_metadata_torch
from tests.engine.kernels.ahead_of_time import SHARED_MEMORY, compile_for
from tests.engine.kernels.cases import make_rows, random_parents


def launch_layer(metadata, heads, dtype, kv_dtype):
    rows = len(metadata.positions)
    rotation = Rotation(torch.zeros(40, 64), interleaved=True)
    plane = torch.zeros(9, 16, 576, dtype=kv_dtype)
    store_entries_triton(torch.zeros(rows, 576, dtype=dtype), metadata, rotation, plane, 512, 1e-6)
    rope = rotate_heads_triton(torch.zeros(rows, heads, 64, dtype=dtype), metadata.positions, rotation)
    queries = LatentQueries(torch.zeros(rows, heads, 512, dtype=dtype), rope)
    latent_attention_triton(plane, queries, metadata, 0.1)

    index_queries = torch.zeros(rows, 64, 128, dtype=dtype)
    index_plane = torch.zeros(9, 16, 128, dtype=kv_dtype)
    selection = select_tokens_triton(index_queries, torch.zeros(rows, 64, dtype=dtype), metadata, index_plane, 2048)
    sparse_attention_triton(plane, queries, selection, 0.1)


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
        routing = SigmoidRouting(8, 4, 2.5)
        route_sigmoid_triton(torch.zeros(8, 256), torch.zeros(256), tree.token_slots, routing, 8, True, slice(0, 256))


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Compiles the kernels of block drafts and of suffix drafts at real sizes, for a Hopper GPU that need not be present.

python -m tests.engine.kernels.speculation.ahead_of_time
"""

import torch

from engine.kernels.precompile import skipping_kernels
from engine.kernels.sampling.sample import SamplingTable
from engine.kernels.speculation.candidates import top_candidates_triton
from engine.kernels.speculation.convolution import block_convolution_triton
from engine.kernels.speculation.guess import rated_guess_triton
from engine.kernels.speculation.ngram import ngram_lookup_triton
from engine.kernels.speculation.record import Tapes, record_triton
from engine.kernels.speculation.selector import Lattice, select_path_triton, select_tree_triton
from engine.kernels.speculation.suffix import EarlierReplies, suffix_lookup_triton
from tests.engine.kernels.ahead_of_time import compile_for
from tests.engine.kernels.cases import make_rows


def launch_kernels():
    x = torch.zeros(8, 5120, dtype=torch.bfloat16)
    for residual in (None, x):
        block_convolution_triton(x, x[:2], x.new_zeros(8, 2, 2, 320)[:, 1], 8, residual)

    metadata = make_rows([20], 1)
    slots = metadata.slots
    logits = torch.zeros(1, 7, 16)
    codebooks = x.new_zeros(2, 9, 256)
    table = SamplingTable(torch.zeros(2, dtype=torch.int64), torch.zeros(2, 4))
    kv_lens = metadata.page_tables.kv_lens
    lattice = Lattice(logits, logits.int(), *codebooks, x.new_zeros(1, 7, 256))
    select_path_triton(slots, lattice, table, slots, kv_lens)
    for each in (lattice, Lattice(logits, logits.int())):
        select_tree_triton(slots, each, table, slots, kv_lens, 31, 8)
    top_candidates_triton(torch.zeros(1, 7, 151936), 16, None, table, slots, kv_lens)
    rated_guess_triton(torch.zeros(1, 32000), table, slots, slots, 1, slots.new_zeros(32000))
    ngram_lookup_triton(slots.new_zeros(64), slots, metadata.page_tables, 7, 6)
    tapes = Tapes(slots.new_zeros(2, 2), slots.new_zeros(1, 512), x.new_zeros(1, 512, 4 * 5120))
    record_triton(slots, x.new_zeros(1, 3 * 5120), x[:1], metadata, tapes)
    for earlier in (None, EarlierReplies(slots.new_zeros(2, 4096), kv_lens)):
        suffix_lookup_triton(slots.new_zeros(64), slots, metadata.page_tables, 15, 64, earlier)


def main():
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda: (9, 0)

    def compile_kernel(kernel, *args, **options):
        compile_for(90, kernel, *args, **options)
        print(kernel.__name__)

    with skipping_kernels(compile_kernel):
        launch_kernels()


if __name__ == "__main__":
    main()

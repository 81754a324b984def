"""Compiles the kernels of DFlash 2 and of suffix drafts at real sizes, for a Hopper GPU that need not be present.

python -m tests.engine.kernels.speculation.ahead_of_time
"""

import torch

from engine.kernels.precompile import skipping_kernels
from engine.kernels.sampling.sample import SamplingTable
from engine.kernels.speculation.convolution import block_convolution_triton
from engine.kernels.speculation.selector import Codebooks, select_path_triton
from engine.kernels.speculation.suffix import suffix_lookup_triton
from tests.engine.kernels.ahead_of_time import compile_for
from tests.engine.kernels.cases import make_rows


def launch_kernels():
    x = torch.zeros(8, 5120, dtype=torch.bfloat16)
    for residual in (None, x):
        block_convolution_triton(x, x[:2], x.new_zeros(8, 2, 2, 320)[:, 1], 8, residual)

    metadata = make_rows([20], 1)
    slots = metadata.slots
    logits = torch.zeros(1, 7, 16)
    codebooks = Codebooks(*x.new_zeros(2, 9, 256))
    table = SamplingTable(torch.zeros(2, dtype=torch.int64), torch.zeros(2, 4))
    kv_lens = metadata.page_tables.kv_lens
    select_path_triton(logits, logits.int(), x.new_zeros(1, 7, 256), codebooks, slots, table, slots, kv_lens)
    suffix_lookup_triton(slots.new_zeros(64), slots, metadata.page_tables, 15, 64)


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

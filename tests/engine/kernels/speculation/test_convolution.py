import pytest
import torch

from engine.kernels.speculation.convolution import block_convolution_torch, block_convolution_triton
from tests.engine.kernels.cases import assert_near


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize(("num_taps", "block_size"), [(1, 2), (2, 5), (3, 3)])
def test_the_kernel_equals_its_twin(dtype, num_taps, block_size, add):
    rows = 2 * block_size
    x, residual = torch.randn(2, rows, 600, dtype=dtype)
    base = torch.randn(num_taps, 600, dtype=dtype)
    dynamic = torch.randn(rows, 2, num_taps, 25, dtype=dtype)
    dynamic[:, 0] = torch.nan
    actual, expected = (
        convolve(x, base, dynamic[:, 1], block_size, residual.clone() if add else None)
        for convolve in (block_convolution_triton, block_convolution_torch)
    )
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize("convolve", [block_convolution_torch, block_convolution_triton])
def test_a_row_reads_the_rows_before_it_in_its_own_block_alone(convolve):
    x = torch.tensor([torch.nan, torch.nan, torch.nan, 1, 2, 3]).repeat(4, 1).T.contiguous()
    base = torch.tensor([[1.0] * 4, [10.0] * 4])
    dynamic = torch.zeros(6, 2, 2)
    dynamic[5, 1, 1] = 90
    assert convolve(x, base, dynamic, 3)[3:].tolist() == [[1] * 4, [12] * 4, [23, 23, 203, 203]]

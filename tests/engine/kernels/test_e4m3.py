import torch

from engine.kernels.backend import tl, triton
from engine.kernels.e4m3 import decode, encode, encode_torch


@triton.jit
def _round_trip(values, codes, decoded):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    code = encode(tl.load(values + index))
    tl.store(codes + index, code)
    tl.store(decoded + index, decode(code))


def test_every_float16_is_encoded_and_decoded_as_torch_does():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).float().nan_to_num(0)
    codes = torch.empty_like(values, dtype=torch.uint8)
    decoded = torch.empty_like(values)
    _round_trip[(64,)](values, codes, decoded)
    assert torch.equal(codes, encode_torch(values))
    assert torch.equal(decoded, codes.view(torch.float8_e4m3fn).float())

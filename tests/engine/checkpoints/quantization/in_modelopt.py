"""Runs where ModelOpt is installed: SOURCE OUT.

For each algorithm it writes the quantised tensors of the linear layers to OUT/ALGORITHM.quantised.safetensors, and what
ModelOpt expands them to, to OUT/ALGORITHM.safetensors.
"""

import sys

import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file


def nvfp4(weight):
    codes, scale, second_scale = NVFP4QTensor.quantize(weight, 16)
    expanded = codes.dequantize(dtype=weight.dtype, scale=scale, double_scale=second_scale, block_sizes={-1: 16})
    return {"": codes._quantized_data, "_scale": scale, "_scale_2": second_scale}, expanded


def fp8(weight, **options):
    codes, scale = FP8QTensor.quantize(weight, **options)
    expanded = codes.dequantize(dtype=weight.dtype, scale=scale, block_sizes=options.get("block_sizes"))
    return {"": codes._quantized_data, "_scale": scale}, expanded


def mxfp8(weight):
    codes, scale = MXFP8QTensor.quantize(weight)
    return {"": codes._quantized_data, "_scale": scale}, codes.dequantize(dtype=weight.dtype, scale=scale)


WRITERS = {
    "NVFP4": nvfp4,
    "FP8": fp8,
    "FP8_PER_CHANNEL_PER_TOKEN": lambda weight: fp8(weight, axis=0),
    "FP8_PB_WO": lambda weight: fp8(weight, block_sizes={-1: 128, -2: 128}),
    "MXFP8": mxfp8,
}

if __name__ == "__main__":
    source, out = sys.argv[1:]
    weights = {name: x for name, x in load_file(f"{source}/model.safetensors").items() if name.endswith("proj.weight")}
    for algorithm, writer in WRITERS.items():
        quantised = {}
        expanded = {}
        for name, weight in weights.items():
            tensors, expanded[name] = writer(weight.to(torch.float32))
            quantised |= {name + suffix: tensor.contiguous() for suffix, tensor in tensors.items()}
        save_file(quantised, f"{out}/{algorithm}.quantised.safetensors")
        save_file(expanded, f"{out}/{algorithm}.safetensors")

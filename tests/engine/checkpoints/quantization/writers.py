"""Writes a tiny checkpoint again in each quantised format, beside the 32-bit model that it expands to.

Each writer takes a matrix and returns the format's tensors, by suffix, and the matrix that they stand for.
"""

import json
import shutil
from functools import partial

import torch
from safetensors.torch import load_file

from tests.tiny import edit_checkpoint

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUP = 32
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def block_maxima(weight, rows, columns):
    """For each block, and the same repeated for each of its elements. The last blocks may be partial."""
    rows = rows or len(weight)
    columns = columns or weight.shape[1]
    maxima = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]

    def spread(table):
        return table.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]

    return maxima, spread


def fp8(weight, rows, columns, suffix="weight_scale", reshape=lambda scales: scales, static=False):
    maxima, spread = block_maxima(weight, rows, columns)
    scales = maxima / 448
    codes = (weight / spread(scales)).clamp(-448, 448).to(torch.float8_e4m3fn)
    extra = {"input_scale": torch.tensor(0.1)} if static else {}
    return {"weight": codes, suffix: reshape(scales)} | extra, codes.float() * spread(scales)


def mxfp8(weight):
    maxima, spread = block_maxima(weight, 1, 32)
    exponents = (maxima / 448).log2().ceil()
    codes = (weight / spread(2**exponents)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": (exponents + 127).byte()}, codes.float() * spread(2**exponents)


def words(codes):
    """Eight to an int32 along the last axis, the first in the lowest nibble."""
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % 8))
    return (codes.unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int().contiguous()


def awq_words(codes):
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 8))
    return words(codes.unflatten(-1, (-1, 8))[..., AWQ_ORDER].flatten(-2))


def int4(weight, packing, symmetric, group=GROUP):
    maxima, spread = block_maxima(weight, 1, group)
    scales = (maxima / 7).half()
    zeros = torch.full_like(maxima, 8) if symmetric else torch.randint(6, 11, maxima.shape).float()
    codes = (weight / spread(scales.float()) + spread(zeros)).round().clamp(0, 15)
    expanded = (codes - spread(zeros)) * spread(scales.float())
    if packing == "awq":
        return {"qweight": awq_words(codes.T), "qzeros": awq_words(zeros.T), "scales": scales.T}, expanded
    if packing == "compressed-tensors":
        tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
        return tensors | ({} if symmetric else {"weight_zero_point": words(zeros.T).T}), expanded
    groups = (torch.arange(weight.shape[1]) // (group or weight.shape[1])).int()
    stored_zeros = words(zeros.T - int(packing == "gptq"))
    return {"qweight": words(codes).T, "qzeros": stored_zeros, "scales": scales.T, "g_idx": groups}, expanded


def fp4(weight, packing):
    maxima, spread = block_maxima(weight, 1, 32 if packing == "mx" else 16)
    if packing == "mx":
        exponents = (maxima / 6).log2().ceil()
        tensors = {"weight_scale": (exponents + 127).byte()}
        scales = 2**exponents
    elif packing == "modelopt":
        second = weight.abs().max() / (6 * 448)
        tensors = {"weight_scale": (maxima / 6 / second).to(torch.float8_e4m3fn), "weight_scale_2": second}
        tensors["input_scale"] = torch.tensor(0.1)
        scales = tensors["weight_scale"].float() * second
    else:
        second = 6 * 448 / weight.abs().max()
        tensors = {"weight_scale": (maxima / 6 * second).to(torch.float8_e4m3fn), "weight_global_scale": second[None]}
        tensors["input_global_scale"] = torch.ones(1)
        scales = tensors["weight_scale"].float() / second
    codes = ((weight / spread(scales))[..., None] - E2M1).abs().argmin(-1)
    tensors["weight" if packing == "modelopt" else "weight_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    return tensors, E2M1[codes] * spread(scales)


def compressed(packing, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    settings = {"quant_method": "compressed-tensors", "format": packing, "config_groups": {"group_0": group}}
    return settings | {"ignore": ["lm_head"]}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False} | settings


FP8 = {"type": "float", "num_bits": 8}
FP4 = {"type": "float", "num_bits": 4}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
FORMATS = {
    "fp8 blocks, some partial": (
        {"quant_method": "fp8", "weight_block_size": [40, 24]},
        partial(fp8, rows=40, columns=24, suffix="weight_scale_inv"),
    ),
    "fp8 tensor": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        partial(fp8, rows=0, columns=0, reshape=torch.squeeze, static=True),
    ),
    "fbgemm rows": ({"quant_method": "fbgemm_fp8"}, partial(fp8, rows=1, columns=0)),
    "compressed fp8 rows": (compressed("float-quantized", **FP8, strategy="channel"), partial(fp8, rows=1, columns=0)),
    "compressed fp8 blocks": (
        compressed("float-quantized", **FP8, strategy="block", block_structure=[16, 32]),
        partial(fp8, rows=16, columns=32),
    ),
    "modelopt fp8 rows": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        partial(fp8, rows=1, columns=0, reshape=torch.flatten),
    ),
    "modelopt fp8 blocks": (
        modelopt("FP8_PB_WO"),
        partial(fp8, rows=128, columns=128, reshape=lambda scales: scales[:, None, :, None]),
    ),
    "mxfp8": (compressed("mxfp8-quantized", **FP8, strategy="group", group_size=32), mxfp8),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP}, partial(int4, packing="awq", symmetric=False)),
    "gptq": (gptq(sym=True), partial(int4, packing="gptq", symmetric=True)),
    "gptq with zero points": (gptq(sym=False), partial(int4, packing="gptq", symmetric=False)),
    "gptq v2 rows": (
        gptq(sym=False, group_size=-1, desc_act=True, checkpoint_format="gptq_v2"),
        partial(int4, packing="gptq_v2", symmetric=False, group=0),
    ),
    "w4a16": (compressed("pack-quantized", **INT4), partial(int4, packing="compressed-tensors", symmetric=True)),
    "w4a16 with zero points": (
        compressed("pack-quantized", **INT4, symmetric=False),
        partial(int4, packing="compressed-tensors", symmetric=False),
    ),
    "modelopt nvfp4": (modelopt("NVFP4"), partial(fp4, packing="modelopt")),
    "compressed nvfp4": (
        compressed("nvfp4-pack-quantized", **FP4, strategy="tensor_group", group_size=16),
        partial(fp4, packing="compressed-tensors"),
    ),
    "mxfp4": (compressed("mxfp4-pack-quantized", **FP4, strategy="group", group_size=32), partial(fp4, packing="mx")),
}


def is_linear(module):
    return ".layers." in module and not module.endswith(("gate", "conv1d"))


def write_quantised(source, folder, settings, writer_of):
    """`writer_of(module)` may be `None`, to leave it alone. Returns the quantised folder and the expanded one."""
    torch.manual_seed(0)
    quantised = {}
    expanded = {}
    for name, weight in load_file(source / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if weight.ndim == 2 and (writer := writer_of(module)):
            tensors, expanded[name] = writer(weight)
            quantised |= {name: None} | {f"{module}.{key}": value.contiguous() for key, value in tensors.items()}
    return (
        edit_checkpoint(shutil.copytree(source, folder / "quantised"), {"quantization_config": settings}, quantised),
        edit_checkpoint(shutil.copytree(source, folder / "expanded"), tensors=expanded),
    )


def write_format(source, folder, name):
    settings, writer = FORMATS[name]
    return write_quantised(source, folder, settings, lambda module: is_linear(module) and writer)


def move_settings(folder, file_name, content):
    """Take the settings out of config.json, as older writers have them."""
    (folder / file_name).write_text(json.dumps(content))
    return edit_checkpoint(folder, {"quantization_config": None})

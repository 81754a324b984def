"""Runs where compressed-tensors is installed: SOURCE OUT PRESET...

For each preset it writes OUT/PRESET, and OUT/PRESET.safetensors with what transformers expands that checkpoint to.
"""

import sys

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig


def extremes(weight, args):
    """The least and the greatest weight under each scale."""
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def calibrate(module):
    args = module.quantization_scheme.weights
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = generate_gparam(module.weight.min(), module.weight.max())
        module.weight_global_scale.copy_(global_scale)
    scale, zero_point = calculate_qparams(*extremes(module.weight, args), args, global_scale=global_scale)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero_point.view_as(module.weight_zero_point))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).fill_(0.5)


@torch.no_grad()
def write(source, folder, preset):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    groups = {"group_0": preset_name_to_scheme(preset, ["Linear"])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    settings = CompressedTensorsConfig(dequantize=True)
    expanded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=settings)
    weights = {name: x.contiguous() for name, x in expanded.state_dict().items() if name.endswith("proj.weight")}
    save_file(weights, f"{folder}.safetensors")


if __name__ == "__main__":
    source, out, *presets = sys.argv[1:]
    for preset in presets:
        write(source, f"{out}/{preset}", preset)

"""`--init-draft`: a block draft that this trainer saved, as the first weights of a new run."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from engine.checkpoints.hub import resolve
from engine.drafts.checkpoint import DraftFiles
from engine.errors import ConfigError
from engine.train.dflash import DFlashStudent

_DFLASH2_ONLY = ("_conv.", "candidate_selector.")


def read_initial_weights(name: str, student: DFlashStudent) -> dict[str, Tensor]:
    """The draft's tensors under the student's names, with each MLP narrowed to the student's size if it is wider."""
    files = DraftFiles(resolve(name, weights=True))
    section = files.section("dflash_config")
    for key, ours in student.dflash_config().items():
        if section.get(key) != ours:
            raise ConfigError(
                f"--init-draft {name} has a {key} of {section.get(key)}, where this run has {ours}; "
                "give a dflash or dflash2 draft that train-draft made for a model of this shape, and its --num-layers"
            )
    try:
        stored = load_file(files.folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read --init-draft {name}: {error}") from None
    tensors = {key.replace("_codebook", ".table"): tensor.float() for key, tensor in stored.items()}
    for index in range(len(student.layers)):
        _narrow_mlp(tensors, f"layers.{index}.mlp", student.spec.intermediate_size)

    shapes = {key: parameter.shape for key, parameter in student.named_parameters()}
    required = {key for key in shapes if not any(part in key for part in _DFLASH2_ONLY)}
    for key in sorted(required | set(tensors)):
        found = list(tensors[key].shape) if key in tensors else "absent"
        expected = list(shapes[key]) if key in shapes else "absent"
        if found != expected:
            raise ConfigError(
                f"{key} is {found} in --init-draft {name}, and {expected} in this run; "
                "give the --algorithm and sizes that it was trained with"
            )
    return tensors


def _narrow_mlp(tensors: dict[str, Tensor], module: str, size: int) -> None:
    """Keeps the neurons with the largest weights."""
    neuron_axes = {f"{module}.{name}_proj.weight": axis for name, axis in (("gate", 0), ("up", 0), ("down", 1))}
    if not all(key in tensors for key in neuron_axes):
        return
    strengths = torch.stack([tensors[key].norm(dim=1 - axis) for key, axis in neuron_axes.items()]).prod(0)
    if len(strengths) > size:
        kept = strengths.topk(size).indices
        tensors |= {key: tensors[key].index_select(axis, kept) for key, axis in neuron_axes.items()}

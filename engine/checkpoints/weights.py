"""Reads a checkpoint's tensors. A missing, unused, misshapen or damaged tensor refuses the checkpoint, by name."""

import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.checkpoints.hub import weight_files
from engine.checkpoints.quantization import BlockFp8
from engine.errors import ConfigError
from engine.integers import ceil_div

Part = tuple[slice, ...]
"""A slice for each of a tensor's leading axes."""
ALL = slice(None)
_SCALES = "_scale_inv"  # the suffix that turns an FP8 tensor's name into that of its block scales


class Weights:
    """The tensors of a checkpoint, handed out on the engine's device and in its dtype."""

    def __init__(
        self, folder: Path, dtype: torch.dtype, device: torch.device, quantization: BlockFp8 | None = None
    ) -> None:
        self.folder = folder
        self.dtype = dtype
        self.device = device
        self.quantization = quantization
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for stored, read in self._open():
            name = stored.replace("model.language_model.", "model.", 1)  # a model with a vision tower nests it
            if name in self._readers:
                raise ConfigError(f"the tensor {name} is in two files of {folder}, so they are not one checkpoint")
            # Old checkpoints store RoPE's frequencies, which follow from the config.
            if not name.endswith("rotary_emb.inv_freq"):
                self._readers[name] = partial(read, stored)
        self.names = frozenset(self._readers)
        self._unread = set(self.names)

    def _open(self) -> Iterator[tuple[str, Callable[[str], Tensor]]]:
        for path in weight_files(self.folder):
            if not path.is_file():
                raise ConfigError(f"{self.folder} has no {path.name}, so its weights are missing")
            if path.suffix != ".safetensors":
                tensors = _unpickle(path)
                yield from zip(tensors, repeat(tensors.__getitem__))
                continue
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"{path} is damaged or incomplete: {error}") from None
            yield from zip(file.keys(), repeat(file.get_tensor))

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def stored(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """The tensor on the device, in the file's own dtype. Files are mapped, so only `part` of it is read."""
        self.leave(name)
        tensor = self._readers[name]()
        if tensor.shape != shape:
            raise ConfigError(
                f"the tensor {name} in {self.folder} has shape {list(tensor.shape)}, but the config needs {list(shape)}"
            )
        tensor = tensor[part].to(self.device).contiguous()
        if tensor.is_floating_point() and tensor.element_size() > 1:
            self._check_finite(name, tensor)
        return tensor

    def take(self, name: str, *shape: int, scale: Tensor | None = None, part: Part = ()) -> Tensor:
        """The tensor in the engine's dtype, FP8 expanded. Its columns are multiplied by `scale` before rounding."""
        tensor = self.stored(name, *shape, part=part)
        if tensor.dtype == torch.float8_e4m3fn and len(shape) > 1 and self.quantization:
            scales = self._block_scales(name, shape, part, self.quantization.block)
            tensor = self._check_finite(name, tensor.float() * scales)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ConfigError(
                f"the tensor {name} in {self.folder} is quantised ({tensor.dtype}), which is not supported"
            )
        tensor = (tensor if scale is None else tensor.float() * scale).to(self.dtype)
        if self.dtype == torch.float16 and not _is_finite(tensor):
            raise ConfigError(f"the tensor {name} in {self.folder} is too large for float16; use --dtype bfloat16")
        return tensor

    def skip(self, prefix: str) -> int:
        """Count the tensors under a prefix as read. Returns how many there are."""
        names = {name for name in self.names if name.startswith(prefix)}
        self._unread -= names
        return len(names)

    def leave(self, *names: str) -> None:
        """Count tensors as read, as when another rank holds them."""
        for name in names:
            if name not in self.names:
                raise ConfigError(f"the checkpoint in {self.folder} lacks the tensor {name}")
            self._unread.discard(name)
            if name + _SCALES in self.names and self._readers[name]().dtype == torch.float8_e4m3fn:
                self._unread.discard(name + _SCALES)

    def _block_scales(self, name: str, shape: tuple[int, ...], part: Part, block: tuple[int, int]) -> Tensor:
        """The scale of each element of the part."""
        sides = (*[1] * (len(shape) - 2), *block)
        scales = self.stored(name + _SCALES, *map(ceil_div, shape, sides))
        if not scales.is_floating_point():
            raise ConfigError(f"the scales of {name} in {self.folder} are {scales.dtype}, which is not supported")
        scales = scales.float()
        for axis, (size, side, own) in enumerate(zip(shape, sides, chain(part, repeat(ALL)), strict=False)):
            scales = scales.index_select(axis, torch.arange(size, device=self.device)[own] // side)
        return scales

    def _check_finite(self, name: str, tensor: Tensor) -> Tensor:
        if not _is_finite(tensor):
            raise ConfigError(f"the tensor {name} in {self.folder} holds NaN or infinity, so the checkpoint is damaged")
        return tensor

    @contextmanager
    def exactly(self, prefix: str = "") -> Iterator["Weights"]:
        """Refuse the checkpoint if the `with` block leaves any tensor under `prefix` unread."""
        yield self
        if names := sorted(name for name in self._unread if name.startswith(prefix)):
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            raise ConfigError(
                f"the checkpoint in {self.folder} holds tensors that its architecture does not use: "
                f"{', '.join(names[:4])}{more}"
            )


def _is_finite(tensor: Tensor) -> bool:
    """Checks the minimum and maximum, which propagate NaN, to avoid allocating a mask of the tensor's size."""
    return bool(torch.stack(torch.aminmax(tensor)).isfinite().all())


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ConfigError(f"{path} is damaged, or holds more than tensors; code in it is never run") from None
    except Exception as error:  # Read as a pickle, other bytes fail with errors of any type.
        raise ConfigError(f"{path} is damaged or incomplete: {error!r:.200}") from None
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
        raise ConfigError(f"{path} must hold a state dict: tensors by name, and nothing else")
    return content


class DummyWeights(Weights):
    """Random tensors of whatever shape is asked for.

    Their range is that of vLLM's dummy weights. Values change the power that a GPU draws and so its clock, which makes
    timings comparable only at the same range.
    """

    def _open(self) -> Iterator[tuple[str, Callable[[str], Tensor]]]:
        self._generator = torch.Generator(self.device).manual_seed(0)
        return iter(())

    def leave(self, *names: str) -> None:
        pass

    def stored(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        tensor = torch.empty(torch.empty(shape, device="meta")[part].shape, dtype=self.dtype, device=self.device)
        if name == "d2t":
            return torch.zeros_like(tensor, dtype=torch.int64)
        return tensor.uniform_(-1e-3, 1e-3, generator=self._generator)

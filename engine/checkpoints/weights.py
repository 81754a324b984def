"""Reads a checkpoint's tensors. A missing, unused, misshapen or damaged tensor refuses the checkpoint, by name."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.checkpoints.hub import weight_files
from engine.checkpoints.quantization import Quantization, WeightFormat
from engine.checkpoints.quantization.codes import ALL, Codes, Part
from engine.checkpoints.quantization.scheme import unnested
from engine.errors import ConfigError

_OPTIONAL_SCALES = (
    # Activations are quantised by their own range as they arrive, or not at all, so calibrated ranges go unused.
    ".input_scale",
    ".input_global_scale",
    ".input_scale_ub",
    ".activation_scale",
    ".q_scale",
    ".prob_scale",
    # These serve an FP8 KV cache, which is the user's choice.
    ".k_scale",
    ".v_scale",
    ".kv_scale",
)


class Weights:
    """The tensors of a checkpoint, handed out on the engine's device and in its dtype."""

    def __init__(
        self, folder: Path, dtype: torch.dtype, device: torch.device, quantization: Quantization | None = None
    ) -> None:
        self.folder = folder
        self.dtype = dtype
        self.device = device
        self.quantization = quantization
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for stored, read in self._open():
            name = unnested(stored)
            if name in self._readers:
                raise ConfigError(f"the tensor {name} is in two files of {folder}, so they are not one checkpoint")
            # Old checkpoints store RoPE's frequencies, which follow from the config.
            if not name.endswith("rotary_emb.inv_freq"):
                self._readers[name] = partial(read, stored)
        self.names = frozenset(self._readers)
        self._unread = {name for name in self.names if not (quantization and name.endswith(_OPTIONAL_SCALES))}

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

    def peek(self, name: str) -> Tensor:
        """The tensor in its mapped file, for its shape and dtype. This does not count as reading it."""
        return self._readers[name]()

    def transpose(self, name: str) -> None:
        """From now on, read a stack of matrices with its last two axes swapped, and the scales of its blocks too."""
        for each in (name, f"{name}_scale", f"{name}_scale_inv"):
            if each in self.names and self.peek(each).ndim == 3:
                self._readers[each] = partial(_transposed, self._readers[each])

    def stored(self, name: str, *shape: int, part: Part = (), dtypes: Sequence[torch.dtype] = ()) -> Tensor:
        """The tensor on the device, in the file's own dtype. Files are mapped, so only `part` of it is read."""
        tensor = self._read(name, dtypes)
        if tensor.shape != shape:
            raise self._misshapen(name, tensor, shape)
        # Copied on a CPU too. A view of the mapped file would change if a trainer wrote over that file.
        return self._check_finite(name, tensor[part].to(self.device, copy=True).contiguous())

    def table(self, name: str, *shape: int, dtypes: Sequence[torch.dtype]) -> Tensor:
        """As `stored`, for scales: writers differ in the axes of size 1 that they keep."""
        tensor = self._read(name, dtypes)
        if tensor.dtype == torch.uint8:  # E8M0, from before files had a type for it
            tensor = tensor.view(torch.float8_e8m0fnu)
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise self._misshapen(name, tensor, shape)
        return self._check_finite(name, tensor.reshape(shape).to(self.device, copy=True))

    def take(self, name: str, *shape: int, scale: Tensor | None = None, part: Part = ()) -> Tensor:
        """The tensor in the engine's dtype, expanded if it is quantised. `scale` multiplies its columns first."""
        if len(shape) > 1 and self._stored_format(name):
            tensor = self._check_finite(name, self.codes(name, *shape, part=part).expand())
        else:
            tensor = self.stored(name, *shape, part=part)
        if not _is_wide_float(tensor):
            raise ConfigError(
                f"the tensor {name} in {self.folder} is quantised ({tensor.dtype}), but the config does not say how"
            )
        tensor = (tensor if scale is None else tensor.float() * scale).to(self.dtype)
        if self.dtype == torch.float16 and not _is_finite(tensor):
            raise ConfigError(f"the tensor {name} in {self.folder} is too large for float16; use --dtype bfloat16")
        return tensor

    def linear_format(self, name: str) -> WeightFormat | None:
        """The format in which to serve a linear layer's weight, named as in a 16-bit checkpoint."""
        if self.quantization is not None and self.quantization.online:
            return self.quantization.format_if_quantised(name.removesuffix(".weight"))
        return self._stored_format(name)

    def codes(self, name: str, *shape: int, part: Part = ()) -> Codes:
        """A weight that has a `linear_format`, without expanding it."""
        weight_format = self.linear_format(name)
        assert weight_format is not None, f"{name} is not quantised"
        self._mark_read(*weight_format.tensor_names(name, self))
        return weight_format.read(self, name, shape, part + (ALL,) * (len(shape) - len(part)))

    def skip(self, prefix: str | tuple[str, ...]) -> int:
        """Count the tensors under a prefix, or any of several, as read. Returns how many there are."""
        names = {name for name in self.names if name.startswith(prefix)}
        self._unread -= names
        return len(names)

    def leave(self, *names: str) -> None:
        """Count weights as read, with their scales, as when another rank holds them."""
        for name in names:
            weight_format = self._stored_format(name)
            self._mark_read(*(weight_format.tensor_names(name, self) if weight_format else [name]))

    def _stored_format(self, name: str) -> WeightFormat | None:
        if self.quantization is None or self.quantization.online:
            return None
        if name in self.names and _is_wide_float(self._readers[name]()):
            return None
        return self.quantization.format_if_quantised(name.removesuffix(".weight"))

    def _mark_read(self, *names: str) -> None:
        for name in names:
            if name not in self.names:
                raise ConfigError(f"the checkpoint in {self.folder} lacks the tensor {name}")
            self._unread.discard(name)

    def _read(self, name: str, dtypes: Sequence[torch.dtype]) -> Tensor:
        self._mark_read(name)
        tensor = self._readers[name]()
        if dtypes and tensor.dtype not in dtypes:
            raise ConfigError(f"the tensor {name} in {self.folder} is {tensor.dtype}, but its format needs {dtypes[0]}")
        return tensor

    def _misshapen(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> ConfigError:
        return ConfigError(
            f"the tensor {name} in {self.folder} has shape {list(tensor.shape)}, but the config needs {list(shape)}"
        )

    def _check_finite(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and not _is_finite(tensor):
            raise ConfigError(f"the tensor {name} in {self.folder} holds NaN or infinity, so the checkpoint is damaged")
        return tensor

    def _is_placeholder_bias(self, name: str) -> bool:
        """AutoGPTQ saves a bias of zeros for each linear layer that has none."""
        module = name.removesuffix(".bias")
        return f"{module}.qweight" in self.names and not self._readers[name]().any()

    @contextmanager
    def exactly(self, prefix: str = "") -> Iterator["Weights"]:
        """Refuse the checkpoint if the `with` block leaves any tensor under `prefix` unread."""
        yield self
        unread = (name for name in self._unread if name.startswith(prefix))
        if names := sorted(name for name in unread if not self._is_placeholder_bias(name)):
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            raise ConfigError(
                f"the checkpoint in {self.folder} holds tensors that its architecture does not use: "
                f"{', '.join(names[:4])}{more}"
            )


def _transposed(read: Callable[[], Tensor]) -> Tensor:
    return read().mT


def _is_wide_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _is_finite(tensor: Tensor) -> bool:
    """Goes by extremes, which propagate NaN, to avoid allocating a mask of the tensor's size."""
    if not tensor.numel():
        return True
    # In the 8-bit floats, the only values that are not finite have all their bits set, apart from a sign.
    if tensor.dtype == torch.float8_e4m3fn:
        return bool(tensor.view(torch.uint8).max() < 0xFF) and bool(tensor.view(torch.int8).max() < 0x7F)
    if tensor.itemsize == 1:
        return bool(tensor.view(torch.uint8).max() < 0xFF)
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
    timings comparable only at the same range. Biases are 0: at that range they would outweigh every token, and a
    router would send all rows to the same few experts.
    """

    def _open(self) -> Iterator[tuple[str, Callable[[str], Tensor]]]:
        self._generator = torch.Generator(self.device).manual_seed(0)
        return iter(())

    def linear_format(self, name: str) -> WeightFormat | None:
        return self.quantization.expected_format(name.removesuffix(".weight")) if self.quantization else None

    def stored(self, name: str, *shape: int, part: Part = (), dtypes: Sequence[torch.dtype] = ()) -> Tensor:
        size = torch.empty(shape, device="meta")[part].shape
        dtype = dtypes[0] if dtypes else self.dtype
        if name == "d2t":
            return torch.zeros(size, dtype=torch.int64, device=self.device)
        if name.endswith("bias"):
            return torch.zeros(size, dtype=dtype, device=self.device)
        if not dtype.is_floating_point:  # packed codes
            tensor = torch.empty(size, dtype=dtype, device=self.device)
            tensor.view(torch.uint8).random_(0, 256, generator=self._generator)
            return tensor
        bound = 1.0 if dtype == torch.float8_e4m3fn else 1e-3  # FP8 codes are multiplied by their scales
        tensor = torch.empty(size, dtype=self.dtype, device=self.device)
        return tensor.uniform_(-bound, bound, generator=self._generator).to(dtype)

    def table(self, name: str, *shape: int, dtypes: Sequence[torch.dtype]) -> Tensor:
        if name.endswith(("_scale_2", "_global_scale")):
            return torch.ones(shape, device=self.device)
        # Equal scales would be stored once, and take less room than real ones.
        return torch.empty(shape, device=self.device).uniform_(2e-3, 1e-2, generator=self._generator).to(dtypes[0])

    def _stored_format(self, name: str) -> WeightFormat | None:
        return None

    def _mark_read(self, *names: str) -> None:
        pass

"""Which of a checkpoint's modules are quantised, and in which format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from engine.checkpoints.quantization.four_bit import Fp4Format, Int4Format, StackedMxfp4Format
from engine.checkpoints.quantization.fp8 import Fp8Format

WeightFormat = Fp8Format | Int4Format | Fp4Format | StackedMxfp4Format

_NESTED_PREFIX = "model.language_model."
_WRAPPED_PREFIX = "language_model."  # older: before all of the language model's names, its head's too


def unnested(name: str) -> str:
    """A model with a vision tower keeps its language model one level down. We name tensors without that level."""
    # When transformers saves Kimi K2.5, it gives the layers the name that the vision tower's have.
    name = name.replace("language_model.model.blocks.", "model.layers.", 1)
    return name.removeprefix(_WRAPPED_PREFIX).replace(_NESTED_PREFIX, "model.", 1)


@dataclass(frozen=True)
class Modules:
    """The modules whose names start with a match of one of the regular expressions."""

    patterns: tuple[str, ...] = ()

    @classmethod
    def of(cls, patterns: Iterable[str]) -> "Modules":
        return cls(tuple(patterns))

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile("|".join(f"(?:{pattern})" for pattern in self.patterns) or "(?!)")

    @cached_property
    def _answers(self) -> dict[str, bool]:
        """GLM-5 lists hundreds of patterns, and planning asks about each module many times."""
        return {}

    def __contains__(self, module: str) -> bool:
        if module not in self._answers:
            names = (module, module.replace("model.", _NESTED_PREFIX, 1), _WRAPPED_PREFIX + module)
            self._answers[module] = any(map(self.regex.match, names))
        return self._answers[module]


EVERY_MODULE = Modules(("",))


@dataclass(frozen=True)
class Quantization:
    method: str
    """As `--quantization` names it."""
    rules: tuple[tuple[Modules, WeightFormat], ...]
    """The first that holds a module gives its format."""
    ignored: Modules = Modules()
    """What the config says it leaves in 16 bits. Configs get this wrong, so the tensors decide where they are known."""
    index: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The names in the safetensors index, if there is one."""
    online: bool = False
    """Whether the checkpoint is in 16 bits, and its linear layers are quantised as they load."""

    def describe(self) -> str:
        formats = dict.fromkeys(weight_format.describe() for _, weight_format in self.rules)
        return f"{' and '.join(formats) or '16 bits'} ({'quantised at load' if self.online else self.method})"

    def format_if_quantised(self, module: str) -> WeightFormat | None:
        return next((weight_format for modules, weight_format in self.rules if module in modules), None)

    def expected_format(self, module: str) -> WeightFormat | None:
        """The format that a module will turn out to have, as far as can be told without its weights."""
        weight = f"{module}.weight"
        if weight in self.index:
            quantised = f"{weight}_scale" in self.index or f"{weight}_scale_inv" in self.index
        else:
            quantised = module not in self.ignored
        return self.format_if_quantised(module) if quantised else None

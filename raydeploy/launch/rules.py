"""What can be done with a flag of SGLang or vLLM. The flags themselves are listed in table.py."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum


class Arity(Enum):
    """How many of the words after a flag are its values."""

    SWITCH = "no value"
    ONE = "one value"
    MANY = "one or more values"
    ANY = "any number of values"


@dataclass(frozen=True)
class Alias:
    """Means the same as `target`, which is one of our flags or another row of the table."""

    target: str
    values: Mapping[str, str | None] = field(default_factory=dict)
    """Our value for each of the peer's that differs. `None` asks for our default, and "" turns a switch on."""
    also: tuple[str, ...] = ()
    """Further flags of ours that `values` sets in the same way."""


@dataclass(frozen=True)
class Expand:
    """Takes a JSON object, and each key has its own row: `--speculative-config.method`."""


@dataclass(frozen=True)
class Ignore:
    """Cannot change a reply, so it is only named in a notice."""


@dataclass(frozen=True)
class Refuse:
    """Needs something that Outrider lacks."""

    advice: str
    unless: tuple[str, ...] = ()
    """Values that ask for nothing, with which the flag is ignored."""


@dataclass(frozen=True)
class SameAs:
    """Is ignored if its value repeats that of one of our settings, and refused if not."""

    setting: str
    advice: str


Treatment = Alias | Expand | Ignore | Refuse | SameAs


@dataclass(frozen=True)
class Rule:
    name: str
    arity: Arity
    treatment: Treatment
    vllm_only: bool
    """Whether the flag shows that the command was written for vLLM."""


def rules(treatment: Treatment, *, both: str = "", sglang: str = "", vllm: str = "") -> list[Rule]:
    """One rule for each flag in the space-separated lists, which say who has the flag.

    `--flag` is a switch, `--flag=` takes one value and `--flag=...` takes several. A name with a `*` is a pattern,
    and takes all words up to the next flag.
    """
    shared_or_sglang = [_rule(entry, treatment, vllm_only=False) for entry in f"{both} {sglang}".split()]
    return shared_or_sglang + [_rule(entry, treatment, vllm_only=True) for entry in vllm.split()]


def _rule(entry: str, treatment: Treatment, vllm_only: bool) -> Rule:
    name = entry.partition("=")[0]
    arities = {"": Arity.SWITCH, "=": Arity.ONE, "=...": Arity.MANY}
    arity = Arity.ANY if "*" in name else arities[entry.removeprefix(name)]
    return Rule(name, arity, treatment, vllm_only)

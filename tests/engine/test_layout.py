import re

import pytest
import torch

from engine import LLM, EngineConfig
from engine.config import DEFAULT_MODEL
from engine.errors import ConfigError
from engine.layout import check_layout
from engine.models import find_target
from engine.parallel import Ranks
from tests.engine.support import load_oracle
from tests.tiny import QWEN3_MOE, save_tiny_model


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("moe"), **QWEN3_MOE | {"num_experts": 6, "vocab_size": 260})


def check(model, **fields):
    check_layout(
        EngineConfig(model=str(model), **fields), find_target(EngineConfig(model=str(model)), weights=False).spec
    )


def test_the_refusal_gives_the_numbers_and_layouts_that_work():
    message = (
        "9 attention heads cannot be shared among 2 ranks; "
        "use a plain --tp-size of 1 or 3, or --tp-size 2 --dp-size 2 --enable-dp-attention"
    )
    with pytest.raises(ConfigError, match=re.escape(message)):
        check(DEFAULT_MODEL, tp_size=2)
    check(DEFAULT_MODEL, tp_size=3)
    check(DEFAULT_MODEL, tp_size=2, dp_size=2, enable_dp_attention=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tp_size": 4, "ep_size": 4}, "6 experts cannot be shared among 4 ranks"),
        ({"tp_size": 3, "attn_dp_size": 3}, "32 columns of an expert .* --dp-size 3 --enable-dp-attention --ep-size 3"),
        ({"tp_size": 4, "ep_size": 3}, "--ep-size 3 must divide --tp-size 4"),
        ({"dp_size": 2, "enable_dp_attention": True}, "--dp-size 2 must divide --tp-size 1.*use --tp-size 2"),
        ({"tp_size": 2, "enable_dp_attention": True}, "give a --dp-size"),
        ({"tp_size": 2, "attn_dp_size": 2, "dp_size": 2, "enable_dp_attention": True}, "drop one"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused(moe, fields, message):
    with pytest.raises(ConfigError, match=message):
        check(moe, **fields)


def test_experts_cannot_be_shared_out_of_a_dense_model(tiny_model):
    with pytest.raises(ConfigError, match="has none"):
        check(tiny_model, tp_size=2, ep_size=2)


def test_llm_does_not_pretend_to_split(tiny_model):
    with pytest.raises(ConfigError, match="outrider serve"):
        LLM(model=str(tiny_model), tp_size=2)


def test_the_count_of_parameters_is_that_of_the_matrices(moe):
    spec = find_target(EngineConfig(model=str(moe))).spec
    named = load_oracle(moe).named_parameters()
    matrices = sum(each.numel() for name, each in named if each.ndim > 1 and not name.endswith(".gate.weight"))
    assert spec.weight_bytes(Ranks.describe(1), torch.float32) == 4 * matrices
    assert spec.weight_bytes(Ranks.describe(2), torch.float32) == 4 * matrices // 2

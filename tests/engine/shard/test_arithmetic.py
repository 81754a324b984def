from dataclasses import replace

import pytest

from engine import EngineConfig
from engine.layers.moe import MoeSpec
from engine.parallel import ONE_RANK, Ranks
from engine.preflight import preflight
from engine.shard.arithmetic import launch_bound_rows, prefill_cost
from engine.shard.buckets import mixed_buckets, prefill_buckets
from tests.engine.support import make_llm


@pytest.fixture
def qwen3_8b(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096,'
        '"intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}'
    )
    return preflight(EngineConfig(model=str(tmp_path), load_format="dummy")).target.spec


def test_the_8b_affords_about_2048_tokens_at_30000_and_more_on_more_ranks(qwen3_8b):
    cost = prefill_cost(qwen3_8b, ONE_RANK)
    assert 4096 < cost.affordable_tokens(0) < 5120
    assert 2048 < cost.affordable_tokens(30_000) < 2300
    assert prefill_cost(qwen3_8b, Ranks.describe(2)).per_key == cost.per_key / 2


def test_only_a_model_too_small_to_hide_its_launches_has_graphs_for_large_prefills(qwen3_8b):
    large = launch_bound_rows(qwen3_8b, ONE_RANK)
    assert (prefill_buckets(8192, large)[-1], mixed_buckets(8192, 256, large)[-1]) == (1024, 2048)
    small = 20 * large
    assert prefill_buckets(8192, small)[-1] == mixed_buckets(8192, 256, small)[-1] == 4096
    assert prefill_buckets(2048, small)[-1] == 2048


def test_only_the_experts_that_a_token_uses_count(qwen3_8b):
    experts = MoeSpec(hidden_size=4096, intermediate_size=12288 // 4, num_experts=64, top_k=4)
    moe = replace(qwen3_8b, layers=tuple(replace(layer, feed_forward=experts) for layer in qwen3_8b.layers))
    assert prefill_cost(moe, ONE_RANK) == prefill_cost(qwen3_8b, ONE_RANK)


def test_a_chunk_size_that_the_user_chose_is_kept(plain, tiny_model):
    assert plain.shard.report.prefill_cost is not None
    assert make_llm(tiny_model, chunked_prefill_size=16384).shard.report.prefill_cost is None

from engine import EngineConfig
from engine.shard.prepare import prepare


def test_grammars_end_at_an_overridden_eos_token(tiny_model):
    assert 7 not in prepare(EngineConfig(model=str(tiny_model))).eos_tokens
    assert 7 in prepare(EngineConfig(model=str(tiny_model), hf_overrides={"eos_token_id": 7})).eos_tokens

import pytest

from engine import EngineConfig
from engine.errors import ConfigError
from engine.shard import memory
from raydeploy.bench.rounds import bench_rounds
from raydeploy.bench.settings import RoundsConfig
from tests.tiny import QWEN3_5, save_tiny_model


def test_a_batch_above_the_running_requests_that_the_engine_chose_is_refused(tmp_path, monkeypatch):
    hybrid = save_tiny_model(tmp_path, **QWEN3_5 | {"linear_value_head_dim": 256, "linear_key_head_dim": 16})
    monkeypatch.setattr(memory, "available_bytes", lambda *_: 48 << 20)
    with pytest.raises(ConfigError, match="a batch of 128 needs --max-running-requests 128"):
        bench_rounds(EngineConfig(model=str(hybrid), device="cpu"), RoundsConfig(batch_sizes=(128,), in_process=True))

import shlex
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import transformers

from engine.config import EngineConfig
from raydeploy.launch import read_launch
from raydeploy.settings import ListenConfig, ServeConfig

KINDS = (EngineConfig, ServeConfig, ListenConfig)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders that hold only a config.json, by the word that stands for each in a command."""
    root = tmp_path_factory.mktemp("configs")
    transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"]).save_pretrained(root / "dense")
    transformers.Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"]).save_pretrained(root / "moe")
    return {"DENSE": str(root / "dense"), "MOE": str(root / "moe")}


@pytest.fixture
def launch(models):
    """Reads the flags of `outrider serve`. `changed` holds the settings that differ from their defaults."""

    def read(command):
        result = read_launch([models.get(word, word) for word in shlex.split(command)], KINDS)
        changed = {}
        for settings in result.settings:
            defaults = asdict(type(settings)())
            changed |= {name: value for name, value in asdict(settings).items() if value != defaults[name]}
        if changed.get("model") in models.values():
            del changed["model"]
        engine, deployment, _ = result.settings
        return SimpleNamespace(changed=changed, engine=engine, deployment=deployment, notices=result.notices)

    return read

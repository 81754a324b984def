import pytest

from tests.tiny import QWEN3_MOE, save_tiny_draft, save_tiny_model


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("moe"), **QWEN3_MOE, mlp_only_layers=[2], num_hidden_layers=3)


@pytest.fixture(scope="session")
def moe_draft(tmp_path_factory, moe):
    return save_tiny_draft(tmp_path_factory.mktemp("moe-draft"), moe)

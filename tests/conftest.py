import os

import pytest
import torch

# Triton reads this when a kernel is defined, so it has to be set before the engine is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from tests.tiny import save_tiny_draft, save_tiny_model

# Tiny models gain nothing from threads, and lose much when a cluster's processes share the cores.
torch.set_num_threads(1)


def stream_of(item):
    """Tests that share costly fixtures go to the same process. Those that may start Ray never run side by side."""
    if not item.nodeid.startswith("tests/engine/"):
        return "ray"
    return (item.callspec.params.get("speculate") if hasattr(item, "callspec") else None) or item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(stream_of(item)))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory, tiny_model):
    return save_tiny_draft(tmp_path_factory.mktemp("tiny-draft"), tiny_model)

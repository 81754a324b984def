import shutil

import pytest


@pytest.fixture
def model(tiny_model, tmp_path):
    """A copy of the tiny model, to be edited."""
    return shutil.copytree(tiny_model, tmp_path / "model")

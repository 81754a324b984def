import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90])  # the least shared memory, and Hopper's own tiles
def test_kernels_compile_and_fit_in_shared_memory(capability):
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.kernels.latent.ahead_of_time", str(capability)],
        cwd=Path(__file__).parents[4],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) >= {"_latent_attention", "_sparse_attention", "_select_best", "_route_sigmoid"}

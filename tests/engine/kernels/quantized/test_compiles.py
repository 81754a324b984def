import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_kernels_compile_and_fit_in_shared_memory(capability):
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.kernels.ahead_of_time", str(capability)],
        cwd=Path(__file__).parents[4],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = set(done.stdout.split())
    assert compiled >= {"weight_only_gemm", "_expand", "_rope_store", "_attention", "_activate", "_add_rms_norm"}
    assert ("fp8_gemm" in compiled) == (capability >= 89)
    assert ("_prefill_attention" in compiled) == (capability == 90)

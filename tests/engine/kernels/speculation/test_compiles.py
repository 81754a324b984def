import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_kernels_compile_for_hopper():
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.kernels.speculation.ahead_of_time"],
        cwd=Path(__file__).parents[4],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) == {
        "_block_convolution",
        "_select_path",
        "_select_tree",
        "_group_maxima",
        "_top_of_best_groups",
        "_guess_blocks",
        "_guess_rows",
        "_ngram_lookup",
        "_record",
        "_suffix_lookup",
    }

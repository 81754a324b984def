import os
import subprocess
import sys

import pytest

from tests.raydeploy.processes import ROOT

SHARING = """
import subprocess, sys
from pathlib import Path
from raydeploy.imports import shared_bytecode

with shared_bytecode("heavy"):
    subprocess.run([sys.executable, "-c", "import heavy"], check=True)
    second = subprocess.run([sys.executable, "-v", "-c", "import heavy"], check=True, capture_output=True, text=True)
print(next(line for line in second.stderr.splitlines() if line.startswith("# code object") and "heavy" in line))
"""
HIDING = """
import gc, importlib.util
from raydeploy.imports import quick_imports

with quick_imports():
    assert importlib.util.find_spec("torchvision") is None
import torchvision
assert gc.isenabled()
"""


def run(program, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables |= {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]), "TMPDIR": str(folder)}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=inherited | variables, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("may_write", [True, False])
def test_a_second_process_finds_bytecode_and_only_a_writable_install_keeps_it(tmp_path, may_write):
    (tmp_path / "heavy.py").touch()
    source = run(SHARING, tmp_path, PYTHONDONTWRITEBYTECODE="" if may_write else "1")
    assert ".pyc" in source
    assert ("outrider-" in source) != may_write
    assert {path.name for path in tmp_path.iterdir()} == ({"heavy.py", "__pycache__"} if may_write else {"heavy.py"})


def test_an_unused_package_is_hidden_only_during_the_imports(tmp_path):
    (tmp_path / "torchvision.py").write_text("print('imported')")
    assert run(HIDING, tmp_path) == "imported\n"

import ast
import os
import subprocess
from pathlib import Path

import pytest

import engine.kernels
from tests.environments import python_with


def test_every_name_that_a_kernel_does_not_specialize_on_is_one_of_its_parameters():
    """Triton ignores an unknown name. The kernel would then compile again, in mid-service, for a new value."""
    listed = []
    unknown = []
    for path in Path(engine.kernels.__file__).parent.rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if not isinstance(function, ast.FunctionDef):
                continue
            parameters = {parameter.arg for parameter in function.args.args}
            options = [option for decorator in function.decorator_list for option in getattr(decorator, "keywords", [])]
            for option in options:
                if option.arg.startswith("do_not_specialize"):
                    names = ast.literal_eval(option.value)
                    listed += names
                    unknown += [f"{path.name}: {function.name}({name})" for name in names if name not in parameters]
    assert listed
    assert unknown == []


@pytest.mark.slow
def test_every_kernel_of_a_step_binds_and_compiles_under_the_oldest_triton(tmp_path):
    """The interpreter skips both. Triton 3.6's binder, for one, overwrites an argument that is named `params`."""
    python = python_with("oldest-triton", "--no-deps", "triton==3.6.0")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [python, "-m", "tests.engine.kernels.compile_steps", tmp_path]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    assert {"_attention", "_accept", "_delta_rule", "_process_logits"} < set(done.stdout.split())

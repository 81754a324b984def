import ast
from pathlib import Path

import engine.kernels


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

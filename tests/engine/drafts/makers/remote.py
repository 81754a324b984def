"""Calls into a draft maker's own package, which runs in a side environment. Calls and answers are lines of JSON."""

import json
import os
import subprocess
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.environments import python_with

# dflash and specforge pin another torch, and their models need nothing that we lack.
REQUIREMENTS = {
    "dflash": ("--no-deps", "dflash==0.1.0"),
    "specforge": ("--no-deps", "specforge==0.2.0"),
    "speculators": ("speculators==0.9.0",),
}


@contextmanager
def maker(package):
    """Gives `call(name, *args, **keywords)`, for the functions of the module `in_<package>` beside this one."""
    command = [python_with(package, *REQUIREMENTS[package]), "-m", f"tests.engine.drafts.makers.in_{package}"]
    options = {"cwd": Path(__file__).parents[4], "env": os.environ | {"TORCH_COMPILE_DISABLE": "1"}, "text": True}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as process:

        def call(name, *args, **keywords):
            print(json.dumps([name, args, keywords], default=str), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline() or '{"error": "it ended without an answer"}')
            if "error" in answer:
                raise RuntimeError(f"{package}: {answer['error']}")
            return answer["value"]

        try:
            yield call
        finally:
            process.kill()


@torch.no_grad()
def answer_calls(functions):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the packages print must not pass for an answer
    torch.set_num_threads(1)
    for line in sys.stdin:
        name, args, keywords = json.loads(line)
        try:
            answer = {"value": functions[name](*args, **keywords)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer, default=torch.Tensor.tolist), file=answers, flush=True)

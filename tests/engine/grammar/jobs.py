"""Jobs for the sandbox, in a module that is quick to import."""

import os
import time
from functools import partial
from pathlib import Path

from engine.grammar.sandbox import Sandbox


def echo(text, vocabulary, cpu_seconds=0.0):
    end = time.process_time() + cpu_seconds
    while time.process_time() < end:
        pass
    return text


def pid(name, vocabulary):
    return str(os.getpid())


def spin(pid_file, vocabulary):
    Path(pid_file).write_text(str(os.getpid()))
    while True:
        pass


def sleep_unless(file, vocabulary):
    if not Path(file).exists():
        time.sleep(600)
    return "awake"


def allocate(size, vocabulary):
    bytes(size)
    return "allocated"


def own_a_sandbox(folder):
    sandbox = Sandbox((Path(folder) / "tokenizer.json").read_text(), [2], __name__)
    sandbox.submit(partial(spin, f"{folder}/pid"), "field").result()

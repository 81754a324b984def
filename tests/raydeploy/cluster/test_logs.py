import subprocess
import sys

from raydeploy.cluster.logs import Warnings

WRITER = """
import logging
from raydeploy.cluster.logs import log_to_stderr
log_to_stderr()
logging.getLogger("engine.shard").info("loaded")
logging.getLogger("engine.shard").warning("the pool is small")
logging.getLogger("other").warning("not the engine's")
logging.getLogger("engine").warning("the draft is poor")
"""


def line(text):
    return f"2026-01-02 03:04:05,678 WARNING engine.shard: {text}\n"


def test_the_warnings_of_two_engines_come_once(tmp_path):
    for name in ("worker-a.err", "worker-b.err"):
        with (tmp_path / name).open("w") as log:
            subprocess.run([sys.executable, "-c", WRITER], stderr=log, check=True)
    warnings = Warnings(tmp_path)
    assert warnings.take() == ["the pool is small", "the draft is poor"]
    assert warnings.take() == []


def test_a_half_written_line_waits_for_its_end(tmp_path):
    log = tmp_path / "worker-a.err"
    warnings = Warnings(tmp_path)
    log.write_text(line("the pool is small")[:-6])
    assert warnings.take() == []
    log.write_text(line("the pool is small"))
    assert warnings.take() == ["the pool is small"]


def test_a_rotated_file_is_read_from_its_start(tmp_path):
    log = tmp_path / "worker-a.err"
    warnings = Warnings(tmp_path)
    log.write_text(line("a long first warning"))
    assert warnings.take() == ["a long first warning"]
    log.write_text(line("the next"))
    assert warnings.take() == ["the next"]

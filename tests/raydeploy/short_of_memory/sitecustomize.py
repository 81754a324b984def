"""On a server's PYTHONPATH, makes its shards find 48 MiB of free memory. Ray's own processes see the real amount."""

import sys

import psutil

_virtual_memory = psutil.virtual_memory


def virtual_memory():
    memory = _virtual_memory()
    caller = sys._getframe(1).f_globals["__name__"]
    return memory._replace(available=48 << 20) if caller == "engine.shard.memory" else memory


psutil.virtual_memory = virtual_memory

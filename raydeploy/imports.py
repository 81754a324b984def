"""Makes imports cheaper. They are most of a start, since several processes make them one after another."""

import contextlib
import gc
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

_UNUSED = ("accelerate", "kernels", "scipy", "sklearn", "torchaudio", "torchvision")
"""transformers imports each of these that is installed, though no config and no tokenizer needs them."""


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """For the first use of torch and transformers, in a process that runs nobody else's code."""
    modules: dict[str, Any] = sys.modules
    hidden = [name for name in _UNUSED if name not in modules]
    modules.update(dict.fromkeys(hidden))  # `None` there means that a module is absent
    gc.disable()  # imports make millions of objects that last, and collections would walk them again and again
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            modules.pop(name, None)


@contextlib.contextmanager
def shared_bytecode(package: str = "torch") -> Iterator[None]:
    """If `package` has no bytecode and cannot be given any, keep all bytecode in a temporary folder.

    That is common in container images. Every process started from this one would compile the same sources again.
    """
    if not _is_compiled_in_every_process(package):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="outrider-", ignore_cleanup_errors=True) as folder:
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        sys.pycache_prefix = folder
        sys.dont_write_bytecode = False
        try:
            yield
        finally:
            sys.dont_write_bytecode = True  # or a late import would make the folder again


def _is_compiled_in_every_process(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None or spec.cached is None or os.path.exists(spec.cached):
        return False
    if sys.dont_write_bytecode:
        return True
    return sys.pycache_prefix is None and not os.access(os.path.dirname(spec.origin), os.W_OK)

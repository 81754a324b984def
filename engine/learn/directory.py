"""`--speculative-learn-dir`: a folder for each of the last few drafts, and a link to the newest.

A folder is complete before the link names it, and is never changed afterwards. So engines can share the directory.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import struct
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from engine.drafts.checkpoint import SHORTLIST_FILE
from engine.drafts.held import DraftContent, HeldDraft
from engine.drafts.learnable import HISTORY_KEY, LATEST, History
from engine.transfer import Download

logger = logging.getLogger(__name__)

_NUM_KEPT = 3
_OWN_FOLDER = re.compile(r"draft-\d{6,}-[0-9a-f]{8}")
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class DraftDirectory:
    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="save-draft")
        self._lock = threading.Lock()
        self._waiting: tuple[HeldDraft, Download, History] | None = None

    def save(self, base: HeldDraft, learned: DraftContent, history: History) -> None:
        """Save `base` with the `learned` tensors, in the background. A draft that still waits its turn is skipped."""
        with self._lock:
            self._waiting = (base, Download(*learned.parts), history)
        self._thread.submit(self._save_waiting)

    def flush(self) -> None:
        self._thread.submit(self._save_waiting).result()

    def _save_waiting(self) -> None:
        with self._lock:
            waiting = self._waiting
            self._waiting = None
        if waiting is None:
            return
        base, download, history = waiting
        learned = base.content.trainable.with_parts(download.wait())
        content = DraftContent(base.content.tensors | learned.tensors, learned.shortlist)
        folder = self._path / f"draft-{history.version:06d}-{uuid.uuid4().hex[:8]}"
        try:
            self._write(folder, base.config | {HISTORY_KEY: history._asdict()}, content)
        except Exception as error:
            logger.warning("version %d of the draft could not be saved in %s: %s", history.version, self._path, error)
            shutil.rmtree(folder, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):  # another engine is pruning too
                self._prune()

    def _write(self, folder: Path, config: dict[str, Any], content: DraftContent) -> None:
        folder.mkdir(parents=True)
        with _durable(folder / "model.safetensors") as file:
            _write_safetensors(file, content.tensors)
        if content.shortlist is not None:
            with _durable(folder / SHORTLIST_FILE) as file:
                file.write(json.dumps({"token_ids": content.shortlist.tolist()}).encode())
        with _durable(folder / "config.json") as file:
            file.write(json.dumps(config, indent=2).encode() + b"\n")
        link = folder / LATEST
        link.symlink_to(folder.name)
        os.replace(link, self._path / LATEST)

    def _prune(self) -> None:
        folders = [each for each in self._path.iterdir() if _OWN_FOLDER.fullmatch(each.name)]
        latest = (self._path / LATEST).readlink().name
        for folder in sorted(folders, key=lambda each: each.stat().st_mtime_ns)[:-_NUM_KEPT]:
            if folder.name != latest:
                shutil.rmtree(folder)


@contextlib.contextmanager
def _durable(path: Path) -> Any:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _write_safetensors(file: BinaryIO, tensors: dict[str, Tensor]) -> None:
    """The library's writer holds the GIL while it copies, which would stall the shard's loop."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # which keeps every tensor aligned
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, tensor in ordered:
        file.write(tensor.flatten().view(torch.uint8).numpy().data)

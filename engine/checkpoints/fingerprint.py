"""Tells checkpoints apart without reading all of them."""

from hashlib import blake2b
from pathlib import Path

_SAMPLE_BLOCKS = 512
_BLOCK_BYTES = 4096


def fingerprint(files: list[Path]) -> str:
    """A hash of blocks spread evenly over the files. Hashing all of a large model would take minutes."""
    digest = blake2b(digest_size=8)
    for file in files:
        stride = max(file.stat().st_size * len(files) // _SAMPLE_BLOCKS, _BLOCK_BYTES)
        with file.open("rb") as stream:
            for offset in range(0, file.stat().st_size, stride):
                stream.seek(offset)
                digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()

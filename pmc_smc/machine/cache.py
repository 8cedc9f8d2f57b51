"""Compiled code on disk. The cache can only save time: whatever is wrong with it costs a compilation.

An entry is one file, named by the hash of its key, that holds a checksum and then a pickle. Loading it runs
code, so it is loaded only if it is whole, is the user's own, and could not have been changed by anyone else.
"""

import contextlib
import hashlib
import os
import pickle
import stat
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle
import platformdirs

# Windows has neither owners nor modes in `os.stat`. There the user's cache folder is private.
_USER = os.geteuid() if os.name == "posix" else None
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def load(kind: str, key: str) -> Any:
    """What `store` kept under `key`, or None."""
    path = _path(kind, key)
    try:
        with path.open("rb") as file:
            status, checksum, content = os.fstat(file.fileno()), file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    is_private = status.st_uid == _USER and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    is_sound = (is_private or _USER is None) and checksum == _checksum(path, content)
    return pickle.loads(content) if is_sound else None


def store(kind: str, key: str, entry: Any) -> None:
    """Keep `entry` if the disk allows. Other processes see all of it or none."""
    path, content = _path(kind, key), cloudpickle.dumps(entry)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as draft:
            draft.write(_checksum(path, content) + content)
            draft.close()
            os.replace(draft.name, path)


def _path(kind: str, key: str) -> Path:
    """Users who share a folder have separate files in it."""
    root = Path(os.environ.get("PMC_SMC_CACHE_DIR") or platformdirs.user_cache_dir("pmc_smc"))
    return root / kind / hashlib.sha256(f"{_USER} {key}".encode()).hexdigest()[:32]


def _checksum(path: Path, content: bytes) -> bytes:
    """It covers the name, so that one entry cannot stand in for another."""
    return hashlib.sha256(path.name.encode() + content).digest()

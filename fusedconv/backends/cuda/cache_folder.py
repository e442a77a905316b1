"""A cache on disk: a file for each key, replaced atomically and never locked."""

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_LEFTOVER = ".tmp"  # That of a writer that was killed.
# Listing a full folder takes longer than compiling a kernel, so only some writes do it.
_LISTINGS_PER_CAPACITY = 64
_allowances: dict[Path, int] = {}  # What this process may write before it lists a folder again.
_log = logging.getLogger("fusedconv")


def default_folder() -> Path | None:
    """The one above all our caches. None if FUSEDCONV_CACHE_DIR is empty, which turns them off."""
    chosen = os.environ.get("FUSEDCONV_CACHE_DIR")
    if chosen is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fusedconv")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class CacheFolder:
    """One that cannot be read or written is only slower, so `read` and `write` never raise.

    `cost` takes a file's size, and says how much of the `capacity` the file uses.
    """

    def __init__(
        self, path: Path | None, suffix: str, capacity: int, cost: Callable[[int], int]
    ) -> None:
        self.path, self._suffix, self._capacity, self._cost = path, suffix, capacity, cost

    def _file(self, folder: Path, key: str) -> Path:
        return folder / f"{digest(key.encode())}{self._suffix}"

    def read(self, key: str) -> bytes | None:
        content = None
        if self.path is not None:
            with contextlib.suppress(OSError):
                content = (file := self._file(self.path, key)).read_bytes()
                os.utime(file)
        return content

    def write(self, key: str, content: bytes) -> None:
        if self.path is None:
            return
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(dir=self.path, suffix=_LEFTOVER)
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            os.replace(temporary, self._file(self.path, key))
            _allowances[self.path] = _allowances.get(self.path, 0) - self._cost(len(content))
            if _allowances[self.path] < 0:
                _allowances[self.path] = share = self._capacity // _LISTINGS_PER_CAPACITY
                self._prune(room=share)
        except OSError as error:
            _log.debug("could not write to %s: %r", self.path, error)

    def files(self) -> dict[Path, os.stat_result]:
        found = {}
        for file in self.path.glob("*") if self.path else ():
            with contextlib.suppress(OSError):  # Another process may have just dropped it.
                if file.suffix in (self._suffix, _LEFTOVER):
                    found[file] = file.stat()
        return found

    def _prune(self, room: int) -> None:
        """Once it has less `room` left, drops the least recently used quarter."""
        files = self.files()
        used = sum(self._cost(status.st_size) for status in files.values())
        if used + room > self._capacity:
            for file in sorted(files, key=lambda each: files[each].st_mtime_ns):
                if used > self._capacity * 3 // 4:
                    file.unlink(missing_ok=True)
                    used -= self._cost(files[file].st_size)

    def clear(self) -> None:
        for file in self.files():
            file.unlink(missing_ok=True)

    def why_unwritable(self) -> str | None:
        try:
            if self.path is not None:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            return error.strerror
        return None

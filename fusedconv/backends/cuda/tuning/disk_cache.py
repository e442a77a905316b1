"""Tuning results on disk: one small JSON file a problem, replaced atomically and never locked."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from fusedconv.backends.cuda.choice import KINDS, Choice, Verdict

FORMAT = 1
_log = logging.getLogger("fusedconv")


def default_folder() -> Path | None:
    """None if FUSEDCONV_CACHE_DIR is empty, which turns the cache off."""
    chosen = os.environ.get("FUSEDCONV_CACHE_DIR")
    if chosen is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fusedconv")


def why_unwritable(folder: Path) -> str | None:
    try:
        (folder := folder / f"v{FORMAT}").mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _parse_choice(fields: Any) -> Choice:
    kind, padded, engine, knobs, compiled, mirrored, joins = fields
    if kind not in KINDS:
        raise ValueError(f"unknown kind {kind!r}")
    knobs = tuple((int(knob), int(value)) for knob, value in knobs)
    return Choice(
        kind, bool(padded), int(engine), knobs, bool(compiled), bool(mirrored), int(joins)
    )


class DiskCache:
    """A cache that cannot be read or written is only slower, so no method raises."""

    def __init__(self, folder: Path | None, capacity: int = 4096) -> None:
        self._folder = None if folder is None else folder / f"v{FORMAT}"
        self._capacity = capacity

    def load(self, key: str) -> Verdict | None:
        if self._folder is None:
            return None
        path = self._folder / f"{_digest(key)}.json"
        try:
            entry = json.loads(path.read_text())
            if entry["checksum"] != _digest(key + json.dumps(entry["verdict"])):
                raise ValueError("wrong checksum")
            best, microseconds, precompiled = entry["verdict"]
            verdict = Verdict(_parse_choice(best), float(microseconds), _parse_choice(precompiled))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            _log.debug("ignoring %s: %r", path, error)
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return verdict

    def store(self, key: str, verdict: Verdict) -> None:
        if self._folder is None:
            return
        entry = {"key": key, "verdict": verdict, "checksum": _digest(key + json.dumps(verdict))}
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(dir=self._folder, suffix=".tmp")
            with os.fdopen(descriptor, "w") as file:
                json.dump(entry, file)
            os.replace(temporary, self._folder / f"{_digest(key)}.json")
            self._prune(self._folder)
        except OSError as error:
            _log.debug("could not write to the tuning cache: %r", error)

    def _prune(self, folder: Path) -> None:
        """Drops the least recently used quarter, killed writers' leftovers among them."""
        paths = [path for path in folder.iterdir() if path.suffix in (".json", ".tmp")]
        if len(paths) > self._capacity:
            paths.sort(key=lambda path: path.stat().st_mtime_ns)
            for path in paths[: len(paths) - self._capacity * 3 // 4]:
                path.unlink(missing_ok=True)

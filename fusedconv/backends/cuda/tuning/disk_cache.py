"""Tuning results on disk: one small JSON file a problem."""

import json
import logging
from pathlib import Path
from typing import Any

from fusedconv.backends.cuda.cache_folder import CacheFolder, digest
from fusedconv.backends.cuda.choice import KINDS, Choice, Verdict

FORMAT = 1
_log = logging.getLogger("fusedconv")


def _checksum(key: str, verdict: Any) -> str:
    return digest((key + json.dumps(verdict)).encode())


def _parse_choice(fields: Any) -> Choice:
    kind, padded, engine, knobs, compiled, mirrored, joins, *later = fields  # Old ones lack some.
    if kind not in KINDS:
        raise ValueError(f"unknown kind {kind!r}")
    knobs = tuple((int(knob), int(value)) for knob, value in knobs)
    others: Any = bool(compiled), bool(mirrored), int(joins), *map(bool, later)
    return Choice(kind, bool(padded), int(engine), knobs, *others)


class DiskCache:
    def __init__(self, root: Path | None, capacity: int = 4096) -> None:
        self.folder = CacheFolder(root and root / f"v{FORMAT}", ".json", capacity, lambda _: 1)

    def load(self, key: str) -> Verdict | None:
        if (content := self.folder.read(key)) is None:
            return None
        try:
            entry = json.loads(content)
            if entry["checksum"] != _checksum(key, entry["verdict"]):
                raise ValueError("wrong checksum")
            best, microseconds, precompiled = entry["verdict"]
            return Verdict(_parse_choice(best), float(microseconds), _parse_choice(precompiled))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            _log.debug("ignoring a damaged tuning result: %r", error)
            return None

    def store(self, key: str, verdict: Verdict) -> None:
        entry = {"key": key, "verdict": verdict, "checksum": _checksum(key, verdict)}
        self.folder.write(key, json.dumps(entry).encode())

"""Shows tuning and compiling, which can take a minute."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    log, handler = logging.getLogger("fusedconv"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)

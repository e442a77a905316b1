"""Compiled kernels on disk. A file has a line of checksum, one with the symbol, and the code."""

from pathlib import Path

from fusedconv.backends.cuda.cache_folder import CacheFolder, digest
from fusedconv.backends.cuda.jit.nvrtc import Binary

FORMAT = 1


def _checksum(key: str, body: bytes) -> bytes:
    return digest(key.encode() + body).encode()


class KernelCache:
    def __init__(self, root: Path | None, most_bytes: int = 128 * 2**20) -> None:
        path = root and root / f"kernels-v{FORMAT}"
        self.folder = CacheFolder(path, ".kernel", most_bytes, lambda size: size)

    def load(self, key: str) -> Binary | None:
        checksum, _, body = (self.folder.read(key) or b"").partition(b"\n")
        if checksum != _checksum(key, body):
            return None
        symbol, _, image = body.partition(b"\n")
        return Binary(symbol.decode(), image)

    def store(self, key: str, binary: Binary) -> None:
        body = binary.symbol.encode() + b"\n" + binary.image
        self.folder.write(key, _checksum(key, body) + b"\n" + body)

"""A worker's part of one dataset: a file with no name, which therefore can't outlive the worker."""

import asyncio
import os
import tempfile
from concurrent.futures import Executor

from dtrain.wire import Blob, read_blob


class Shard:
    def __init__(self, directory: str, disk: Executor) -> None:
        """`disk` has one thread, so reads, writes and the final close can't overtake each other."""
        self.file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self.size = 0
        self._disk = disk

    async def append(self, blob: Blob) -> int:
        offset, self.size = self.size, self.size + len(blob)
        await asyncio.wrap_future(self._disk.submit(self._write, blob.data, offset))
        return offset

    async def read(self, offset: int, size: int) -> Blob:
        return await asyncio.wrap_future(self._disk.submit(read_blob, self.file.fileno(), offset, size))

    def close(self) -> None:
        self._disk.submit(self.file.close)

    def _write(self, data: memoryview, offset: int) -> None:
        while data:
            written = os.pwrite(self.file.fileno(), data, offset)
            data, offset = data[written:], offset + written

"""A worker's part of one dataset: a file with no name, which therefore can't outlive the worker."""

import asyncio
import os
import tempfile
from concurrent.futures import Executor
from io import FileIO

from dtrain.core.slots import Slot
from dtrain.core.wire import Blob, pack, read_blob, unpack


class Shard:
    def __init__(self, directory: str, disk: Executor, file: FileIO | None = None) -> None:
        """`disk` has one thread, so reads, writes and the final close can't overtake each other.

        A `file` is the shard of another worker on this machine, which is then only read.
        """
        self.file = file or tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self.size = 0
        self._disk = disk

    async def append(self, blob: Blob) -> int:
        offset, self.size = self.size, self.size + len(blob)
        await asyncio.wrap_future(self._disk.submit(self._write, blob.data, offset))
        return offset

    async def read(self, slot: Slot, rows: range) -> Blob:
        """Read a batch, cut down to those of its rows that are in `rows`."""

        def read() -> Blob:
            blob = read_blob(self.file.fileno(), slot.offset, slot.size)
            whole = rows.start <= 0 and rows.stop >= slot.rows
            return blob if whole else pack(unpack(blob)[max(rows.start, 0) : rows.stop])

        return await asyncio.wrap_future(self._disk.submit(read))

    def close(self) -> None:
        self._disk.submit(self.file.close)

    def _write(self, data: memoryview, offset: int) -> None:
        while data:
            written = os.pwrite(self.file.fileno(), data, offset)
            data, offset = data[written:], offset + written

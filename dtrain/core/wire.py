"""Objects as single buffers, which a worker can store and forward without opening them."""

import os
import pickle
import struct
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
from numpy.typing import NDArray

# An array rather than bytes, because Dask sends arrays without copying them.
Blob: TypeAlias = NDArray[np.uint8]

LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


def pack(value: object) -> Blob:
    """Pickle `value`, keeping its arrays aligned so that `unpack` needn't copy them."""
    buffers: list[pickle.PickleBuffer] = []
    parts = [memoryview(cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append))]
    parts += [buffer.raw() for buffer in buffers]
    sizes = [len(part) for part in parts]
    starts = _starts(sizes)
    blob = np.zeros(starts[-1], np.uint8)
    struct.pack_into(f"<{len(sizes) + 1}Q", blob.data, 0, len(sizes), *sizes)
    for start, part in zip(starts, parts, strict=False):
        blob.data[start : start + len(part)] = part
    return blob


def pack_call(function: str, *args: object) -> Blob:
    """Pack a call for a rank. The function is named as "module:name", so that a worker needn't import it."""
    return pack((function, args))


def unpack(blob: Blob) -> Any:
    view = blob.data
    (count,) = LENGTH.unpack_from(view)
    sizes = list(struct.unpack_from(f"<{count}Q", view, LENGTH.size))
    head, *buffers = (view[at : at + size] for at, size in zip(_starts(sizes), sizes, strict=False))
    return pickle.loads(head, buffers=buffers)


def _starts(sizes: list[int]) -> list[int]:
    """Return the offset at which each part begins, followed by the end of the last."""
    starts, end = [], 0
    for size in [LENGTH.size * (len(sizes) + 1), *sizes]:
        end += size + -size % _ALIGNMENT
        starts.append(end)
    return starts


def read_blob(descriptor: int, offset: int, size: int) -> Blob:
    """Read `size` bytes at `offset`. The file isn't mapped, since that is very slow on Lustre and NFS."""
    blob, done = np.empty(size, np.uint8), 0
    while done < size:
        if not (count := os.preadv(descriptor, [blob.data[done:]], offset + done)):
            raise EOFError("A shard is shorter than what was written to it.")
        done += count
    return blob

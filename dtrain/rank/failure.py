"""Classifies an exception in a rank as a kind of failure."""

import re
import traceback
from typing import Literal

from dtrain.core.user_errors import packed_cause
from dtrain.errors import InputError
from dtrain.net.messages import Failure

_OUT_OF_MEMORY = ("bad_alloc", "bad_malloc", "Cannot allocate memory")
_GPU_FULL = ("Memory allocation error on worker", "cudaErrorMemoryAllocation", "Out of memory allocating")
_DISK_FULL = ("No space left on device", "Disk quota exceeded", "File too large")
_COLLECTIVE = ("/collective/", "Allreduce failed", "Allgather failed", "Broadcast failed")


def failure(error: BaseException, in_round: int | None) -> Failure:
    text = str(error).split("\nStack trace:")[0].strip()
    if any(sign in text for sign in _GPU_FULL):  # in the words of XGBoost, CUDA and CuPy
        figures = re.findall(r"(?:Requested|Free) memory: .*|allocating [\d,]+ bytes", text)
        return Failure("gpu", "; ".join(figures).replace(" memory:", "") or text, text, in_round)
    if isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
        return Failure("memory", "an allocation was refused", text, in_round)
    for sign in _DISK_FULL:
        if sign in text:
            return Failure("disk", sign, text, in_round)
    if isinstance(error, InputError):
        return Failure("input", text)
    name = type(error).__name__
    collective = name == "XGBoostError" and any(sign in text for sign in _COLLECTIVE)
    kind: Literal["peer", "raised"] = "peer" if collective else "raised"
    trace = "".join(traceback.format_exception(error)).split("\nStack trace:")[0]
    return Failure(kind, f"{name}: {text}", trace, in_round, packed_cause(error))

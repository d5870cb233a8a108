"""All that is particular to NVIDIA GPUs. Their libraries are imported only on a host that has one."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from dtrain.errors import InputError

INSTALL = "Install dtrain's gpu-cu12 or gpu-cu13 extra there, and start the workers with: dtrain cluster up --gpus"
# CUDA's own numbering can differ from NVML's, which would have dtrain watch one GPU and train on another.
RANK_ENVIRONMENT = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    total_bytes: int

    def used_bytes(self) -> int | None:
        """Return the memory that all processes use on this GPU. NVML's figures by process are wrong in containers."""
        import pynvml

        with suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(self.uuid)).used)
        return None


def wanted(device: object) -> bool:
    if device not in (None, "cpu", "cuda", "cuda:0", "gpu"):
        raise InputError(f'device is {device!r}; it must be "cpu" or "cuda". Each worker uses its own GPU.')
    return device not in (None, "cpu")


@cache
def visible() -> list[Gpu]:
    """Return this process's GPUs, in the order of CUDA_VISIBLE_DEVICES. A worker's rank uses the first."""
    try:
        import pynvml
    except ImportError:
        return []
    found = []
    with suppress(pynvml.NVMLError):  # as in CUDA, the list ends at the first entry that is no device
        pynvml.nvmlInit()
        everything = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
        for entry in filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", everything).replace(" ", "").split(",")):
            numbered = entry.isdigit()
            handle = (
                pynvml.nvmlDeviceGetHandleByIndex(int(entry)) if numbered else pynvml.nvmlDeviceGetHandleByUUID(entry)
            )
            total = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            found.append(Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), int(total)))
    return found


def configure(booster: Any, on_gpu: bool) -> None:
    """Set a booster's device, and raise if it can't use the GPU.

    Where CUDA doesn't work, XGBoost only warns and uses the CPU, even with `fail_on_invalid_gpu_id`.
    """
    booster.set_param({"device": "cuda" if on_gpu else "cpu"})
    if on_gpu and json.loads(booster.save_config())["learner"]["generic_param"]["device"] == "cpu":
        raise RuntimeError("XGBoost can't use the GPU. Its CUDA version may be newer than the driver's.")


def has_driver() -> bool:
    return Path("/dev/nvidiactl").exists()


def to_device(x: Any) -> Any:
    import cupy

    return cupy.asarray(x)


def is_on_device(value: object) -> bool:
    return type(value).__module__.split(".")[0] in ("cudf", "cupy", "cupyx")


def on_host(value: Any) -> Any:
    """Convert cuDF to pandas and CuPy to NumPy or SciPy. Return anything else as it is."""
    if not is_on_device(value):
        return value
    return value.to_pandas() if hasattr(value, "to_pandas") else value.get()

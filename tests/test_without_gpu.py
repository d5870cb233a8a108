"""What can be shown of the GPU path on a machine that has none. The rest is in tests/gpu."""

import numpy as np
import pytest
from harness import cli, table

import dtrain
from dtrain import DaskXGBClassifier
from dtrain.rank.failure import failure
from dtrain.system import gpu

X, y = table()
pytestmark = pytest.mark.skipif(gpu.has_driver(), reason="this machine has a GPU")

NVML = """
from types import SimpleNamespace
class NVMLError(Exception): pass
class NVMLError_LibraryNotFound(NVMLError): pass
NVMLError_DriverNotLoaded = NVMLError_Unknown = NVMLError_LibraryNotFound
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 2
def nvmlDeviceGetHandleByIndex(index): return f"GPU-{index}"
def nvmlDeviceGetMemoryInfo(handle): return SimpleNamespace(total=1 << 20 if handle == "GPU-1" else 1 << 30, used=7)
nvmlDeviceGetHandleByUUID = nvmlDeviceGetUUID = nvmlDeviceGetName = str
"""

# Each rank runs XGBoost's CPU code in place of these device calls. All else is the GPU path's own.
DEVICE_CALLS = """
from dtrain.system import gpu
gpu.to_device = lambda x: x
gpu.configure = lambda booster, on_gpu: booster.set_param({"device": "cpu"})
"""


def test_no_gpu_is_an_error_in_every_interface(trainer, rig, tmp_path):
    model = trainer.fit(DaskXGBClassifier(n_estimators=1), X, y)
    on_gpu = dtrain.Trainer(rig.client, device="cuda")
    for call in [
        lambda: trainer.fit(DaskXGBClassifier(device="cuda"), X, y),
        lambda: on_gpu.fit(DaskXGBClassifier(), X, y),
        lambda: on_gpu.place(X, y),
        lambda: on_gpu.predict(model, X),
        lambda: dtrain.Trainer(device="cuda"),
        lambda: DaskXGBClassifier(device="cuda").fit(X, y),
    ]:
        with pytest.raises(dtrain.ClusterUnavailable, match="GPU"):
            call()
    assert on_gpu.fit(DaskXGBClassifier(n_estimators=1, device="cpu"), X, y).report_.status == "ok"
    X.assign(y=y)[:99].to_csv(tmp_path / "data.csv")
    assert cli("fit", "data.csv", "--label", "y", "--device", "cuda", cwd=tmp_path).returncode == 3


def test_choice_of_workers_and_no_silent_cpu_fit_when_cuda_fails(new_rig, tmp_path):
    """NVML is a stand-in here; CUDA is really absent."""
    (tmp_path / "pynvml.py").write_text(NVML)
    rig = new_rig(0)
    devices = {"first": "0,1", "sharing": "GPU-0", "blind": ""}
    for name, visible in devices.items():
        environment = {"PYTHONPATH": str(tmp_path), "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
        rig.add(name, environment=environment | {"CUDA_VISIBLE_DEVICES": visible})
    rig.wait(list(devices))
    with rig.trainer() as trainer, pytest.raises(dtrain.TrainingFailed, match=r"(?i)cuda|gpu|device") as caught:
        trainer.fit(DaskXGBClassifier(device="cuda"), X.assign(word="binned on the host"), y)
    report = caught.value.report
    (used,) = report.workers
    assert used.gpu_budget_bytes == 1 << 30 and report.peak_rss_bytes[f"gpu {used.name}"] == 7
    assert report.workers_left_out.keys() == devices.keys() - {used.name} and not report.rounds


def test_several_rounds_with_checkpoints_on_two_gpus(new_rig, solo, tmp_path):
    (tmp_path / "pynvml.py").write_text(NVML)
    (tmp_path / "sitecustomize.py").write_text(DEVICE_CALLS)
    rig = new_rig(0)
    for name in ("GPU-A", "GPU-B"):
        environment = {"PYTHONPATH": str(tmp_path), "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
        rig.add(name, environment=environment | {"CUDA_VISIBLE_DEVICES": name})
    rig.wait(["GPU-A", "GPU-B"])
    path, expected = tmp_path / "checkpoint", solo.fit(DaskXGBClassifier(n_estimators=5), X, y).predict_proba(X)
    with rig.trainer(stall_timeout=20) as trainer:
        first = trainer.fit(DaskXGBClassifier(n_estimators=3, device="cuda"), X, y, checkpoint=path)
        model = trainer.fit(DaskXGBClassifier(n_estimators=5, device="cuda"), X, y, resume=path)
    assert [worker.gpu_budget_bytes for worker in first.report_.workers] == [1 << 30] * 2
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-6)


def test_rows_that_cannot_fit_the_gpu_are_refused(new_rig, tmp_path):
    (tmp_path / "pynvml.py").write_text(NVML)
    rig = new_rig(0)
    environment = {"PYTHONPATH": str(tmp_path), "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
    rig.add("tiny", environment=environment | {"CUDA_VISIBLE_DEVICES": "1"})
    rig.wait(["tiny"])
    with rig.trainer() as trainer, pytest.raises(dtrain.OutOfMemory, match=r"GPU of worker tiny.*can't hold"):
        trainer.fit(DaskXGBClassifier(device="cuda"), *table(100_000))


def test_gpu_oom_keeps_its_figures():
    text = "Memory allocation error on worker 0: std::bad_alloc\n- Free memory: 1.5GB\n- Requested memory: 4GB\n"
    found = failure(ValueError(text), 3)
    assert (found.kind, found.text) == ("gpu", "Free 1.5GB; Requested 4GB")


def test_arrays_on_a_device_come_over_in_pieces(solo):
    fetched = []

    class OnDevice:
        __module__ = "cupy"

        def __init__(self, values):
            self.values, self.shape = values, values.shape

        def __getitem__(self, rows):
            return OnDevice(self.values[rows])

        def get(self):
            fetched.append(self.shape)
            return self.values

    values, labels = (each.to_numpy() for each in table(300_000))
    models = [solo.fit(DaskXGBClassifier(n_estimators=2), f(values), f(labels)) for f in (OnDevice, np.asarray)]
    np.testing.assert_array_equal(*(model.predict_proba(values[:99]) for model in models))
    assert values.shape not in fetched and len(fetched) == 3

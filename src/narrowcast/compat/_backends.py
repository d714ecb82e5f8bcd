"""The target that a framework, a backend and a device stand for."""

from __future__ import annotations

from narrowcast.errors import InputError
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.target import Target

ONNX, PYTORCH, TENSORFLOW = "ONNX", "PyTorch", "TensorFlow"
_TARGETS = {
    ONNX: {
        ("default", "cpu"): "ort-cpu",
        ("onnxrt_dnnl_ep", "cpu"): "ort-dnnl",
        ("onnxrt_cuda_ep", "gpu"): "ort-cuda",
        ("onnxrt_trt_ep", "gpu"): "ort-tensorrt",
        ("onnxrt_dml_ep", "npu"): "ort-dml",
    },
    PYTORCH: {
        ("default", "cpu"): "torch-cpu",
        ("ipex", "cpu"): "torch-cpu",
        ("ipex", "xpu"): "torch-xpu",
        ("ipex", "gpu"): "torch-xpu",
    },
    TENSORFLOW: {
        ("default", "cpu"): "ort-cpu",
        ("itex", "cpu"): "ort-cpu",
        ("default", "gpu"): "openvino-gpu",
        ("itex", "gpu"): "openvino-gpu",
    },
}
_DEVICES = ("cpu", "gpu", "npu", "xpu")
_ONLY_DEVICE = {backend: device for backend, device in _TARGETS[ONNX] if device != "cpu"}


def _device_for(backend: str, device: str) -> str:
    """An execution provider has one kind of device, so a script need not name it."""
    return _ONLY_DEVICE.get(str(backend), device) if device in _DEVICES else device


def check_names(backend: str, device: str) -> None:
    """Before the model is known, a pair need only work for some framework."""
    device = _device_for(backend, device)
    if not any(pair == (backend, device) for pairs in _TARGETS.values() for pair in pairs):
        pairs = "; ".join(f"{framework}: {_pairs(framework)}" for framework in _TARGETS)
        raise InputError(f"backend={backend!r} cannot run on device={device!r}. The pairs that work are {pairs}.")


def target_for(framework: str, backend: str, device: str) -> Target:
    device = _device_for(backend, device)
    if (backend, device) not in _TARGETS[framework]:
        raise InputError(
            f"backend={backend!r} with device={device!r} cannot run {framework} models. "
            f"The pairs that work are {_pairs(framework)}."
        )
    return find_target(_TARGETS[framework][backend, device])


def _pairs(framework: str) -> str:
    return ", ".join(f"{backend} on {device}" for backend, device in _TARGETS[framework])

"""What each device takes, by its runtime's own documents and source. None of these rows has run on its hardware."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from narrowcast.formats.format import DYNAMIC_UINT8, INT8, UINT8, Format
from narrowcast.quantization.capabilities import Options, ShapeRule
from narrowcast.quantization.plan import Form
from narrowcast.quantization.recipe import Occasion


@dataclass(frozen=True)
class Integers:
    """One way in which a device takes int8. Weights are symmetric in all of them."""

    form: Form
    activations: Format
    ops: tuple[str, ...]
    """The layers that it quantizes. A Relu, Clip or MaxPool after one goes with it."""
    occasion: Occasion = "always"


@dataclass(frozen=True)
class Device:
    name: str
    selectors: tuple[str, ...]
    """ONNX Runtime's providers, in order, or OpenVINO's device."""
    setup: str
    """What to install where it is absent."""
    sources: tuple[str, ...]
    integers: tuple[Integers, ...]
    one_weight_scale: bool = False
    float_bias: bool = False
    """It has no DequantizeLinear for int32."""
    microsoft_ops: tuple[str, ...] = ()
    """Those of ONNX Runtime's own integer ops that a file may hold."""
    f16: Literal["no", "in the file", "by option", "always"] = "no"
    true_f32: bool = True
    """Under `options`, a float model is known to keep all of its bits."""
    shapes: ShapeRule = "free"
    options: Options = field(default_factory=dict)
    integer_options: Options = field(default_factory=dict)
    """Added for a file that holds int8."""
    mixed_options: Options = field(default_factory=dict)
    """Added for one that holds f16 as well. They let the device compute any op in f16."""
    preferred_options: Options = field(default_factory=dict)
    """Added if the provider starts with them on this machine."""
    sequential: bool = False
    """A session takes one call at a time, and no memory pattern."""
    is_cpu: bool = False


def provider_prefix(provider: str) -> str:
    """Among a session's options, those that start with this are the provider's."""
    return f"ep.{provider.lower()}."


def _of(provider: str, **options: str) -> Mapping[str, str]:
    return {provider_prefix(provider) + key: value for key, value in options.items()}


# Always stated: left alone, OpenVINO picks bf16 or f16 by itself where the hardware has it.
PRECISION = "INFERENCE_PRECISION_HINT"
CUDA, _TENSORRT, _DML = "CUDAExecutionProvider", "TensorrtExecutionProvider", "DmlExecutionProvider"
_ORT, _PROVIDERS = "microsoft/onnxruntime", "microsoft/onnxruntime: onnxruntime/core/providers"
_OPENVINO = "openvinotoolkit/openvino: docs/articles_en/openvino-workflow/running-inference/inference-devices-and-modes"
_OPENVINO_OPS = ("Conv", "MatMul", "Add", "Concat", "AveragePool", "GlobalAveragePool")

ORT_DEVICES = (
    Device(
        "ort-cuda",
        (CUDA,),
        "put onnxruntime-gpu in the place of onnxruntime, and install NVIDIA's driver, CUDA and cuDNN",
        (
            f"{_PROVIDERS}/cuda/cuda_execution_provider_info.h",  # TF32 unless told otherwise
            f"{_ORT}: docs/performance/model-optimizations/quantization.md",  # s8 x s8 only; int8 speed is TensorRT's
            f"{_PROVIDERS}/cuda/math/matmul_integer.cc",
        ),
        # It expands Q/DQ and multiplies in float, so that form only makes the file smaller.
        (Integers("qdq", INT8, ("Conv", "MatMul"), "size"), Integers("qoperator", INT8, ("MatMul",), "request")),
        float_bias=True,
        f16="in the file",
        options=_of(CUDA, use_tf32="0"),
    ),
    Device(
        "ort-tensorrt",
        (_TENSORRT, CUDA),
        "put onnxruntime-gpu in the place of onnxruntime, and install NVIDIA's driver, CUDA, cuDNN and TensorRT",
        (
            f"{_ORT}: docs/execution-providers/TensorRT-ExecutionProvider.md",  # the options, and CUDA as second
            f"{_PROVIDERS}/tensorrt/tensorrt_execution_provider.cc",  # with the int8 flag, f16 needs its own
            "onnx/onnx-tensorrt: docs/operators.md",  # zero points of 0; no int32 values, int8 Gather or QLinear ops
        ),
        (Integers("qdq", INT8, ("Conv", "ConvTranspose", "MatMul", "Add")),),
        float_bias=True,
        f16="in the file",
        true_f32=False,
        options=_of(CUDA, use_tf32="0"),
        integer_options=_of(_TENSORRT, trt_int8_enable="True"),
        mixed_options=_of(_TENSORRT, trt_fp16_enable="True"),
    ),
    Device(
        "ort-migraphx",
        ("MIGraphXExecutionProvider",),
        "put onnxruntime-migraphx in the place of onnxruntime, and install AMD's driver, ROCm and MIGraphX",
        (
            f"{_ORT}: docs/execution-providers/MIGraphX-ExecutionProvider.md",
            "ROCm/AMDMIGraphX: src/simplify_qdq.cpp",  # int8 into two ops; a zero point costs a second matmul
        ),
        (Integers("qdq", INT8, ("Conv", "MatMul")),),
        f16="in the file",
    ),
    Device(
        "ort-dnnl",
        ("DnnlExecutionProvider",),
        "build ONNX Runtime with its oneDNN provider, and put that in the place of onnxruntime",
        (
            f"{_PROVIDERS}/dnnl/dnnl_op_manager.cc",  # MatMulInteger, and no integer convolution
            f"{_PROVIDERS}/dnnl/dnnl_node_capability.cc",  # signed weights, and one zero point for the input
        ),
        (
            Integers("qoperator", UINT8, ("MatMul",)),
            Integers("qoperator", DYNAMIC_UINT8, ("MatMul",)),
            Integers("qdq", UINT8, ("Conv", "MatMul"), "size"),
        ),
        is_cpu=True,
    ),
    Device(
        "ort-dml",
        (_DML,),
        "on Windows, put onnxruntime-directml in the place of onnxruntime, and install the GPU's driver",
        (
            f"{_ORT}: docs/execution-providers/DirectML-ExecutionProvider.md",  # one call at a time
            f"{_PROVIDERS}/dml/dml_provider_factory.cc",  # a GPU by default; only some builds know an NPU
            f"{_PROVIDERS}/dml/DmlExecutionProvider/src/Operators/OperatorRegistration.cpp",  # the integer ops
        ),
        # The scales, the ops and the batch are the limits that Neural Compressor 2.x set for an NPU.
        (Integers("qdq", UINT8, ("Conv", "MatMul")), Integers("qoperator", UINT8, ("Conv", "MatMul", "Add"))),
        one_weight_scale=True,
        microsoft_ops=("QLinearAdd",),
        true_f32=False,
        shapes="batch of 1",
        preferred_options=_of(_DML, device_filter="npu"),
        sequential=True,
    ),
)

OPENVINO_DEVICES = (
    Device(
        "openvino-gpu",
        ("GPU",),
        "install Intel's graphics driver with its OpenCL runtime, and give a container /dev/dri",
        (f"{_OPENVINO}/gpu-device.rst",),  # f32, f16, u8 and i8
        (Integers("qdq", UINT8, _OPENVINO_OPS),),
        f16="by option",
        options={PRECISION: "f32"},
    ),
    Device(
        "openvino-npu",
        ("NPU",),
        "install Intel's NPU driver, on a Core Ultra processor",
        (f"{_OPENVINO}/npu-device.rst",),  # u8, arithmetic in f16, and static shapes only
        (Integers("qdq", UINT8, _OPENVINO_OPS),),
        f16="always",
        true_f32=False,
        shapes="static",
        options={PRECISION: "f16"},
    ),
)

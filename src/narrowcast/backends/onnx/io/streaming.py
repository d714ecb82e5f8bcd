"""Moving large weights straight between a file and NumPy. Protobuf would copy each of them three times."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

_SMALLEST_STREAMED_BYTES = 2**16
_INITIALIZERS = (onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
_RAW_DATA = (onnx.TensorProto.RAW_DATA_FIELD_NUMBER,)
# Protobuf's wire types.
_VARINT, _SIZED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}

Pieces = list[bytes | memoryview]


def load_streamed(path: Path) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model, whose large f32 weights hold no data, and those weights by name."""
    arrays: dict[str, np.ndarray] = {}

    def take(message: memoryview) -> Pieces:
        data: list[memoryview] = []

        def set_aside(raw: memoryview) -> Pieces:
            data.append(raw)
            return []

        header = b"".join(_replace(message, _RAW_DATA, set_aside))
        tensor = onnx.TensorProto.FromString(header)
        arrays.pop(tensor.name, None)  # the last of a name counts
        is_plain = tensor.data_type == tensor.FLOAT and tensor.data_location == tensor.DEFAULT and len(data) == 1
        if not is_plain or not _SMALLEST_STREAMED_BYTES <= len(data[0]) == 4 * math.prod(tensor.dims):
            return [message]
        arrays[tensor.name] = np.frombuffer(data[0], "<f4").astype(np.float32).reshape(tensor.dims)
        arrays[tensor.name].flags.writeable = False  # copies of the model share it
        return [header]

    with suppress(ValueError, IndexError):  # protobuf says better what is wrong with a file
        pieces = _replace(np.memmap(path, np.uint8, "r").data, _INITIALIZERS, take)
        return onnx.ModelProto.FromString(b"".join(pieces)), arrays
    return onnx.load(path, format="protobuf", load_external_data=False), {}


class _Placeholder(ir.Tensor[np.ndarray]):
    def tobytes(self) -> bytes:
        return b""


def save_streamed(model: ir.Model, path: Path) -> None:
    """The same bytes as `ir.save` writes."""
    held = [(value, value.const_value) for value in model.graph.initializers.values() if value.const_value is not None]
    try:
        for value, tensor in held:
            if _is_streamed(tensor):
                notes = {"doc_string": tensor.doc_string, "metadata_props": tensor.metadata_props}
                value.const_value = _Placeholder(tensor.numpy(), **notes)  # type: ignore[arg-type]
        outline = ir.serde.serialize_model(model).SerializeToString()
    finally:
        for value, tensor in held:
            value.const_value = tensor
    tensors = (tensor for _, tensor in held)

    def fill(message: memoryview) -> Pieces:
        if not _is_streamed(tensor := next(tensors)):
            return [message]
        array = np.ascontiguousarray(tensor.numpy(), tensor.dtype.numpy().newbyteorder("<"))
        return _replace(message, _RAW_DATA, lambda _: [array.data.cast("B")])

    with path.open("wb") as stream:
        stream.writelines(_replace(memoryview(outline), _INITIALIZERS, fill))


def _is_streamed(tensor: ir.TensorProtocol) -> bool:
    usual = type(tensor) is ir.Tensor and tensor.dtype in (ir.DataType.FLOAT, ir.DataType.INT8)
    return usual and tensor.nbytes >= _SMALLEST_STREAMED_BYTES


def _replace(message: memoryview, numbers: tuple[int, ...], change: Callable[[memoryview], Pieces]) -> Pieces:
    """`message`, with the content of some fields changed. `numbers` leads to them through the nested messages."""
    pieces: Pieces = []
    for number, field, content in _fields(message):
        if number != numbers[0] or content is None:
            pieces.append(field)
        else:
            new = _replace(content, numbers[1:], change) if numbers[1:] else change(content)
            pieces += [_varint(number << 3 | _SIZED), _varint(sum(map(len, new))), *new]
    return pieces


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, all of its bytes and, if it has a stated size, its content."""
    end = 0
    while (start := end) < len(message):
        tag, place = _read_varint(message, start)
        number, kind = divmod(tag, 8)
        if not number or kind not in (_VARINT, _SIZED, *_FIXED_WIDTHS):
            raise ValueError("not a field")
        size, place = (_FIXED_WIDTHS[kind], place) if kind in _FIXED_WIDTHS else _read_varint(message, place)
        if (end := place if kind == _VARINT else place + size) > len(message):
            raise ValueError("the field is cut off")
        yield number, message[start:end], message[place:end] if kind == _SIZED else None


def _read_varint(message: memoryview, place: int) -> tuple[int, int]:
    """Its value, and the place after it."""
    value = 0
    for index in range(10):
        value |= (message[place + index] & 0x7F) << 7 * index
        if message[place + index] < 0x80:
            return value, place + index + 1
    raise ValueError("the number does not end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)

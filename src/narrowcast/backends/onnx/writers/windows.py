"""A convolution along one axis as a MatMul, each of whose rows is one window of the input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute
from narrowcast.backends.onnx.weights import Weight


@dataclass(frozen=True)
class Windows:
    pads: Sequence[int]
    offsets: Sequence[int]
    stride: int

    @classmethod
    def of(cls, conv: ir.Node, taps: int) -> Windows:
        [stride], [dilation] = attribute(conv, "strides", [1]), attribute(conv, "dilations", [1])
        return cls(attribute(conv, "pads", [0, 0]), range(0, taps * dilation, dilation), stride)

    def cut(self, editor: Editor, name: str, rows: ir.Value, filler: ir.Value | None = None) -> ir.Value:
        """From [batch, length, channels] to [batch, positions, taps * channels]."""

        def op(op: str, *inputs: ir.Value | int | list[int] | None, **attributes: object) -> ir.Value:
            operands = (editor.integers(f"{name}_windows", x) if isinstance(x, int | list) else x for x in inputs)
            return editor.op(op, f"{name}_windows", *operands, **attributes)

        if any(self.pads):
            rows = op("Pad", rows, [0, self.pads[0], 0, 0, self.pads[1], 0], filler)
        if len(self.offsets) == self.stride == 1:
            return rows
        starts = op("Range", 0, op("Sub", op("Gather", op("Shape", rows), 1), self.offsets[-1]), self.stride)
        places = op("Add", op("Unsqueeze", starts, [1]), list(self.offsets))
        return op("Reshape", op("Gather", rows, places, axis=1), [0, 0, -1])


def swap_channels(editor: Editor, name: str, value: ir.Value) -> ir.Value:
    """Between channels first and last. A runtime cancels the pair that lies between two convolutions."""
    return editor.op("Transpose", f"{name}_channels", value, perm=[0, 2, 1])


def multiply_windows(editor: Editor, conv: ir.Node, rows: ir.Value, by_tap: np.ndarray, scales: np.ndarray) -> ir.Value:
    """By quantized weights [taps, inputs, outputs]."""
    matrix = Weight(by_tap.reshape(-1, by_tap.shape[-1]), 1, scales).emit(editor, f"{conv.name}_matrix")
    return editor.succeed(conv, "MatMul", rows, matrix)

"""The parts that transformers are made of. Nodes are named after the checkpoint's modules, so pins can name them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.architectures.checkpoint import Checkpoint, Unfusable
from narrowcast.backends.onnx.editing import MICROSOFT, Editor
from narrowcast.backends.onnx.io.external import WeightStore
from narrowcast.backends.onnx.io.files import write_model
from narrowcast.backends.onnx.passes.attention import HEADS_FIRST, KEYS_TRANSPOSED
from narrowcast.backends.onnx.pipeline import tidy
from narrowcast.data.drivers.decoder import MASK, TOKENS

_OPSET, _IR_VERSION = 23, 11  # the first with RMSNormalization
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_LOWEST_SCORE = -1e30
FLOAT, INT64, INT32 = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.INT32
Pair = tuple[ir.Value, ir.Value]
"""Keys and values."""
_KINDS = ("key", "value")


class Builder:
    """One graph. Activations are [batch, length, width]."""

    def __init__(self, checkpoint: Checkpoint, file: Path, heads: int, head_size: int) -> None:
        self.checkpoint, self._file, self.heads, self.head_size = checkpoint, file, heads, head_size
        graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name=file.stem)
        self._model, self._store = ir.Model(graph, ir_version=_IR_VERSION), WeightStore(file.with_suffix(".weights"))
        self._store.serve(self._model)
        self._editor = editor = Editor(self._model)
        self.op, self.constant, self.integers = editor.op, editor.constant, editor.integers

    def input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        self._model.graph.inputs.append(value := ir.val(name, dtype, list(shape)))
        return value

    def output(self, name: str, value: ir.Value, *shape: int | str) -> None:
        value.name, value.dtype, value.shape = name, FLOAT, ir.Shape(shape)
        outputs = self._model.graph.outputs
        outputs.insert(0 if name == "logits" else len(outputs), value)

    def write(self) -> Path:
        tidy(self._model)
        write_model(self._model, self._file)
        assert self._store.file is not None
        self._store.file.unlink(missing_ok=True)
        return self._file

    def tokens(self, length: str = "new") -> ir.Value:
        return self.input(TOKENS, INT64, "batch", length)

    def weight(self, name: str) -> ir.Value:
        return self.constant(name, self.checkpoint[name])

    def number(self, name: str, value: float) -> ir.Value:
        return self.constant(name, np.array(value, np.float32))

    def add(self, name: str, first: ir.Value, second: ir.Value) -> ir.Value:
        return self.op("Add", f"{name}/Add", first, second)

    def look_up(self, name: str, table: ir.Value, indices: ir.Value) -> ir.Value:
        return self.op("Gather", f"{name}/Gather", table, indices)

    def matmul(self, name: str, x: ir.Value, weight: np.ndarray, bias: np.ndarray | None) -> ir.Value:
        y = self.op("MatMul", f"{name}/MatMul", x, self.constant(f"{name}.weight", weight))
        return y if bias is None else self.add(name, y, self.constant(f"{name}.bias", bias))

    def linear(self, name: str, x: ir.Value, parts: Sequence[str] = ()) -> ir.Value:
        """An nn.Linear or, side by side, those in `parts`."""
        checkpoint, parts = self.checkpoint, parts or [name]
        weights = [checkpoint[f"{part}.weight"] for part in parts]
        biases = [
            checkpoint[f"{part}.bias"] if f"{part}.bias" in checkpoint else np.zeros(len(weight), np.float32)
            for part, weight in zip(parts, weights, strict=True)
        ]
        bias = np.concatenate(biases)
        return self.matmul(name, x, np.concatenate(weights).T, bias if bias.any() else None)

    def logits(self, name: str, x: ir.Value, table: ir.Value, tied: bool) -> None:
        """A head that was saved is used, as transformers does."""
        assert table.shape is not None and table.const_value is not None
        if not tied or f"{name}.weight" in self.checkpoint:
            tied = np.array_equal(self.checkpoint[f"{name}.weight"], table.const_value.numpy())
        if tied:
            scores = self.op("MatMul", f"{name}/MatMul", x, self.op("Transpose", f"{name}.weight", table, perm=[1, 0]))
        else:
            scores = self.linear(name, x)
        self.output("logits", scores, "batch", "new", table.shape.numpy()[0])

    def rms_norm(self, name: str, x: ir.Value, epsilon: float) -> ir.Value:
        gain = self.weight(f"{name}.weight")
        return self.op("RMSNormalization", f"{name}/Norm", x, gain, axis=-1, epsilon=float(epsilon))

    def layer_norm(self, name: str, x: ir.Value, epsilon: float = 1e-5) -> ir.Value:
        gain, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return self.op("LayerNormalization", f"{name}/Norm", x, gain, bias, axis=-1, epsilon=float(epsilon))

    def activation(self, name: str, x: ir.Value, kind: str) -> ir.Value:
        if kind in ("silu", "swish"):
            return self.op("Mul", f"{name}/SiLU", x, self.op("Sigmoid", f"{name}/Sigmoid", x))
        if kind == "relu":
            return self.op("Relu", f"{name}/Relu", x)
        if kind == "gelu" or kind in _TANH_GELUS:
            return self.op("Gelu", f"{name}/Gelu", x, approximate="none" if kind == "gelu" else "tanh")
        raise Unfusable(f"its activation is {kind}")

    def size(self, name: str, x: ir.Value, axis: int) -> ir.Value:
        return self.op("Gather", name, self.op("Shape", name, x), self.integers(name, axis))

    def range(self, name: str, start: ir.Value | None, stop: ir.Value) -> ir.Value:
        return self.op("Range", name, start or self.integers(name, 0), stop, self.integers(name, 1))

    def cast(self, name: str, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", name, x, to=dtype)

    # The cache

    def past(self, key: str, heads: int, length: str = "past") -> Pair:
        shape = "batch", heads, length, self.head_size
        keys, values = (self.input(f"past_key_values.{key}.{kind}", FLOAT, *shape) for kind in _KINDS)
        return keys, values

    def present(self, key: str, pair: Sequence[ir.Value], heads: int, length: str = "total") -> None:
        for kind, value in zip(_KINDS, pair, strict=True):
            self.output(f"present.{key}.{kind}", value, "batch", heads, length, self.head_size)

    def lengths(self) -> Pair:
        """What GroupQueryAttention takes in the place of the attention mask."""
        mask, name = self.input(MASK, INT64, "batch", "total"), "lengths"
        counts = self.op("ReduceSum", name, mask, self.integers(name, [1]), keepdims=0)
        last = self.op("Sub", name, counts, self.integers(name, 1))
        return self.cast(name, last, INT32), self.cast(name, self.size(name, mask, 1), INT32)

    def cached_attention(
        self, name: str, layer: int, qkv: Sequence[ir.Value], lengths: Pair, shared_heads: int, rotary: Pair | None
    ) -> ir.Value:
        """One kernel, which can update its cache in place. `qkv` is one packed tensor, or three."""
        operands = [*[*qkv, None, None][:3], *self.past(str(layer), shared_heads), *lengths, *(rotary or ())]
        settings: dict[str, Any] = {"num_heads": self.heads, "kv_num_heads": shared_heads}
        settings |= {"scale": self.head_size**-0.5, "do_rotary": int(rotary is not None)}
        node = self._editor.node("GroupQueryAttention", f"{name}/Attention", operands, 3, MICROSOFT, **settings)
        result, *cache = node.outputs
        result.dtype, result.shape = FLOAT, ir.Shape(["batch", "new", self.heads * self.head_size])
        self.present(str(layer), cache, shared_heads)
        return result

    # Attention in standard ops, which every runtime takes and fuses in its own way

    def by_head(self, name: str, x: ir.Value, order: Sequence[int] = HEADS_FIRST) -> ir.Value:
        cut = self.op("Reshape", f"{name}/Reshape", x, self.integers(name, [0, 0, self.heads, self.head_size]))
        return self.op("Transpose", f"{name}/Transpose", cut, perm=order)

    def self_attention(self, name: str, qkv: Sequence[ir.Value], scale: float, bias: ir.Value | None) -> ir.Value:
        query, key, value = qkv
        return self._attend(
            name, query, self.by_head(name, key, KEYS_TRANSPOSED), self.by_head(name, value), scale, bias
        )

    def attention(self, name: str, query: ir.Value, cache: Pair, scale: float, bias: ir.Value | None) -> ir.Value:
        keys = self.op("Transpose", f"{name}/Transpose", cache[0], perm=[0, 1, 3, 2])
        return self._attend(name, query, keys, cache[1], scale, bias)

    def _attend(
        self, name: str, query: ir.Value, keys: ir.Value, values: ir.Value, scale: float, bias: ir.Value | None
    ) -> ir.Value:
        scores = self.op("MatMul", f"{name}/Scores", self.by_head(name, query), keys)
        if scale != 1:
            scores = self.op("Mul", f"{name}/Scale", scores, self.number(f"{name}.scale", scale))
        if bias is not None:
            scores = self.add(name, scores, bias)
        mixed = self.op("MatMul", f"{name}/Mix", self.op("Softmax", f"{name}/Softmax", scores, axis=-1), values)
        joined = self.op("Transpose", f"{name}/Transpose", mixed, perm=HEADS_FIRST)
        return self.op("Reshape", f"{name}/Reshape", joined, self.integers(name, [0, 0, self.heads * self.head_size]))

    def extend(self, layer: int, past: Pair, key: ir.Value, value: ir.Value) -> Pair:
        """The decoder's own cache, with the new tokens."""
        name = f"cache.{layer}"
        keys, values = (
            self.op("Concat", name, old, self.by_head(name, new), axis=2)
            for old, new in zip(past, (key, value), strict=True)
        )
        self.present(f"{layer}.decoder", (keys, values), self.heads)
        return keys, values

    def positions(self, tokens: ir.Value, past: Pair) -> Pair:
        """Those of the new tokens, and those of all."""
        name = "positions"
        total = self.add(name, start := self.size(name, past[0], 2), self.size(name, tokens, 1))
        return self.range(name, start, total), self.range(name, None, total)

    def offsets(self, queries: ir.Value, keys: ir.Value) -> ir.Value:
        """[queries, keys]: how far each key lies after each query."""
        name = "offsets"
        return self.op("Sub", name, keys, self.op("Unsqueeze", name, queries, self.integers(name, [1])))

    def causal_bias(self, offsets: ir.Value) -> ir.Value:
        name = "causal_mask"
        is_later = self.op("Greater", name, offsets, self.integers(name, 0))
        return self.op("Where", name, is_later, self.number(name, _LOWEST_SCORE), self.number(name, 0))

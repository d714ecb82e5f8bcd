"""Making a graph's random ops repeatable, so that two models can be compared under the same noise.

Each op reads its numbers from a table, as no seed gives the same ones on two runtimes, or on two calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import is_random
from narrowcast.backends.onnx.editing import Editor, attribute, bodies, is_op, operand, required
from narrowcast.backends.onnx.io.files import read_model, write_model
from narrowcast.backends.onnx.passes.cleanup import clean_up, name_uniquely, upgrade_opset
from narrowcast.backends.onnx.pipeline import run_passes
from narrowcast.quantization.passes import Pass

SEED = "narrowcast_seed"
SEEDS = 262_139
"""The length of a table. A prime, so that no two rows of a tensor are alike."""
_OP_STRIDE = 162_011
_TURNS = 2_039  # few, as OpenVINO's integers are exact only up to 2^24
_OLDEST_OPSET = 15  # the first with CastLike


def has_random_ops(model: ir.Model) -> bool:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return any(is_random(node) for graph in graphs for node in graph.all_nodes())


def write_fixed_noise(source: Path, file: Path, names: Sequence[str], seeded: bool) -> Path | None:
    """As `fix_noise` leaves it. None if it draws no noise."""
    if not has_random_ops(model := read_model(source)):
        return None
    run_passes(model, [Pass("fix_noise", partial(fix_noise, names=names, seeded=seeded))])
    write_model(model, file)
    return file


def name_random_ops(model: ir.Model) -> list[str]:
    """Of a model that was just read. It gives them the names that they have once the model is prepared."""
    name_uniquely(model)
    if model.functions or model.opset_imports.get("", 0) < _OLDEST_OPSET:
        run_passes(model, [Pass("clean_up", clean_up), Pass("upgrade_opset", upgrade_opset)])
    return [str(node.name) for node in model.graph.all_nodes() if is_random(node)]


def fix_noise(model: ir.Model, names: Sequence[str], seeded: bool) -> None:
    """`names` are the other model's random ops. Ours draw what those do: by name, and failing that in order.

    With `seeded`, a new input, SEED, picks the noise.
    """
    own = name_random_ops(model)
    spare = [place for place, name in enumerate([*names, *[""] * len(own)]) if name not in own]
    places = {name: names.index(name) if name in names else spare.pop(0) for name in own}
    editor = Editor(model)
    if seeded:
        model.graph.inputs.append(seed := ir.val(SEED, ir.DataType.INT64, []))
    else:
        seed = editor.integers("noise_seed", 0)
    _NoiseWriter(editor, places).write(model.graph, seed)


class _NoiseWriter:
    def __init__(self, editor: Editor, places: dict[str, int]) -> None:
        self._editor, self._places = editor, places
        self._tables: dict[str, ir.Value] = {}

    def write(self, graph: ir.Graph, seed: ir.Value) -> None:
        editor = self._editor
        for node in tuple(graph):
            with editor.inside(graph):
                if is_random(node):
                    self._replace(node, seed)
                for body in bodies(node):
                    if any(map(is_random, body.all_nodes())):
                        self.write(body, seed if is_op(node, "If") else self._seed_of_turn(node, body, seed))

    def _op(self, op: str, *inputs: ir.Value | int | list[int], **attributes: object) -> ir.Value:
        values = (x if isinstance(x, ir.Value) else self._editor.integers("noise_setting", x) for x in inputs)
        return self._editor.op(op, "noise", *values, **attributes)

    def _float(self, number: float) -> ir.Value:
        return self._editor.constant("noise_setting", np.array(number, np.float32))

    def _seed_of_turn(self, loop: ir.Node, body: ir.Graph, seed: ir.Value) -> ir.Value:
        if is_op(loop, "Scan"):
            return self._scan_seeds(loop, body, seed)
        with self._editor.inside(body):
            return self._mix(seed, self._op("Reshape", body.inputs[0], []))

    def _mix(self, seed: ir.Value, turn: ir.Value) -> ir.Value:
        step = self._op("Mul", self._op("Mod", turn, _TURNS), _TURNS)
        return self._op("Mod", self._op("Add", self._op("Mul", seed, 3), step), SEEDS)

    def _scan_seeds(self, scan: ir.Node, body: ir.Graph, seed: ir.Value) -> ir.Value:
        """A Scan has no counter, so it is given a seed for each turn to scan as well."""
        count, last = attribute(scan, "num_scan_inputs"), required(scan, len(scan.inputs) - 1)
        length = self._op("Gather", self._op("Shape", last), attribute(scan, "scan_input_axes", [0])[-1])
        scan.resize_inputs(len(scan.inputs) + 1)
        scan.replace_input_with(len(scan.inputs) - 1, self._mix(seed, self._op("Range", 0, length, 1)))
        scan.attributes.add(ir.AttrInt64("num_scan_inputs", count + 1))
        for name in {"scan_input_axes", "scan_input_directions"} & scan.attributes.keys():
            scan.attributes.add(ir.AttrInt64s(name, [*attribute(scan, name), 0]))
        body.inputs.append(own := ir.val(self._editor.fresh("noise_seed"), ir.DataType.INT64, []))
        return own

    def _draw(self, kind: str, like: ir.Value, start: ir.Value) -> ir.Value:
        if kind not in self._tables:
            numbers = getattr(np.random.default_rng(list(kind.encode())), kind)(size=SEEDS)
            with self._editor.inside(self._editor.model.graph):
                self._tables[kind] = self._editor.constant(f"noise_{kind}", numbers.astype(np.float32))
        places = self._op("Range", start, self._op("Add", start, self._op("Size", like)), 1)
        drawn = self._op("Gather", self._tables[kind], self._op("Mod", places, SEEDS))
        return self._op("Reshape", drawn, self._op("Shape", like), allowzero=1)

    def _replace(self, node: ir.Node, seed: ir.Value) -> None:
        editor = self._editor
        start = self._op("Add", seed, self._places[str(node.name)] * _OP_STRIDE % SEEDS)
        like = operand(node, 0) or self._op("ConstantOfShape", list(attribute(node, "shape")))
        result, *mask = self._results(node, like, lambda kind, shaped: self._draw(kind, shaped, start))
        if (dtype := attribute(node, "dtype", ir.DataType.INT32 if is_op(node, "Multinomial") else None)) is None:
            result = editor.succeed(node, "CastLike", result, like)
        else:
            result = editor.succeed(node, "Cast", result, to=dtype)
        for old, new in zip(node.outputs, (result, *mask), strict=False):
            editor.take_over(old, new)

    def _results(self, node: ir.Node, like: ir.Value, draw: Callable[[str, ir.Value], ir.Value]) -> list[ir.Value]:
        def widen(value: ir.Value) -> ir.Value:
            return self._op("Cast", value, to=ir.DataType.FLOAT)

        if is_op(node, "Bernoulli"):
            return [self._op("Less", draw("uniform", like), widen(like))]
        if is_op(node, "Multinomial"):  # the Gumbel-max trick, whose pick seldom changes if the logits hardly do
            logits = self._op("Unsqueeze", widen(like), [1])
            logits = self._op("Expand", logits, [1, attribute(node, "sample_size", 1), 1])
            return [self._op("ArgMax", self._op("Add", logits, draw("gumbel", logits)), axis=2, keepdims=0)]
        if is_op(node, "Dropout"):
            ratio = widen(given) if (given := operand(node, 1)) else self._float(0.5)
            ratio = self._op("Mul", ratio, widen(required(node, 2)))
            kept = self._op("GreaterOrEqual", draw("uniform", like), ratio)
            gains = self._op("Div", widen(kept), self._op("Sub", self._float(1), ratio))
            return [self._op("Mul", like, self._op("CastLike", gains, like)), kept]
        if node.op_type.startswith("RandomNormal"):
            kind, shift, scale = "normal", attribute(node, "mean", 0), attribute(node, "scale", 1)
        else:
            kind, shift = "uniform", attribute(node, "low", 0)
            scale = attribute(node, "high", 1) - shift
        return [self._op("Add", self._op("Mul", draw(kind, like), self._float(scale)), self._float(shift))]

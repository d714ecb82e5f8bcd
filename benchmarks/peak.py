"""How far a result is from this machine's int8 matmul peak.

The limit is an estimate: the time that the model's weighted matmuls and convolutions would take at the best rate that
any runtime reaches on large int8 matmuls. It leaves out attention's own products, and every op between the layers.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data import hub
from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Sample, SampleReader, Samples
from narrowcast.measure.timing import time_interleaved
from narrowcast.progress import Clock, Progress
from narrowcast.quantization.calibration import Calibration
from narrowcast.quantization.layer import INPUT
from narrowcast.quantization.methods.settings import MethodSettings
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.quantization.rules import Rules
from narrowcast.runtimes.registry import find_target, find_targets
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner
from narrowcast.store.folder import read_saved

ROWS, WEIGHTS = 512, 2**24
WIDTHS = (512, 1024, 2048)  # which one peaks depends on the caches
RESULT = "result"


class WithOwnFeed(RemoteRunner):
    """Lets models with different inputs take turns in one race."""

    def __init__(self, launch: Launch, feeds: Feeds) -> None:
        super().__init__(launch, Clock())
        self._feeds = feeds

    def _time(self, calls: Sequence[Feeds], seconds: float, warm_up: bool = True) -> list[float]:
        return super()._time([self._feeds], seconds, warm_up)


def open_float(file: Path) -> Runner:
    target = find_targets(None)[0]
    return target.runtime.open(file, target.capabilities.float_options, None)


def operations(network: OnnxNetwork, feeds: Feeds) -> float:
    """Two for each multiply-add that is left after the exact rewrites."""
    seen = network.observe([feeds], 1, open_float)
    weighted = [layer for layer in network.layers() if layer.type.linear]
    return sum(2 * layer.weights * seen[layer.activations[INPUT]].rows_per_call / layer.stride for layer in weighted)


def large_matmuls(folder: Path, width: int, threads: int | None) -> dict[str, Callable[[], Runner]]:
    """A chain of them, quantized to each static int8 form of every target. The work is the same at any width."""
    folder.mkdir()
    random, depth = np.random.default_rng(0), WEIGHTS // width**2
    feeds = {"x0": random.standard_normal((1, ROWS, width), np.float32)}
    weights = [random.standard_normal((width, width), np.float32) / width**0.5 for _ in range(depth)]
    ends = [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [1, ROWS, width]) for i in (0, depth)]
    nodes = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(depth)]
    constants = [numpy_helper.from_array(weight, f"w{i}") for i, weight in enumerate(weights)]
    graph = helper.make_graph(nodes, "peak", ends[:1], ends[1:], constants)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), folder / "peak.onnx")
    network = OnnxNetwork(folder / "peak.onnx", folder)
    rules = Rules(methods=MethodSettings.parse("minmax", {"smooth": False, "centre": False, "gptq": False}))
    quantizer, openers = Quantizer(network, rules), {}
    quantizer.calibrate(
        Calibration(Samples([Sample(dict(feeds), None)], folder / "peak"), open_float, Progress(), 1, 1)
    )
    for target in find_targets(None):
        static = [
            r
            for r in target.capabilities.recipes(target.runtime.features)
            if r.activations and not (r.activations.dynamic or r.weights)
        ]
        for form, recipe in {f"{recipe.family} {recipe.floats}": recipe for recipe in static}.items():
            plan = quantizer.plan(recipe, target.capabilities)
            launch = Launch(target, quantizer.build(plan, target.capabilities.passes()), dict(plan.options), threads)
            openers[f"{target.name} {form} at width {width}"] = partial(WithOwnFeed, launch, feeds)
    return openers


def measure(model: str, data: Path, result: Path, folder: Path) -> None:
    report, network = read_saved(result).model_dump(), OnnxNetwork(hub.model_file(model), folder)
    reader = SampleReader(data, network.inputs, {}, model)
    samples = Samples(reader, folder / "samples")
    feeds, threads = samples[samples.median].feeds, report["threads"]
    work = operations(network, feeds)

    openers: dict[str, Callable[[], Runner]] = {}
    for width in WIDTHS:
        openers |= large_matmuls(folder / f"peak-{width}", width, threads)
    saved = Launch(find_target(report["target"]), result / report["file"], report["runtime_options"], threads)
    timings = time_interleaved({**openers, RESULT: partial(WithOwnFeed, saved, feeds)}, {}, seconds=15, loads=2)
    fastest = min(openers, key=lambda name: timings.latency(name).value)
    per_millisecond = 2 * ROWS * WEIGHTS / timings.latency(fastest).value
    limit, latency = work / per_millisecond, timings.latency(RESULT).value
    print(f"Peak: {per_millisecond / 1e6:.0f} GOPS, by {fastest}.")
    print(f"Work: {work / 1e9:.2f} GOP, so the estimated limit is {limit:.3g} ms.")
    print(f"Result: {latency:.3g} ms, {limit / latency:.0%} of the peak.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the float model: an .onnx file, or hf://owner/name[/file]")
    parser.add_argument("--data", type=Path, required=True, help="samples; the one of median size is timed")
    parser.add_argument("--result", type=Path, required=True, help="the folder that narrowcast optimize wrote")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(given.model, given.data, given.result, Path(folder))


if __name__ == "__main__":
    main()

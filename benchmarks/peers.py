"""narrowcast beside ONNX Runtime's quantizer and NNCF, on one model. Needs `pip install '.[benchmarks]'`.

Every tool sees two thirds of the samples. All are then scored on the other third, by the label-free distance from the
float model, and timed in turn.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from narrowcast import optimize
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data import hub
from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import SampleReader, Samples
from narrowcast.errors import brief
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.timing import time_interleaved
from narrowcast.progress import Clock, Progress
from narrowcast.quantization.plan import BF16_KERNELS, VNNI
from narrowcast.report.terminal import console, say, table
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner
from narrowcast.tasks.output_kind import LOSS, worst_ratio

os.environ.setdefault("NNCF_CI", "1")  # NNCF's switch for its telemetry

ORT, OPENVINO = find_target("ort-cpu"), find_target("openvino-cpu")
WEIGHTED_OPS = ["MatMul", "Gemm", "Conv"]
FLOAT, OURS = "float", "narrowcast"


def ort_dynamic(model: Path, feeds: Sequence[Feeds], file: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(model, file, ["MatMul", "Gemm", "Gather"], reduce_range=VNNI not in ORT.runtime.features)


def ort_static(model: Path, feeds: Sequence[Feeds], file: Path) -> None:
    """Only the ops with weights: the default, every op, ruins transformers."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.shape_inference import quant_pre_process

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter(feeds), None)

    proto = onnx.load(model)
    if next(opset.version for opset in proto.opset_import if not opset.domain) < 13:
        proto = onnx.version_converter.convert_version(proto, 17)  # per-channel scales need 13
    quant_pre_process(proto, file, skip_symbolic_shape=True)
    quantization.quantize_static(
        file,
        file,
        Reader(),
        op_types_to_quantize=WEIGHTED_OPS,
        per_channel=True,
        reduce_range=VNNI not in ORT.runtime.features,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"MatMulConstBOnly": True},
    )


def nncf_static(model: Path, feeds: Sequence[Feeds], file: Path, transformer: bool) -> None:
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if transformer else None
    source = openvino.Core().read_model(model)
    quantized = nncf.quantize(source, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind)
    openvino.save_model(quantized, file, compress_to_fp16=False)


def peers(network: OnnxNetwork, feeds: Sequence[Feeds], folder: Path, threads: int | None) -> dict[str, Launch]:
    transformer = any(layer.type.in_attention for layer in network.layers())
    builders: dict[str, Callable[[Path, Sequence[Feeds], Path], None]] = {
        "ORT dynamic.onnx": ort_dynamic,
        "ORT static.onnx": ort_static,
        "NNCF.xml": partial(nncf_static, transformer=transformer),
    }
    files = {FLOAT: network.source}
    for name, build in builders.items():
        try:
            build(network.source, feeds, folder / name)
            files[Path(name).stem] = folder / name
        except Exception as error:  # one peer's failure should not cost the others' rows
            print(f"{Path(name).stem} failed: {brief(error)}")
    launches = {name: Launch(ORT, file, {}, threads) for name, file in files.items() if name != "NNCF"}
    for name in sorted(files.keys() & {FLOAT, "NNCF"}):
        for precision in ["f32", *([BF16_KERNELS] if BF16_KERNELS in OPENVINO.runtime.features else [])]:
            options = {"INFERENCE_PRECISION_HINT": precision}
            launches[f"{name}, {precision}"] = Launch(OPENVINO, files[name], options, threads)
    return launches


def compare(model: str, data: Path, percent: float, threads: int | None, seconds: float, folder: Path) -> None:
    network = OnnxNetwork(hub.model_file(model), folder)
    reader = SampleReader(data, network.inputs, {}, model)
    samples = Samples(reader, folder / "samples")
    seen = [samples[index].feeds for index in samples.search]
    launches = peers(network, seen, folder, threads)

    started = time.monotonic()
    result = optimize(network.source, seen, budget=f"{percent}%", threads=threads, progress=True)
    search_seconds, report = time.monotonic() - started, result.report
    result.save(folder / OURS)
    file = folder / OURS / report["file"]
    launches[OURS] = Launch(find_target(report["target"]), file, report["runtime_options"], threads)

    openers = {name: partial(RemoteRunner, launch, Clock()) for name, launch in launches.items()}
    comparison = Comparison(samples, network.outputs, openers[FLOAT], {}, None, folder / "outputs", Progress())
    comparison.fit_kinds()
    comparison.prepare(samples.held_out)
    timings = time_interleaved(openers, samples[samples.median].feeds, seconds, loads=3)
    losses = {}
    for name in timings.rounds:
        with openers[name]() as runner:
            losses[name] = worst_ratio(np.stack([comparison.read(runner, i).terms[LOSS] for i in samples.held_out]))
    in_budget = [name for name, loss in losses.items() if name != OURS and 100 * loss <= percent]
    rival = min(in_budget, key=lambda name: timings.latency(name).value)
    rows = [
        (
            name,
            launches[name].target.name,
            f"{timings.latency(name).value:.3g}",
            f"{timings.speedup(name, over=FLOAT).value:.2f}x",
            f"{timings.speedup(name, over=rival).value:.2f}x",
            f"{loss:.2%}",
            "rival" if name == rival else "over budget" if 100 * loss > percent else "",
        )
        for name, loss in losses.items()
    ]
    out, columns = console(), ("Model", "Target", "ms", "vs float", "vs rival", "Loss", "")
    out.print(table(columns, rows, right=columns[2:6]))
    for name, reason in timings.failures.items():
        say(out, f"{name} did not run: {reason}")
    say(out, f"{report['host']['cpu']}. Loss on {len(samples.held_out)} samples that no tool saw.")
    say(out, f"{report['verdict']} The search took {search_seconds:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an .onnx file, or hf://owner/name[/file]")
    parser.add_argument("--data", type=Path, required=True, help="an .npz file, or a .txt file with a sample a line")
    parser.add_argument("--budget", type=float, default=1.0, help="in percent")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=20.0, help="for the timing")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(given.model, given.data, given.budget, given.threads, given.seconds, Path(folder))


if __name__ == "__main__":
    main()

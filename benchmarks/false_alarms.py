"""How often `compare` raises a false alarm on this machine, and how often it catches 15% more work.

    python benchmarks/false_alarms.py RUNS
    python benchmarks/false_alarms.py RUNS --model model.onnx --shape input_ids=1x80 --larger input_ids=1x92

Without a model, a stack of 20 dense layers stands against one of 23. With one, the work comes from a larger input.
Runs of the two take turns, each a `narrowcast bench` of its own, and are kept in the folder RUNS. Every run of the
smaller is compared with its next, and with the run of the larger between them. Other flags go to `bench`.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from narrowcast.tools.bench.compare import compare

ROWS, WIDTH = 64, 512


def dense_stack(layers: int, file: Path) -> str:
    make, random = onnx.helper, np.random.default_rng(0)
    nodes, weights = [], []
    for layer in range(layers):
        values = random.standard_normal((WIDTH, WIDTH), np.float32) * np.float32((2 / WIDTH) ** 0.5)
        weights.append(onnx.numpy_helper.from_array(values, f"w{layer}"))
        nodes.append(make.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"m{layer}"]))
        nodes.append(make.make_node("Relu", [f"m{layer}"], [f"x{layer + 1}"]))
    ports = [[make.make_tensor_value_info(f"x{end}", onnx.TensorProto.FLOAT, (ROWS, WIDTH))] for end in (0, layers)]
    graph = make.make_graph(nodes, "stack", *ports, weights)
    onnx.save(make.make_model(graph, ir_version=9, opset_imports=[make.make_opsetid("", 18)]), file)
    return str(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, help="runs that are already there are not made again")
    parser.add_argument("--comparisons", type=int, default=20)
    parser.add_argument("--model")
    parser.add_argument("--shape")
    parser.add_argument("--larger")
    args, flags = parser.parse_known_args()
    if len({bool(args.model), bool(args.shape), bool(args.larger)}) > 1:
        parser.error("--model, --shape and --larger go together")
    args.runs.mkdir(parents=True, exist_ok=True)
    if args.model:
        same, more = ([args.model, "--input-dim", shape] for shape in (args.shape, args.larger))
    else:
        same, more = ([dense_stack(layers, args.runs / f"{layers}.onnx")] for layers in (20, 23))

    def run(name: str, case: list[str]) -> Path:
        if not (file := args.runs / f"{name}.json").exists():
            command = ["bench", *case, *flags, "--name", "model", "--quiet", "--json", str(file)]
            subprocess.run([sys.executable, "-m", "narrowcast", *command], check=True)
        return file

    alarms, before = Counter[str](), run("same-0", same)
    for number in range(1, args.comparisons + 1):
        larger, after = run(f"more-{number}", more), run(f"same-{number}", same)
        for kind, file in (("itself", after), ("more work", larger)):
            (pair,) = compare(before, file, "5%").pairs
            assert pair.change is not None
            net, noise, machine = np.expm1([pair.change.net, pair.change.noise, pair.change.machine or 0])
            alarms[kind] += pair.status == "regression"
            print(f"{number:2} {kind:9} {net:+6.1%} ±{noise:5.1%}, machine {machine:+6.1%}: {pair.status}", flush=True)
        before = after
    print(
        f"False alarms: {alarms['itself']} of {args.comparisons}. Caught: {alarms['more work']} of {args.comparisons}."
    )


if __name__ == "__main__":
    main()

"""How often is "in budget" true? Runs seeded searches on small models, and judges each result on fresh samples.

    python benchmarks/verdicts.py --json verdicts.jsonl

Each budget is a multiple of what the model's fastest int8 version loses on the fresh samples, so that many searches
are close calls. The judge is a plain runtime and NumPy. With --json, a run that was stopped goes on where it ended.
"""

from __future__ import annotations

import argparse
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import narrowcast  # first, as it turns the runtimes' telemetry off

# isort: split
import numpy as np
import onnx

BATCH, FRESH = 64, 1000 * 64
COUNTS, FACTORS = (20, 100, 500), (0.8, 1.25, 2.0)
GAIN = 1.3
_PLAIN_INT8 = {"targets": "ort-cpu", "recipes": "qoperator"}
Row = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    task: str
    inputs: str
    labelled: bool
    seed: int

    @property
    def metric(self) -> str | None:
        named = "accuracy" if self.task == "classifier" else ("mse", "rmse", "mae")[self.seed % 3]
        return named if self.labelled else None

    @cached_property
    def weights(self) -> list[np.ndarray]:
        """An MLP whose last layer is fitted to a smaller, random one."""
        random = np.random.default_rng([self.seed, self.task == "classifier", self.inputs == "normal"])
        features, width = random.choice([16, 32, 64]), random.choice([512, 640])
        outputs = random.choice([2, 5, 10] if self.task == "classifier" else [1, 1, 4])
        hidden, teacher = _dense(random, features, width, width), _dense(random, features, 64, outputs)
        rows = self._rows(random, 8192, features)
        wanted, seen = _forward(teacher, rows), np.maximum(_forward(hidden, rows), 0)
        wanted = (wanted - wanted.mean(axis=0)) * 3 / wanted.std(axis=0)
        seen = np.c_[seen, np.ones(len(seen))]
        ridge = 1e-3 * np.square(seen).sum() / width * np.eye(width + 1)
        last = np.linalg.solve(seen.T @ seen + ridge, seen.T @ wanted).astype(np.float32)
        return [*hidden, last[:-1], last[-1]]

    def _rows(self, random: np.random.Generator, count: int, features: int) -> np.ndarray:
        if self.inputs == "normal":
            return random.standard_normal((count, features), np.float32)
        rows = (
            random.standard_t(4, (count, features)) if self.seed % 3 == 2 else random.lognormal(size=(count, features))
        )
        return rows.astype(np.float32)

    def draw(self, count: int, *seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and labels. A classifier is right but for 0 to 10% of its labels, a regressor but for noise."""
        random = np.random.default_rng([self.seed, count, *seed])
        outputs = _forward(self.weights, rows := self._rows(random, count, len(self.weights[0])))
        if self.task == "regressor":
            return rows, (outputs + 0.5 * random.standard_normal(outputs.shape)).astype(np.float32)
        noisy = random.random(count) < 0.05 * (self.seed % 3)
        return rows, np.where(noisy, random.integers(outputs.shape[1], size=count), outputs.argmax(axis=1))

    @cached_property
    def fresh(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, labels = self.draw(FRESH)
        return rows, labels, _forward(self.weights, rows).astype(np.float64)

    def save(self, file: Path) -> None:
        name, weights = "logits" if self.task == "classifier" else "y", self.weights
        model = onnx.parser.parse_model(
            f"""<ir_version: 9, opset_import: ["" : 20]>
            mlp (float[batch, {len(weights[0])}] x) => (float[batch, {len(weights[-1])}] {name}) {{
                a = Gemm(x, w0, w1)  b = Relu(a)  c = Gemm(b, w2, w3)  d = Relu(c)  {name} = Gemm(d, w4, w5)
            }}"""
        )
        model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights))
        onnx.save(model, file)

    def loss(self, run: Callable[[np.ndarray], np.ndarray]) -> float:
        """On the fresh samples, served in batches."""
        rows, labels, own = self.fresh
        other = np.concatenate([run(batch) for batch in rows.reshape(-1, BATCH, rows.shape[1])]).astype(np.float64)
        if self.metric == "accuracy":
            return float(1 - np.mean(other.argmax(axis=1) == labels) / np.mean(own.argmax(axis=1) == labels))
        if self.metric:
            power = 1 if self.metric == "mae" else 2
            ratio = np.mean(np.abs(other - labels) ** power) / np.mean(np.abs(own - labels) ** power)
            return float(ratio ** (0.5 if self.metric == "rmse" else 1) - 1)
        if self.task == "regressor":
            return float(np.square(other - own).sum() / np.square(own).sum())
        chances = np.exp(own - own.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        return float(1 - chances[np.arange(len(own)), other.argmax(axis=1)].sum() / chances.max(axis=1).sum())


def _dense(random: np.random.Generator, *widths: int) -> list[np.ndarray]:
    layers = [
        (random.normal(0, (2 / a) ** 0.5, (a, b)), random.normal(0, 0.1, b)) for a, b in itertools.pairwise(widths)
    ]
    return [array.astype(np.float32) for layer in layers for array in layer]


def _forward(weights: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    for place in range(0, len(weights), 2):
        rows = (np.maximum(rows, 0) if place else rows) @ weights[place] + weights[place + 1]
    return rows


def _plain(folder: Path, report: Row) -> Callable[[np.ndarray], np.ndarray]:
    file = str(folder / report["file"])
    if report["target"] == "ort-cpu":
        import onnxruntime

        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        return lambda batch: session.run(None, {"x": batch})[0]
    import openvino

    model = openvino.Core().compile_model(file, "CPU", report["runtime_options"])
    return lambda batch: model({"x": batch})[0]


def search(problem: Problem, count: int, budget: float, seed: int, **options: Any) -> Row:
    rows, labels = problem.draw(count, seed)
    data = [{"x": row[None], "label": label[None]} for row, label in zip(rows, labels, strict=True)]
    with tempfile.TemporaryDirectory() as name:
        problem.save(model := Path(name) / "mlp.onnx")
        result = narrowcast.optimize(
            model, data, budget=f"{100 * budget}%", metric=problem.metric, batch=BATCH, **options
        )
        result.save(folder := Path(name) / "result")
        report = result.report
        chosen = next(trial for trial in report["trials"] if trial["status"] == "chosen")
        return {
            "budget": budget,
            "chosen": f"{chosen['name']} on {chosen['target']}",
            "int8": chosen["integer_layers"] > 0,
            "quantized": chosen["integer_layers"] > 0 or "bf16" in chosen["runtime_options"].values(),
            "certain": report["quality"]["certain"],
            "speedup": report["speedup"]["value"],
            "loss": problem.loss(_plain(folder, report)),
            "cpu": report["host"]["cpu"],
        }


def problems(seeds: range) -> list[Problem]:
    kinds = list(itertools.product(("classifier", "regressor"), ("normal", "heavy"), (False, True)))
    return [Problem(*kind, seed) for seed in seeds for kind in kinds]


def run(chosen: list[Problem], done: list[Row], **options: Any) -> Iterator[Row]:
    for problem in chosen:
        earlier = [row for row in done if row.items() >= asdict(problem).items()]
        int8_loss = earlier[0]["budget"] / earlier[0]["factor"] if earlier else None
        for number, (count, factor) in list(enumerate(itertools.product(COUNTS, FACTORS)))[len(earlier) :]:
            if int8_loss is None:
                int8_loss = search(problem, 500, 0.9, 99, **options | _PLAIN_INT8)["loss"]
            found = search(problem, count, factor * int8_loss, number, **options)
            yield {**asdict(problem), "samples": count, "factor": factor, **found}


def _share(rows: list[Row], holds: Callable[[Row], bool]) -> str:
    return f"{sum(map(holds, rows))} of {len(rows)}"


def show(rows: list[Row]) -> None:
    def over(row: Row) -> bool:
        return bool(row["loss"] > row["budget"])

    print(f"\n{len(rows)} searches on {rows[0]['cpu']}\n")
    print("| Samples | Inputs | Quantized | Those over budget | `certain` and over budget | int8 at twice its loss |")
    print("|---|---|---|---|---|---|")
    for count, inputs in itertools.product(COUNTS, ("normal", "heavy")):
        group = [row for row in rows if (row["samples"], row["inputs"]) == (count, inputs)]
        quantized = [row for row in group if row["quantized"]]
        cells = (
            _share(group, lambda row: row["quantized"]),
            _share(quantized, over),
            _share([row for row in quantized if row["certain"]], over),
            _share([row for row in group if row["factor"] == 2], lambda row: row["int8"]),
        )
        print(f"| {count} | {inputs} | {' | '.join(cells)} |")
    heavy = [row for row in rows if row["inputs"] == "heavy" and row["samples"] >= 100]
    for label, group in (("any budget", heavy), ("twice int8's loss", [row for row in heavy if row["factor"] == 2])):
        gaining = _share(group, lambda row: row["speedup"] >= GAIN)
        print(f"\nHeavy tails, 100 samples or more, {label}: {gaining} gain {GAIN}x.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3, help="each is 72 searches")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--target", action="append")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--part", default="1/1", help="K/N: every Nth model, for N runs on cores of their own")
    parser.add_argument("--json", type=Path, help="a line for each search")
    given = parser.parse_args()
    rows = list(map(json.loads, given.json.read_text().splitlines())) if given.json and given.json.exists() else []
    part, parts = map(int, given.part.split("/"))
    chosen = problems(range(given.first_seed, given.first_seed + given.seeds))[part - 1 :: parts]
    for row in run(chosen, list(rows), targets=given.target, threads=given.threads):
        rows.append(row)
        if given.json:
            with given.json.open("a") as stream:
                print(json.dumps(row), file=stream)
    show(rows)


if __name__ == "__main__":
    main()

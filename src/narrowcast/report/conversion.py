"""An account of a conversion, as JSON and as the terminal shows it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from narrowcast.formats.format import F32
from narrowcast.quantization.layer import BOUNDARY, COMPUTE, STORAGE, WEIGHT
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.recipe import operands
from narrowcast.report.terminal import say, size_text, table
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch

_MOST_NAMES = 3


class Load(NamedTuple):
    launch: Launch
    tried: bool
    failure: str | None


def conversion_json(
    plan: Plan,
    file: Path,
    source_bytes: int,
    size_bytes: int,
    loads: Sequence[Load],
    warnings: Sequence[str],
) -> dict[str, Any]:
    ops: dict[str, dict[str, str]] = {}
    integers = plan.integer_layers
    for (name, role), choice in plan.choices:
        if role == STORAGE:
            ops[name]["stored"] = str(choice.format)
        elif role in (COMPUTE, WEIGHT) or (role != BOUNDARY and name in integers and name not in ops):
            ops[name] = {"format": str(choice.format), "reason": choice.reason}
    runtimes = {
        launch.target.name: {
            "loads": False if failure else tried or None,
            "runtime_options": dict(launch.options),
            "note": failure or _note(launch.target, plan),
        }
        for launch, tried, failure in loads
    }
    notes = list(warnings)
    if not plan.formats:
        notes.append("Nothing was quantized.")
    if all(load.failure for load in loads):
        notes.append("No runtime here can load the file. --target makes one for a runtime.")
    return {
        "format": 1,
        "file": str(file),
        "source_bytes": source_bytes,
        "size_bytes": size_bytes,
        "formats": [str(format) for format in plan.formats],
        "simulated": [str(format) for format in plan.formats if format.is_simulated],
        "ops": ops,
        "converted_io": {name: str(choice.format) for (name, role), choice in plan.choices if role == BOUNDARY},
        "runtimes": runtimes,
        "warnings": notes,
    }


def _note(target: Target, plan: Plan) -> str:
    runtime = target.runtime
    notes = [*map(runtime.float_note, plan.narrow_floats), *map(runtime.scaled_note, filter(operands, plan.formats))]
    return " ".join(filter(None, dict.fromkeys(notes)))


def show_conversion(out: Console, report: Mapping[str, Any]) -> None:
    sizes = f"{size_text(report['size_bytes'])}, from {size_text(report['source_bytes'])}"
    say(out, f"Wrote {report['file']}: {sizes}.", "bold")
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, op in report["ops"].items():
        label = op["format"] + (" (simulated)" if op["format"] in report["simulated"] else "")
        label += f", stored in {op['stored']}" if "stored" in op else ""
        groups[label, op["reason"] if op["format"] == str(F32) else ""].append(name)
    rows = [
        (
            label,
            len(names),
            reason,
            ", ".join(names[:_MOST_NAMES]) + (", ..." if names[_MOST_NAMES:] else "") if reason else "",
        )
        for (label, reason), names in sorted(groups.items(), key=lambda group: (bool(group[0][1]), -len(group[1])))
    ]
    if rows:
        out.print(table(("Format", "Ops", "Why f32", "Which"), rows, right=("Ops",)))
    if report["simulated"]:
        say(
            out,
            f"{', '.join(report['simulated'])} is simulated: the file rounds f32 values, to show the accuracy. "
            "It is no smaller or faster.",
        )
    for name, runtime in report["runtimes"].items():
        options = "".join(f" with {key}={value}" for key, value in runtime["runtime_options"].items())
        untried = f"should load it{options}; a file this large is tried only with --target."
        verdict = {True: f"loads it{options}.", False: "cannot run it:", None: untried}[runtime["loads"]]
        say(out, f"{name} {verdict} {runtime['note']}".rstrip())
    for warning in report["warnings"]:
        say(out, f"Warning: {warning}", "yellow")
    say(out, "Its accuracy was not measured. `narrowcast verify` compares it with the original.")


def show_names(out: Console, contents: Mapping[str, Any], every: bool) -> None:
    """What --dt, --pin and --keep-f32 take: for the layers, or for every node."""
    layers = {layer["name"] for layer in contents["layers"]}
    nodes = [node for node in contents["nodes"] if every or not layers or node["name"] in layers]
    out.print()
    rows = [(node["name"], node["op"], ", ".join(node["inputs"]), ", ".join(node["outputs"])) for node in nodes]
    out.print(table(("Node", "Op", "Reads", "Makes"), rows))
    more = "" if len(nodes) == len(contents["nodes"]) else " --names lists the rest."
    say(out, f"--dt, --pin and --keep-f32 take the names of nodes and tensors.{more}")

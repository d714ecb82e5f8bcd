"""What each command prints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from narrowcast.report.terminal import console, say, show_passes, show_report, size_text, table, titled_code
from narrowcast.store.folder import PAGE
from narrowcast.store.report import Report


def output_console() -> Console:
    # A pipe or a log has no width to keep to, and folded names cannot be searched for.
    return console() if console().is_terminal else console(width=200)


def show_result(report: Report, folder: Path, listings: tuple[list[str], list[str]]) -> None:
    out = output_console()
    if trace := report.trace:
        say(out, f"The passes of {trace['trial']} on {trace['target']}:", "bold")
        show_passes(out, trace["passes"])
    show_report(out, report)
    for title, lines in titled_code(report, f"Saved in {folder}. To run it", *listings).items():
        out.print()
        say(out, f"{title}:", "bold")
        for line in lines:
            say(out, f"  {line}")
    out.print()
    say(out, f"Every trial and every layer is in {folder / PAGE}.")


def show_interruption(folder: Path, saved: bool, workdir: Path | None) -> None:
    result = f"The best result so far is saved in {folder}." if saved else f"{folder} is left as it was."
    resume = (
        f"Run the same command again to resume from {workdir}." if workdir else "Give --workdir to keep the trials."
    )
    say(console(stderr=True), f"Interrupted. {result} {resume}", "bold")


def show_model(contents: Mapping[str, Any]) -> None:
    out = output_console()
    nodes = sum(contents["ops"].values())
    say(out, f"Opset {contents['opset']}, {size_text(contents['size_bytes'])}, {nodes} nodes", "bold")
    say(out, ", ".join(f"{op} {count}" for op, count in contents["ops"].items()))
    out.print()
    rows = [
        (role, spec["name"], spec["type"], _shape_text(spec["shape"]))
        for role in ("input", "output")
        for spec in contents[f"{role}s"]
    ]
    out.print(table(("", "Name", "Type", "Shape"), rows))
    out.print()
    if not contents["layers"]:
        say(out, "No layer can be quantized to integers.")
        return
    layers = [
        (layer["name"], layer["kind"], f"{layer['weights']:,}" if layer["weights"] else "")
        for layer in contents["layers"]
    ]
    out.print(table(("Layer that can be quantized", "Kind", "Weights"), layers, right=("Weights",)))


def _shape_text(shape: Sequence[object] | None) -> str:
    return "unknown" if shape is None else f"[{', '.join(map(str, shape))}]"


def show_host(host: Mapping[str, Any]) -> None:
    out = output_console()
    say(out, f"{host['cpu']}, {host['cores']} cores, {host['system']}", "bold")
    rows = [
        (name, target["version"], ", ".join(target["features"]) or "none", ", ".join(target["recipes"]))
        for name, target in host["targets"].items()
        if target["available"]
    ]
    out.print(table(("Target", "Version", "CPU features", "Recipes"), rows))
    out.print()
    for name, target in host["targets"].items():
        if not target["available"]:
            say(out, f"{name} is unavailable: {target['reason']}.")
    if devices := [name for name, target in host["targets"].items() if target["stand_in"]]:
        out.print()
        say(out, f"narrowcast's own tests have not run on the hardware of {', '.join(devices)}.")
        say(out, "`narrowcast optimize --cross` builds for any of them, present or not.")

"""What `verify` found, as the terminal shows it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from narrowcast.report.terminal import say, table
from narrowcast.tools.verify.divergence import EXCERPTS, INPUTS

_MOST_NAMES = 8


def show_verification(out: Console, report: Mapping[str, Any]) -> None:
    for label in ("reference", "other"):
        say(out, f"{label.title():<11}{report[label]['model']} on {report[label]['target']}")
    say(out, f"{'Samples':<11}{report['samples']}{', generated' if report['generated'] else ''}")
    say(out, f"{'Tolerance':<11}{_tolerance_text(report['tolerance'])}")
    if report["outputs"]:
        columns = ("Output", "Type", "Max abs", "Max rel", "SQNR dB", "New NaN/inf", "Error", "Agrees")
        out.print()
        out.print(table(columns, map(_output_row, report["outputs"]), right=columns[2:7]))
    if report["per_op"]:
        _show_ops(out, report["per_op"])
    out.print()
    for note in report["notes"]:
        say(out, f"Note: {note}", "yellow")
    for problem in report["problems"]:
        say(out, problem, "red")
    for output in report["outputs"]:
        for problem in output["problems"]:
            say(out, f"Output {output['name']!r}: {problem}.", "red")
    say(out, "The models agree." if report["passed"] else "The models do not agree.", "bold")
    if report["bisect"]:
        _show_culprit(out, report)


def _tolerance_text(tolerance: Mapping[str, Any]) -> str:
    limit = tolerance["normalized_error"]
    if tolerance["is_default"]:
        return (
            f"a normalized error of {limit:.3g}: half of the {tolerance['significant_bits']} significant bits of "
            f"{tolerance['narrowest_format']}, the narrowest format"
        )
    parts = [] if limit is None else [f"a normalized error of {limit:.3g}"]
    if tolerance["atol"] is not None or tolerance["rtol"] is not None:
        parts.append(f"{tolerance['atol'] or 0:g} + {tolerance['rtol'] or 0:g} * |reference| for each value")
    return ", and ".join(parts)


def _number(value: float | None, absent: str = "inf") -> str:
    return absent if value is None else f"{value:.3g}"


def _output_row(output: Mapping[str, Any]) -> Sequence[object]:
    return (
        output["name"],
        " to ".join(dict.fromkeys(output["types"])),
        _number(output["max_absolute_error"], ""),
        _number(output["max_relative_error"], ""),
        _number(output["sqnr_db"], "exact" if output["normalized_error"] == 0 else ""),
        output["new_nan_or_inf"],
        _number(output["normalized_error"]),
        "no" if output["problems"] else "yes",
    )


def _show_ops(out: Console, per_op: Mapping[str, Any]) -> None:
    rows = [
        (
            step["node"],
            step["op"] + (f" +{len(step['nodes']) - 1}" if len(step["nodes"]) > 1 else ""),
            _number(step["own_error"]),
            _number(step["accumulated_error"]),
        )
        for step in per_op["ops"]
    ]
    out.print()
    say(
        out,
        f"Normalized errors on sample {per_op['sample']}, the worst. +N counts the ops that were measured with one.",
    )
    out.print(table(("Node", "Op", "Own", "Accumulated"), rows, right=("Own", "Accumulated")))


def _show_culprit(out: Console, report: Mapping[str, Any]) -> None:
    found = report["bisect"]
    none_over = "No op by itself is over both the tolerance and what rounding explains. The largest error is at"
    lead = "They part at" if found["over_tolerance"] else none_over
    say(out, f"{lead} {found['node']} ({found['op']}): its own error is {_number(found['own_error'])}.", "bold")
    if len(nodes := found["nodes"]) > 1:
        names = ", ".join(["...", *nodes[-_MOST_NAMES:]] if len(nodes) > _MOST_NAMES else nodes)
        say(out, f"These {len(nodes)} ops can only be measured as one, so the fault may be in any of them: {names}")
    files = [shlex.quote(str(Path(found["folder"]) / name)) for name in (*EXCERPTS, INPUTS)]
    flags = f"--target {report['reference']['target']} --other-target {report['other']['target']}"
    if not (limits := report["tolerance"])["is_default"]:
        given = {"--tolerance": limits["normalized_error"], "--atol": limits["atol"], "--rtol": limits["rtol"]}
        flags += "".join(f" {flag} {limit}" for flag, limit in given.items() if limit is not None)
    say(out, f"It is saved with its inputs from sample {found['sample']}. To run it alone:")
    say(out, f"  narrowcast verify {files[0]} {files[1]} --data {files[2]} {flags}")

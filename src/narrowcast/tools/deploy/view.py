"""What `compile` made and predicts, as JSON and as the terminal shows it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rich.console import Console

from narrowcast.report.terminal import ms_text, say, size_text, table
from narrowcast.tools.deploy.sharding import Built, Sharding
from narrowcast.tools.deploy.strategy import Strategy

_DEVICE_COUNTS = (1, 2, 4, 8, 16)
_MOST_OP_TYPES = 6


def stages_json(built: Built) -> list[dict[str, Any]]:
    return [
        {
            "ops": dict(ops.most_common()),
            "milliseconds": milliseconds,
            "weight_bytes": span.weights,
            "working_bytes": span.working,
            "received_bytes": span.received,
            "sent_bytes": span.sent,
        }
        for span, ops, milliseconds in zip(built.spans, built.ops, built.milliseconds, strict=True)
    ]


def prediction_json(
    sharding: Sharding, strategy: Strategy, rows: int, others: bool, rehearsed: float | None
) -> dict[str, Any]:
    """Samples a second, while every device has work. With `others`, also for other numbers of devices."""
    ideal = sharding.built.period(strategy.pipelining, strategy.replicas)
    period = rehearsed or ideal

    def rate(stages: int, replicas: int = 1) -> float | None:
        # Fewer devices than were rehearsed lose less to each other.
        slowed: float = (period / ideal) ** min(stages * replicas / strategy.devices_needed, 1)
        milliseconds = sharding.slowest_stage(stages)
        return milliseconds and 1000 * rows * replicas / (milliseconds * slowed)

    counts = sorted({*_DEVICE_COUNTS, strategy.devices_needed}) if others else []
    return {
        "samples_per_second": 1000 * rows / period,
        "rehearsed": rehearsed is not None,
        "by_devices": [{"devices": n, "as_stages": rate(n), "as_replicas": rate(1, n)} for n in counts],
    }


def show_deployment(out: Console, report: Mapping[str, Any], explain: bool) -> None:
    strategy, prediction = report["strategy"], report["prediction"]
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in report["timed_shapes"].items())
    if explain:
        say(out, f"Measured here on {report['target']}, for {shapes}. Memory is an estimate.", "bold")
        _show_stages(out, report)
        say(out, "A prediction, not a measurement: samples/s on devices like the ones here.", "bold")
        rows = [
            (row["devices"], *map(_rate_text, (row["as_stages"], row["as_replicas"])), _presence(row, report))
            for row in prediction["by_devices"]
        ]
        columns = ("Devices", "As pipelined stages", "As replicas", "")
        out.print(table(columns, rows, right=columns[:3]))
        out.print()
    stages, replicas = strategy["num_devices"], strategy["replicas"]
    kind = "stage" if stages == 1 else "pipelined stages" if strategy["pipelining"] else "stages in turn"
    layout = f"{stages} {kind} x {replicas} replica{'s' if replicas > 1 else ''} on {report['target']}"
    rate = _rate_text(prediction["samples_per_second"])
    basis = "a short run on these devices" if prediction["rehearsed"] else "each stage's time alone"
    say(out, f"{layout}: predicted {rate} samples/s for {shapes}, from {basis}.", "bold")
    if (verdict := report["result_verdict"]) and verdict["conclusion"] not in report["warnings"]:
        say(out, verdict["conclusion"])
    for warning in report["warnings"]:
        say(out, f"Warning: {warning}", "yellow")


def _show_stages(out: Console, report: Mapping[str, Any]) -> None:
    total = sum(stage["milliseconds"] for stage in report["stages"])
    rows = [
        (
            number,
            ms_text(stage["milliseconds"]),
            f"{stage['milliseconds'] / total:.0%}",
            *(size_text(stage[f"{part}_bytes"]) for part in ("weight", "working", "received", "sent")),
            _ops_text(stage["ops"]),
        )
        for number, stage in enumerate(report["stages"], 1)
    ]
    columns = ("Stage", "ms", "Cost", "Weights", "Working", "In", "Out", "Ops")
    out.print(table(columns, rows, right=columns[:-1]))
    if limit := report["memory_limit_bytes"]:
        say(out, f"A stage's weights and working memory may take {size_text(limit)}.")
    out.print()


def _ops_text(ops: Mapping[str, int]) -> str:
    listed = [f"{op} {count}" for op, count in ops.items()]
    return f"{sum(ops.values())}: {', '.join(listed[:_MOST_OP_TYPES])}" + (
        ", ..." if len(listed) > _MOST_OP_TYPES else ""
    )


def _rate_text(rate: float | None) -> str:
    return "does not fit" if rate is None else ms_text(rate)


def _presence(row: Mapping[str, Any], report: Mapping[str, Any]) -> str:
    return "more than are here" if row["devices"] > report["devices_here"] else ""

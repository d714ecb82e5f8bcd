"""report.html: one page, drawn from report.json alone, that loads nothing."""

from __future__ import annotations

import base64
import hashlib
import math
import re
from collections import Counter
from functools import cache, partial
from importlib import resources

import jinja2
from markupsafe import Markup

from narrowcast.measure.budget import Budget
from narrowcast.report.plot import lay_out
from narrowcast.report.terminal import (
    explain_names,
    kinds_text,
    loss_text,
    ms_text,
    printable,
    size_text,
    slice_table,
    speed_lines,
    titled_code,
)
from narrowcast.store.folder import PAGE_MARK
from narrowcast.store.report import Report, Status, TimedCall

_ROWS_ON_A_PAGE = 100
_MOST_STAGES = 6
_TONES: dict[Status, str] = {
    "chosen": "chosen", "in budget": "fine", "no faster": "fine", "too close": "close",
    "over budget": "over", "failed final check": "over", "not scored": "unscored", "failed": "failed",
}  # fmt: skip


def render_page(report: Report) -> str:
    budget = Budget.parse(report.budget)
    trials = sorted(report.trials, key=lambda trial: trial.milliseconds)
    timed = any(trial.latency_ms for trial in trials)
    axes = [True, False] if report.objective == "size" else [False]
    plots = [lay_out(trials, budget.amount, budget.relative, by_size) for by_size in (axes if timed else [True])]
    headline, stop, remarks = report.verdict.partition(". ")
    slice_columns, slice_rows = slice_table(report.quality.slices, report.budget)
    return _template().render(
        dict(report),
        headline=headline + stop.strip(),
        remarks=remarks,
        milliseconds_of=report.milliseconds_of,
        speedup_of=report.speedup_of,
        terms=explain_names(trials),
        trials=trials,
        loss_text=partial(_fine_loss_text, as_share=budget.relative),
        share_text=partial(_fine_loss_text, as_share=True),
        plots=plots,
        listings=titled_code(report, "From this folder, to run it", report.loading_code, report.code),
        speeds=speed_lines(report.generation) if report.generation else {},
        slice_columns=slice_columns,
        slice_rows=slice_rows,
        longest_stages=_longest_stages(report),
        front={mark.number for mark in plots[0].marks if mark.on_front},
        format_counts=Counter(layer.format for layer in report.layers).most_common(),
    )


def _fine_loss_text(loss: float | None, as_share: bool) -> str:
    """Under a tight budget, two decimals would show every loss as 0.00%."""
    return f"{100 * loss:.2g}%" if as_share and loss and abs(loss) < 1e-3 else loss_text(loss, as_share)


def _longest_stages(report: Report) -> list[tuple[str, float]]:
    longest = sorted(report.stages.items(), key=lambda stage: -stage[1])[:_MOST_STAGES]
    return [*longest, ("the rest", max(report.seconds - sum(seconds for _, seconds in longest), 0.0))]


def _call_text(call: TimedCall) -> str:
    shape = max(call.shapes.values(), key=math.prod, default=[])
    is_padded = call.real_tokens is not None and call.real_tokens < math.prod(shape)
    return f"{shape} with {call.real_tokens} real tokens" if is_padded else str(shape)


def _method_text(text: str) -> str:
    return re.sub(r"\d+\.\d+(e-?\d+)?", lambda number: repr(float(f"{float(number[0]):.3g}")), text)


def _shown(value: object) -> object:
    """Every value passes through here, before it is escaped."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(value) if is_text and not str(value).isprintable() else value


@cache
def _template() -> jinja2.Template:
    source, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digests = [base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (style, script)]
    policy = (
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    environment = jinja2.Environment(
        autoescape=True, finalize=_shown, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "ms": ms_text,
        "size": size_text,
        "kinds": kinds_text,
        "call": _call_text,
        "method": _method_text,
        "tone": _TONES.get,
    }
    trusted = {"mark": PAGE_MARK, "style": style, "script": script, "policy": policy.format(*digests)}
    fixed = {name: Markup(text) for name, text in trusted.items()}
    return environment.from_string(source, {**fixed, "page_rows": _ROWS_ON_A_PAGE})

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from narrowcast.cli import arguments, flags
from narrowcast.cli.data_flags import DATA, reads_data
from narrowcast.cli.flags import Many
from narrowcast.errors import InputError

_CHECK_FAILED, _INTERRUPTED = 1, 130
_METRIC_HELP = (
    "Score on labels: accuracy, top5, f1, mae, mse, rmse, perplexity, wer, map, spearman, entity-f1 or squad-f1."
)
_FOR_HELP = "Write a folder for sentence-transformers, optimum, transformers.js, genai or triton."
_TASK_HELP = "detection, embeddings, token-labels, question-answering, ctc, audio or none. Default: a guess."
_STATE_HELP = (
    "An output that is fed back as an input in the next call, where their names do not show it. IN=none if it is not."
)


@reads_data
def optimize(
    model: flags.Model,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the result.")],
    data: Annotated[str | None, DATA] = None,
    budget: Annotated[str, Option(help="The loss allowed: relative (1%) or absolute (0.005).")] = "1%",
    target: Annotated[Many, Option(help="A target to consider; repeatable. Default: the CPU's.")] = None,
    for_: Annotated[str | None, Option("--for", metavar="LIBRARY", help=_FOR_HELP)] = None,
    objective: Annotated[str, Option(help="latency, throughput or size.")] = "latency",
    metric: Annotated[str | None, Option(help=_METRIC_HELP)] = None,
    task: Annotated[str | None, Option(help=_TASK_HELP)] = None,
    outputs: Annotated[str | None, Option(metavar="NAME,...", help="Keep only these outputs.")] = None,
    output_kind: Annotated[Many, Option(metavar="NAME=KIND", help="classes, tokens, values or exact.")] = None,
    state: Annotated[Many, Option(metavar="IN=OUT", help=_STATE_HELP)] = None,
    op_library: flags.OpLibraries = None,
    threads: flags.Threads = None,
    batch: Annotated[int | None, Option(help="Time at this batch size.")] = None,
    input_dim: flags.TimedDims = None,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="Stop by then, with the best so far.")] = None,
    portable: flags.Portable = False,
    cross: Annotated[bool, Option("--cross", help="Build for an absent device; time nothing.")] = False,
    recipe: Annotated[Many, Option(help="Try only these: qdq, w4, bf16... See `narrowcast targets`.")] = None,
    calibration: flags.CalibrationMethod = "auto",
    method: flags.Methods = None,
    plan: Annotated[Path | None, Option(help="Build this plan.json, with no search. --data is then optional.")] = None,
    workdir: Annotated[Path | None, Option(help="Where trials are kept, to resume. Default: OUTPUT.trials.")] = None,
    keep_f32: flags.KeepF32 = None,
    pin: flags.Pin = None,
    trace: flags.Trace = False,
    trace_dir: Annotated[Path | None, Option(help="Trace, and save the graph there after each pass.")] = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Score on this dask scheduler's workers.")] = None,
    quiet: flags.Quiet = False,
    as_json: flags.Json = False,
    **data_options: Any,
) -> None:
    """Find the fastest version of a model that stays inside the budget."""
    if not (quiet or as_json) and sys.stderr.isatty():
        print("Starting...", end="\r", file=sys.stderr, flush=True)  # the imports below take a few seconds
    from narrowcast.api.optimize import optimize
    from narrowcast.api.result import Interrupted
    from narrowcast.cli.views import show_interruption, show_result
    from narrowcast.store.folder import REPORT, check_destination

    check_destination(output, [Path(model)])
    workdir = _choose_workdir(workdir, output.resolve())
    try:
        result = optimize(
            model,
            data,
            budget=budget,
            objective=objective,
            targets=target,
            threads=threads,
            time_limit=time_limit,
            workdir=workdir,
            for_=for_,
            plan=plan,
            metric=metric,
            task=task,
            outputs=outputs,
            output_kinds=arguments.parse_keywords("--output-kind", output_kind),
            op_libraries=op_library or (),
            batch=batch,
            input_dims=arguments.parse_input_dims(input_dim),
            state=arguments.parse_named("--state", state),
            portable=portable,
            cross=cross,
            recipes=recipe,
            calibration=calibration,
            methods=arguments.parse_keywords("--method", method),
            keep_f32=keep_f32,
            pins=arguments.parse_pins(pin),
            trace=trace_dir or trace,
            cluster=cluster,
            progress=not (quiet or as_json),
            _output=output,
            **data_options,
        )
    except Interrupted as stop:
        result = stop.result
    except KeyboardInterrupt:
        show_interruption(output, False, workdir)
        raise Exit(_INTERRUPTED) from None
    report = result._report
    # A search that was stopped before it found anything does not replace an earlier result with the original.
    unchanged = any(trial.status == "chosen" and trial.form == "original" for trial in report.trials)
    found_nothing = report.speedup.value == 1 if report.speedup else unchanged
    saving = not (report.interrupted and found_nothing and (output / REPORT).exists())
    try:
        if saving:
            result.save(output)
        listings = result._code(output)
    finally:
        result._discard()
    if as_json:
        print(json.dumps(result.report, indent=1))
    elif saving and not quiet:
        show_result(report, output, listings)
        if spread := report.cluster:
            calls = list(spread["calls"].values())
            used = f"{sum(map(bool, calls))} of {len(calls)} workers"
            print(f"{used} answered {sum(calls)} calls. Timing and the final check ran on this machine.")
    if report.interrupted:
        show_interruption(output, saving, workdir)
        raise Exit(_INTERRUPTED)
    if report.quality.in_budget is False:
        print(f"The plan's model is over the budget of {report.budget}. It is saved all the same.", file=sys.stderr)
        raise Exit(_CHECK_FAILED)


def _choose_workdir(given: Path | None, output: Path) -> Path | None:
    """Beside the result folder, which holds only the result. None where only that folder can be written."""
    if given is None:
        can_write_beside = not output.exists() or os.access(output.parent, os.W_OK)
        return output.parent / f"{output.name}.trials" if can_write_beside else None
    if given.resolve().is_relative_to(output):
        raise InputError(f"The workdir {given} is inside the result folder, which holds only the result. Move it out.")
    return given

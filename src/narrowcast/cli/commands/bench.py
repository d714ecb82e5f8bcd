from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from narrowcast.cli import arguments
from narrowcast.cli.data_flags import DATA, reads_data
from narrowcast.cli.flags import OpLibraries, Quiet, TimedDims
from narrowcast.errors import InputError

_MOST_CALLS = 10**7


@reads_data
def bench(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Model files, saved folders or .toml suites.")],
    data: Annotated[str | None, DATA] = None,
    target: Annotated[str | None, Option(help="Default: a folder's own, or the first that loads the file.")] = None,
    dt: Annotated[str | None, Option(metavar="SPEC", help="Convert the model first, as `convert` would.")] = None,
    batch: Annotated[list[int] | None, Option(min=1, help="Time at this batch size; repeatable.")] = None,
    input_dim: TimedDims = None,
    name: Annotated[str | None, Option(help="The case's name, for one model. Default: the file's.")] = None,
    warmup: Annotated[int | None, Option(min=0, max=_MOST_CALLS, help="Untimed calls after each load.")] = None,
    iterations: Annotated[
        int | None, Option(min=1, max=_MOST_CALLS, help="Timed calls for each instance, over all loads.")
    ] = None,
    loads: Annotated[int | None, Option(min=1, max=1000, help="Fresh loads. Default: until the rate settles.")] = None,
    cores_per_instance: Annotated[int | None, Option(min=1, help="Cores, and threads. Default: 1.")] = None,
    instances: Annotated[int | None, Option(min=1, help="Pinned processes that run at once. Default: 1.")] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="A case fails if one load and its calls last longer.")
    ] = 900,
    profile: Annotated[bool, Option("--profile", help="Show time by op and by precision.")] = False,
    verify: Annotated[bool, Option("--verify", help="Check each case against its float model.")] = False,
    reference: Annotated[str | None, Option(metavar="MODEL", help="The float model, for --verify.")] = None,
    tolerance: Annotated[float | None, Option(help="On --verify's normalized error. Default: by format.")] = None,
    results_file: Annotated[Path | None, Option("--json", metavar="FILE", help="Store the results.")] = None,
    op_library: OpLibraries = None,
    quiet: Quiet = False,
    **data_options: Any,
) -> None:
    """Measure the rate, latency, load time and memory of models."""
    from narrowcast.cli.views import output_console
    from narrowcast.progress import Progress
    from narrowcast.report.terminal import Bars, console
    from narrowcast.tools.bench.bench_file import check_destination, write_bench_file
    from narrowcast.tools.bench.job import bench
    from narrowcast.tools.bench.loads import Schedule
    from narrowcast.tools.bench.suite import gather_cases, is_suite
    from narrowcast.tools.bench.view import show_failures, show_rates

    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout is {timeout}. Give a number of seconds above 0.")
    if iterations and loads and iterations < loads:
        raise InputError(f"--iterations {iterations} cannot be shared among {loads} loads. Give at least {loads}.")
    if not verify and (reference or tolerance is not None):
        raise InputError("--reference and --tolerance are for --verify. Add it, or leave them out.")
    flags = {
        "name": name, "data": data, "target": target, "dt": dt, "batch": batch, "reference": reference,
        "input_dims": arguments.parse_input_dims(input_dim) or None, "tolerance": tolerance,
        "instances": instances, "cores_per_instance": cores_per_instance, **data_options,
    }  # fmt: skip
    cases = gather_cases(models, {key: value for key, value in flags.items() if value is not None})
    if results_file:
        check_destination(results_file)
    results = bench(
        cases,
        Schedule(warmup, iterations, loads, timeout),
        verifies=verify,
        profiles=profile,
        op_libraries=op_library or (),
        shown=Progress() if quiet else Bars(),
        strict=len(cases) == 1 and not is_suite(models[0]),
    )
    try:
        if results_file:
            write_bench_file(results_file, results)
    finally:  # neither a full disk nor a closed pipe costs both copies
        if quiet:
            show_failures(console(stderr=True), results)
        else:
            show_rates(output_console(), results)
    if any(case.failure or case.fails_accuracy for case in results.cases):
        raise Exit(1)

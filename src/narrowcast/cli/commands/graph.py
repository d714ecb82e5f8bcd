from __future__ import annotations

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

from narrowcast.cli.flags import Threads


def graph(
    ctx: Context,
    target: Annotated[str, Option(metavar="NAME", help="The runtime to run the cases on.")] = "ort-cpu",
    root: Annotated[Path, Option(metavar="DIR", help="Where case and batch files are looked for.")] = Path(),
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Write N/model.onnx, N/inputs.npz and N/outputs.npz for run N.")
    ] = None,
    threads: Threads = None,
) -> None:
    """Run oneDNN's graph cases, with benchdnn's flags.

    Those flags apply from left to right, until they are replaced. Commas separate alternatives, and + joins pairs.

    \b
      --case=FILE                  Run a graph file, once for each combination
      --batch=FILE                 Read more flags from a file
      --reset                      Forget every flag but --mode
      --mode=C|P                   Check the results (default), or time them
      --dt=f32,bf16,f16            Retype the whole graph
      --dt=ID:TYPE+ID:TYPE         Retype single tensors
      --in-shapes=ID:2x3x4[*TAG]   Reshape an input
      --mb=N                       Set the batch size
      --op-attrs=ID:NAME:VALUE     Set an op's attributes; * joins several
      --op-kind=ID:KIND            Swap an op for another, or delete it with undef
      --tensor-property=ID:PROP    undef, variable, constant or host_scalar
      --attr-fpmath=MODE[:true]    strict, bf16, f16, tf32 or any
      --expected-n-partitions=N    Taken, and reported as not checked
    """
    # Before NumPy loads. Between the reference's small products, more threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from narrowcast.report.terminal import printable
    from narrowcast.tools.onednn.job import run_cases
    from narrowcast.tools.onednn.view import CaseLog

    log = CaseLog(target)
    with closing(run_cases(ctx.args, target, root, save, threads)) as outcomes:
        for run, outcome in outcomes:
            for line in log.lines(run, outcome):
                print(printable(line), flush=True)
    print(log.summary())
    raise Exit(1 if log.failed else 0)

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option


def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="What `bench --json` stored before the change.")],
    new: Annotated[Path, Argument(metavar="NEW", help="What it stored after.")],
    threshold: Annotated[str, Option(help="A slowdown past this, and past the noise, is a regression.")] = "5%",
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown, for a pull request.")] = False,
) -> None:
    """Say whether speed or accuracy slipped between two runs of bench."""
    from narrowcast.cli.views import output_console
    from narrowcast.tools.bench.compare import compare
    from narrowcast.tools.bench.compare_view import as_markdown, show_comparison

    comparison = compare(old, new, threshold)
    if markdown:
        print(as_markdown(comparison))
    else:
        show_comparison(output_console(), comparison)
    if comparison.blockers:
        raise Exit(1)

from __future__ import annotations

import json
from typing import Annotated

from typer import Option

from narrowcast.cli.flags import Json, Model


def inspect(
    model: Model,
    names: Annotated[bool, Option("--names", help="List every node and tensor, for --dt and --pin.")] = False,
    as_json: Json = False,
) -> None:
    """Show a model's inputs, outputs, ops and the layers that can be quantized."""
    from narrowcast.api.inspect import inspect
    from narrowcast.cli.views import output_console, show_model
    from narrowcast.report.conversion import show_names

    contents = inspect(model)
    if as_json:
        print(json.dumps(contents, indent=1))
    else:
        show_model(contents)
        show_names(output_console(), contents, names)

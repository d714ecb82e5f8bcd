from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from narrowcast.cli.flags import Threads


def generate(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A language or speech model that optimize wrote.")],
    source: Annotated[str, Argument(metavar="SOURCE", help="A prompt, or a sound file.")],
    max_new_tokens: Annotated[int | None, Option(min=1, help="Stop after so many. Default: 512 for text.")] = None,
    language: Annotated[str | None, Option(help="Of the speech, such as en. Default: it is detected.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    threads: Threads = None,
) -> None:
    """Answer a prompt, or transcribe a sound file."""
    from narrowcast.api.load import load
    from narrowcast.report.terminal import printable

    with load(folder, threads) as runner:
        for piece in runner.generate_stream(source, max_new_tokens, language, raw):
            if sys.stdout.isatty():  # a model's text must not reach the terminal as commands
                piece = "".join(char if char in "\n\t" else printable(char) for char in piece)
            print(piece, end="", flush=True)
    print()

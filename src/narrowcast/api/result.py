"""What `optimize` returns."""

from __future__ import annotations

import os
import weakref
from pathlib import Path

from narrowcast.api.packaging import Listings
from narrowcast.report.page import render_page
from narrowcast.report.terminal import as_text, show_report
from narrowcast.store.folder import PAGE, PLAN, REPORT, Contents, check_destination, without_users_own, write_folder
from narrowcast.store.plan_file import PlanFile
from narrowcast.store.report import Report
from narrowcast.store.scratch import Scratch
from narrowcast.versioned import json_text


class Result:
    """The chosen model and the evidence for it. Made by `optimize`."""

    def __init__(
        self,
        report: Report,
        plan: PlanFile,
        contents: Contents,
        code: Listings,
        sources: list[Path],
        scratch: Scratch,
    ) -> None:
        self.report = report.model_dump(exclude=None if report.trace else {"trace"})
        """The content of report.json."""
        self._report, self._plan, self._contents, self._sources = report, plan, contents, sources
        self._code = code
        # The model waits in this folder, which lasts as long as the result does.
        self._discard = weakref.finalize(self, scratch.remove)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model, its files and the reports. An earlier result there is replaced, and nothing else is."""
        contents = without_users_own(folder := Path(folder), self._contents)
        check_destination(folder, self._sources, contents)
        report = json_text(self.report | {"files": list(contents)})
        texts = {PLAN: self._plan.to_text(), REPORT: report, PAGE: render_page(self._report)}
        write_folder(folder, {**contents, **{name: text.encode() for name, text in texts.items()}})

    def __str__(self) -> str:
        return as_text(show_report, self._report)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a search. Unless it is caught, it stops the program as any other does."""

    def __init__(self, result: Result) -> None:
        super().__init__("the search was interrupted")
        self.result = result
        """The best so far that passed every check, or else the original."""

"""Every measurement of a search, stored as it ends. The search is a function of them, so it resumes by replaying."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from zipfile import BadZipFile

import numpy as np
from pydantic import Field

from narrowcast.errors import TrialError
from narrowcast.runtimes.workers.remote import KILLED
from narrowcast.store.shortage import disk_is_full, memory_ran_out
from narrowcast.versioned import Json, Stored

JOURNAL = "journal.jsonl"
NOTE = "note"
"""The kind of a record that steers the search, but is not counted as a measurement."""
BUSY = "the machine was busy"

Value = TypeVar("Value")
Arrays = dict[str, np.ndarray]


def stop_if_disk_full(reason: object) -> None:
    """A full disk is no candidate's failure."""
    if disk_is_full(reason):
        raise OSError(str(reason))


def fingerprint(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def _mark_timings_quiet(old: Json) -> Json:
    """Version 1 did not notice a busy machine."""
    for record in old["records"]:
        if record["kind"] == "race" and "value" in record:
            record["value"].setdefault("busy", False)
    return old


class _Contents(Stored):
    FIX = "Choose another workdir."
    UPGRADES: ClassVar = {1: _mark_timings_quiet}

    format: int = 2
    records: list[Json] = Field(default_factory=list, exclude=True)


class Journal:
    """JSON lines that are only ever appended to, with arrays in .npz files beside them. Keys are any JSON."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / JOURNAL
        self._records = {record["key"]: record for record in self._read()}
        self._unused = set(self._records)
        self.reused = self.measured = 0

    def _read(self) -> list[dict[str, Any]]:
        *lines, torn = (self._file.read_bytes() if self._file.exists() else b"").split(b"\n")
        header, *records = [_parsed(line) for line in lines] or [{}]
        if "format" not in header:
            self._file.write_bytes(b"")
            self._write(_Contents().model_dump())
            return []
        # A damaged record costs only its own measurement.
        records = [record for record in records if record.pop("check", None) == fingerprint(record)]
        contents = _Contents.parse(header | {"records": records}, self._file)
        os.truncate(self._file, self._file.stat().st_size - len(torn))
        return contents.records

    def _write(self, line: dict[str, Any]) -> None:
        with self._file.open("ab") as stream:
            stream.write(json.dumps(line).encode() + b"\n")
            stream.flush()
            os.fsync(stream.fileno())

    def values(self, kind: str) -> list[Any]:
        return [record["value"] for record in self._records.values() if record["kind"] == kind]

    def holds(self, kind: str, key: object) -> bool:
        return fingerprint([kind, key]) in self._records

    def recall(
        self,
        kind: str,
        key: object,
        measure: Callable[[], Value],
        failures: Callable[[Value], Iterable[str]] | None = None,
    ) -> Value:
        """What `measure` gave for this key before, or else gives now. A TrialError is remembered too.

        `failures` lists those that a value holds. If the machine was at fault and not the candidate, nothing is stored.
        """
        name = fingerprint([kind, key])
        if name not in self._records:
            try:
                value = measure()
            except TrialError as error:
                self._add({"kind": kind, "key": name, "failure": str(error)}, [str(error)])
                raise
            self._add({"kind": kind, "key": name, "value": value}, failures(value) if failures else ())
            return value
        record = self._records[name]
        self.reused += name in self._unused and kind != NOTE
        self._unused.discard(name)
        if "failure" in record:
            raise TrialError(record["failure"])
        stored: Value = record["value"]
        return stored

    def _add(self, record: dict[str, Any], failures: Iterable[str]) -> None:
        reasons = " ".join(failures)
        stop_if_disk_full(reasons)
        self.measured += record["kind"] != NOTE
        if KILLED not in reasons and not memory_ran_out(reasons) and BUSY not in reasons:
            self._write({**record, "check": fingerprint(record)})
            self._records[record["key"]] = record

    def recall_arrays(self, kind: str, key: object, measure: Callable[[], Arrays]) -> Arrays:
        name, arrays = fingerprint([kind, key]), Arrays()
        file = self._folder / f"{kind}-{name}.npz"
        if "value" in self._records.get(name, {}):
            try:
                with file.open("rb") as stream:
                    arrays = dict(np.load(stream))
            except (FileNotFoundError, EOFError, ValueError, BadZipFile):
                del self._records[name]
                self._unused.discard(name)

        def measure_and_save() -> str:
            arrays.update(measure())
            with file.open("wb") as stream:
                np.savez(stream, **arrays)  # type: ignore[arg-type]
            return file.name

        self.recall(kind, key, measure_and_save)
        return arrays

    def drop_arrays(self, kind: str) -> None:
        for file in self._folder.glob(f"{kind}-{'[0-9a-f]' * 32}.npz"):
            file.unlink()


def _parsed(line: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict):
            return record
    return {}

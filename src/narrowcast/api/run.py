"""Running a saved result on a data file."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from narrowcast.api.load import load
from narrowcast.api.saved_settings import saved_options
from narrowcast.data.drivers.decoding import RunnableGraph
from narrowcast.data.feeds import Feeds
from narrowcast.data.options import DataOptions
from narrowcast.data.readers import text_rows
from narrowcast.data.readers.arrays import as_array, storable, write_npz
from narrowcast.data.samples import Sample, SampleReader
from narrowcast.data.spool import Spool
from narrowcast.errors import InputError, WorkerLost, brief
from narrowcast.models.artifact import Artifact, open_artifact
from narrowcast.models.model import sample_reader
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import OpLibraries
from narrowcast.runtimes.runner import Runner
from narrowcast.store.folder import REPORT, read_stored, staged
from narrowcast.store.outputs import check_output
from narrowcast.store.report import Report

_MARK = b"The outputs of narrowcast run"


def run(
    folder: Path,
    data: str,
    destination: Path,
    threads: int | None,
    op_libraries: OpLibraries,
    options: DataOptions,
    cluster: str | None = None,
) -> tuple[int, list[str]]:
    """Write the outputs to an .npz file, and return the number of feeds and the notes on the data."""
    artifact = open_artifact(folder)
    has_content = check_output(destination, [data])
    if Path(data).is_dir() and destination.resolve().is_relative_to(Path(data).resolve()):
        raise InputError(f"{destination} is inside the data's folder, where it could pass for a sample. Give another.")
    with ExitStack() as stack:
        runner = stack.enter_context(load(folder, threads, op_libraries=op_libraries, cluster=cluster))
        takes, gives = artifact.signature()
        result, names = RunnableGraph(takes, gives, lambda: nullcontext(runner)), [spec.name for spec in gives]
        if has_content and not _holds_outputs(destination, names):
            raise InputError(f"{destination} exists and holds no earlier outputs. Give a new .npz file for them.")
        (stage := stack.enter_context(staged(destination.absolute().parent))).mkdir()
        context, earlier = Context(stage, op_libraries), artifact.preparation
        read = partial(sample_reader, data, result, artifact.origin, context=context, capped=False, earlier=earlier)
        reader = _with_saved_columns(read, artifact, data, options)
        spools, count = {name: Spool[np.ndarray](stage / str(index)) for index, name in enumerate(names)}, 0
        for sample, arrays in _answers(runner, reader, data):
            # Each step would repeat the whole cache.
            for name in sample.sequence.decoder.state if sample.sequence else ():
                spools.pop(name, None)
            outputs, count = dict(zip(names, arrays, strict=True)), count + 1
            for name, spool in spools.items():
                spool.append(np.atleast_1d(storable(as_array(outputs[name]))))
        write_npz(stage / "outputs.npz", _by_output(spools))
        with ZipFile(stage / "outputs.npz", "a") as archive:
            archive.comment = _MARK
        (stage / "outputs.npz").replace(destination)
    return count, reader.notes + (["The KV cache was not written."] if len(spools) < len(set(names)) else [])


def _with_saved_columns(
    read: Callable[[DataOptions], SampleReader], artifact: Artifact, data: str, given: DataOptions
) -> SampleReader:
    """The columns that the search was given, if this table has them too."""
    if artifact.command == "optimize" and Path(data).suffix.lower() in text_rows.SUFFIXES:
        saved = saved_options(read_stored(Report, artifact.folder / REPORT), data, given)
        for options in (saved, saved | DataOptions(labels=given.get("labels"))) if saved != given else ():
            with suppress(InputError), closing(iter(read(options))) as samples:
                next(samples)
                return read(options)
    return read(given)


def _holds_outputs(file: Path, names: Collection[str]) -> bool:
    """Those of any earlier run, or nothing but outputs of this model."""
    try:
        with ZipFile(file) as archive:
            arrays = [member.removesuffix(".npy") for member in archive.namelist()]
            return archive.comment == _MARK or all(name in names or name.rpartition("/")[0] in names for name in arrays)
    except BadZipFile:
        return False


def _answers(runner: Runner, samples: Iterable[Sample], data: str) -> Iterator[tuple[Sample, list[np.ndarray]]]:
    """The outputs of each step, in order. A deployment reads ahead, to keep all of its devices at work."""
    unanswered = deque[tuple[int, Sample]]()

    def steps() -> Iterator[Feeds]:
        for number, sample in enumerate(samples, 1):
            for feeds in sample.steps():
                unanswered.append((number, sample))
                yield feeds

    try:
        for outputs in runner.stream(steps()):
            yield unanswered.popleft()[1], outputs
    except Exception as error:  # the runtimes share no base class for their errors
        if isinstance(error, InputError) or not unanswered:
            raise
        if isinstance(error, WorkerLost):
            raise InputError(f"The run stopped at sample {unanswered[0][0]} of {data}. {error}") from error
        raise InputError(
            f"The model fails on sample {unanswered[0][0]} of {data}: {brief(error)} Check that sample."
        ) from error


def _by_output(spools: Mapping[str, Spool[np.ndarray]]) -> Iterator[tuple[str, Iterable[np.ndarray]]]:
    """Joined along axis 0. An output whose other axes vary is kept feed by feed, as `name/0`, `name/1`, ..."""
    for name, arrays in spools.items():
        if len({array.shape[1:] for array in arrays}) == 1:
            yield name, arrays
        else:
            yield from ((f"{name}/{index}", [array]) for index, array in enumerate(arrays))

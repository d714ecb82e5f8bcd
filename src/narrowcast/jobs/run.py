"""Running a saved result on a data file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from narrowcast.data import hub
from narrowcast.data.arrays import as_array, storable, write_npz
from narrowcast.data.decoding import Part
from narrowcast.data.options import DataOptions
from narrowcast.data.spool import Spool
from narrowcast.errors import InputError, brief
from narrowcast.jobs.feeding import sample_reader
from narrowcast.jobs.load import load, saved_signature
from narrowcast.store.folder import PLAN, REPORT, read_report, staged
from narrowcast.targets.registry import OpLibraries


def run(
    folder: Path, data: str, destination: Path, threads: int | None, op_libraries: OpLibraries, options: DataOptions
) -> tuple[int, list[str]]:
    """Write the outputs to an .npz file, and return the number of feeds and the notes on the data."""
    runner, report = load(folder, threads, op_libraries=op_libraries), read_report(folder)
    model = folder / report["file"]
    inputs = [file for file in (Path(data), model, folder / REPORT, folder / PLAN) if file.exists()]
    if destination.is_dir() or (destination.exists() and any(map(destination.samefile, inputs))):
        raise InputError(f"{destination} is a folder, or one of the inputs. Give a new .npz file for the outputs.")
    if Path(data).is_dir() and destination.resolve().is_relative_to(Path(data).resolve()):
        raise InputError(f"{destination} is inside the data's folder, where it could pass for a sample. Give another.")
    takes, gives = saved_signature(folder)
    origin = report.get("model") or ""
    origin = origin if origin.startswith(hub.SCHEME) else str(model)
    result = Part(takes, gives, lambda: nullcontext(runner))
    names = [spec.name for spec in gives]
    with staged(destination.absolute().parent) as stage:
        stage.mkdir()
        reader = sample_reader(data, result, origin, options, stage, op_libraries, capped=False)
        spools, count = {name: Spool[np.ndarray](stage / str(index)) for index, name in enumerate(names)}, 0
        for number, sample in enumerate(reader, 1):
            # Each step would repeat the whole cache.
            for name in sample.passage.decoder.state if sample.passage else ():
                spools.pop(name, None)
            for feeds in sample.steps():
                try:
                    outputs, count = dict(zip(names, runner(feeds), strict=True)), count + 1
                except Exception as error:  # the runtimes share no base class for their errors
                    raise InputError(
                        f"The model fails on sample {number} of {data}: {brief(error)} Check that sample."
                    ) from error
                for name, spool in spools.items():
                    spool.append(np.atleast_1d(storable(as_array(outputs[name]))))
        write_npz(stage / "outputs.npz", _by_output(spools))
        (stage / "outputs.npz").replace(destination)
    return count, reader.notes + ["The KV cache was not written."] * (len(spools) < len(set(names)))


def _by_output(spools: Mapping[str, Spool[np.ndarray]]) -> Iterator[tuple[str, Iterable[np.ndarray]]]:
    """Joined along axis 0. An output whose other axes vary is kept feed by feed, as `name/0`, `name/1`, ..."""
    for name, arrays in spools.items():
        if len({array.shape[1:] for array in arrays}) == 1:
            yield name, arrays
        else:
            yield from ((f"{name}/{index}", [array]) for index, array in enumerate(arrays))

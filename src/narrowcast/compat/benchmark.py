"""A model's latency and throughput."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice, tee
from typing import Any

import numpy as np

from narrowcast.backends.torch.calls import Calls
from narrowcast.compat._backends import PYTORCH
from narrowcast.compat._batches import read_labelled_feeds, take_samples
from narrowcast.compat._modules import FOLDERS
from narrowcast.compat._notices import no_effect
from narrowcast.compat._result import onnx_model
from narrowcast.compat._source import Source, open_source
from narrowcast.compat._values import check_config
from narrowcast.compat.config import BenchmarkConfig
from narrowcast.data.feeds import Feeds
from narrowcast.data.serving import rows_in
from narrowcast.errors import InputError, TrialError
from narrowcast.formats.format import F32
from narrowcast.measure.cores import CAN_PIN, confined, share_out
from narrowcast.measure.reservation import moved_to_free
from narrowcast.models.artifact import open_artifact
from narrowcast.models.model import Examples, open_model
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.tools.bench.instances import Instances

__all__ = ["fit"]

# Every instance holds the batches, so past either of these it goes round the same ones again.
_MOST_BATCHES, _MOST_BYTES = 1024, 2**27
_EXAMPLES = 64  # samples, which show the axes that vary


def fit(
    model: Any,
    conf: BenchmarkConfig | None = None,
    b_dataloader: Any = None,
    b_func: Callable[[Any], Any] | None = None,
    *,
    config: BenchmarkConfig | None = None,
) -> Any:
    """Print the model's rates on `b_dataloader`. Or call `b_func` on one instance's cores, and return its result."""
    conf = check_config(BenchmarkConfig, conf, config)
    if not callable(b_func) and (b_func is not None or b_dataloader is None):
        raise InputError("There is nothing to time. Give a b_dataloader, or a b_func that runs the model.")
    _warn_of_idle_settings(conf, b_dataloader, b_func)
    shares = share_out(1 if b_func else conf.num_of_instance or 1, conf.cores_per_instance)
    threads = conf.intra_num_of_threads or len(shares[0])
    with open_source(model, conf) as source:
        if b_func:
            with moved_to_free(shares) as free, confined(free[0]), _limit_torch_threads(threads):
                return b_func(source.model if source.framework == PYTORCH else onnx_model(source.model))
        launch, feeds = _prepare_launch(source, b_dataloader, threads)
        batches, calls = _hold_batches(feeds, b_dataloader, conf.iteration)
        try:
            seconds = _time_instances(launch, shares, batches, conf.warmup, calls)
        except TrialError as error:
            raise InputError(f"{launch.target.name} cannot run the model on b_dataloader: {error}") from error
    rows = np.resize([rows_in(batch) for batch in batches], calls)
    batch_ms = 1000 * seconds.mean()
    print(f"Target: {launch.target.name}; instances: {len(shares)}; cores for each: {len(shares[0])}; batches: {calls}")
    print(f"Batch size = {rows.max()}")
    print(f"Latency: {batch_ms / rows.mean():.3f} ms a sample, {batch_ms:.3f} ms a batch")
    print(f"Throughput: {np.sum(rows.sum() / seconds.sum(axis=1)):.3f} samples/sec")
    return None


def _time_instances(
    launch: Launch, shares: Sequence[Sequence[int]], batches: Sequence[Feeds], warmup: int, calls: int
) -> np.ndarray:
    """Seconds, as [instances, calls]. Each instance goes round `batches`."""
    with moved_to_free(shares) as free, closing(Instances(launch, free)) as instances:
        instances.time(batches[:warmup], warmup, 0)  # all are warm before any is timed, so that timed calls overlap
        return np.array(instances.time(batches, 0, calls))


def _prepare_launch(source: Source, loader: Any, threads: int) -> tuple[Launch, Iterator[Feeds]]:
    target, saved = source.target, FOLDERS.get(source.model) if source.framework == PYTORCH else None
    if source.framework != PYTORCH:
        options = target.capabilities.file_options(F32, "QuantizeLinear" in source.op_types.values())
        launch = Launch(target, source.model, options, threads)
    elif saved:
        launch = open_artifact(saved[0]).launch(threads)
        if launch.target.name != target.name:
            raise InputError(f"The model was quantized for {launch.target.name}, and the config names {target.name}.")
    else:
        # A worker gets the module's export, since its class may be in the script.
        loader, first = tee(loader) if isinstance(loader, Iterator) else (loader, loader)
        examples = list(take_samples(first, "b_dataloader", source, _EXAMPLES))
        network = open_model(source.model, Context(source.scratch), "torch", Examples(examples)).network
        launch = Launch(target, network.runnable, target.capabilities.float_options, threads)
    if source.framework == PYTORCH:
        source = replace(source, inputs=[port.spec for port in Calls.read(launch.file).inputs])
    return launch, (feeds for feeds, _ in read_labelled_feeds(loader, "b_dataloader", source))


def _hold_batches(feeds: Iterator[Feeds], loader: Any, iteration: int) -> tuple[Sequence[Feeds], int]:
    """The batches to go round, and the number of calls to time. An `iteration` of -1 is the loader's length."""
    batches, size = [], 0
    for batch in islice(feeds, _MOST_BATCHES if iteration == -1 else min(iteration, _MOST_BATCHES)):
        batches.append(batch)
        if (size := size + sum(array.nbytes for array in batch.values())) > _MOST_BYTES:
            break
    if iteration != -1:
        return batches, iteration
    with suppress(TypeError, NotImplementedError):  # a loader over a stream has no length
        return batches, len(loader)
    return batches, len(batches) + sum(1 for _ in feeds)


@contextmanager
def _limit_torch_threads(threads: int) -> Iterator[None]:
    """Its pool was sized for the whole machine."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _warn_of_idle_settings(conf: BenchmarkConfig, loader: Any, function: Any) -> None:
    usual, own_loop = BenchmarkConfig(), "b_func has its own loop"
    for what, idle, why in (
        ("diagnosis", conf.diagnosis, "`narrowcast verify` shows where two models part"),
        ("inter_num_of_threads", (conf.inter_num_of_threads or 1) > 1, "an instance runs one op at a time"),
        ("Pinning to cores", conf.cores_per_instance and not CAN_PIN, "this system cannot, so only threads are set"),
        ("b_dataloader", function and loader is not None, own_loop),
        ("warmup", function and conf.warmup != usual.warmup, own_loop),
        ("iteration", function and conf.iteration != usual.iteration, own_loop),
        ("num_of_instance", function and (conf.num_of_instance or 1) > 1, "b_func runs once, in this process"),
    ):
        if idle:
            no_effect(what, why)

"""Throughput of two pipelined stages and of two replicas, beside one device of one core and beside the prediction.

    python benchmarks/deploy.py MODEL --data PATH [--target NAME] [--batch 32] [--rounds 30]
    python benchmarks/deploy.py MODEL --data PATH [--target NAME] --outputs

The three are loaded together, and take turns with one call of the whole batch each. So do two processes that exchange
nothing, which show what the machine's second core is worth. With --outputs nothing is timed:
each kind of strategy is compiled, and its outputs are compared with those of the runtime by itself.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import narrowcast
from narrowcast.measure.timing import Timings
from narrowcast.runtimes.registry import find_target
from narrowcast.tools.deploy.job import compile
from narrowcast.tools.verify.agreement import tensor_error

TIMED = {
    "one device": "micro_batch_size = 1",
    "two pipelined stages": "micro_batch_size = 1\nnum_devices = 2\npipelining = true",
    "two replicas": "micro_batch_size = 1\nreplicas = 2",
}
APART = "two processes, apart"
COMPARED = {
    **TIMED,
    "two stages in turn, whole calls": "num_devices = 2",
    "one device of two cores, micro-batches of 4": "cores_per_device = 2\nmicro_batch_size = 4",
    "four stages, no patterns": "num_devices = 4\ndevices = [0, 1, 0, 1]\npipelining = true\nmicro_batch_size = 2\n"
    "patterns = {fuse_attention = false, fuse_gelu = false, slice_early = false, fix_reshapes = false}",
    "two stages x two replicas, queued": "num_devices = 2\nreplicas = 2\ndevices = [0, 1, 1, 0]\npipelining = true\n"
    "batches_per_step = 2\nmicro_batch_size = 3\nqueued = true",
    "an IPU config": "ipu_device_num,2\nipu_micro_batch_size,2\nipu_enable_pipelining,true\nipu_batches_per_step,4\n"
    "ipu_available_memory_proportion,0.5",
}


def compiled(arguments, strategy, folder, explain=False):
    (file := folder.with_suffix(".strategy")).write_text(strategy, encoding="utf-8")
    return compile(arguments.model, file, folder, target=arguments.target, data=arguments.data, explain=explain)


def rows(arguments, names, count):
    with np.load(arguments.data) as arrays:
        return {name: arrays[name].take(range(count), 0, mode="wrap") for name in names}


def compare(arguments, scratch):
    target, wanted = find_target(arguments.target), None
    for number, (name, strategy) in enumerate(COMPARED.items()):
        report = compiled(arguments, strategy, folder := scratch / str(number))
        feeds = rows(arguments, report["timed_shapes"], 7)
        wanted = wanted or target.runtime.open(Path(arguments.model), target.capabilities.float_options, None)(feeds)
        with narrowcast.load(folder) as runner:
            got = runner.submit(feeds).result() if report["strategy"]["queued"] else runner(feeds)
        print(f"{name:45} normalized error {max(map(tensor_error, wanted, got)):.1e}", flush=True)


def seconds_apart(replicas, feeds, count):
    """For `count` rows, at the summed rate of the replicas' workers when each repeats one row by itself."""
    row, workers = {name: array[:1] for name, array in feeds.items()}, replicas._pipeline.runners.values()
    with ThreadPoolExecutor() as pool:
        rates = pool.map(lambda worker: 1 / np.mean(worker._time_calls([row], 0, count // 2, 0.0)), workers)
    return count / sum(rates)


def measure(arguments, scratch):
    reports = {name: compiled(arguments, strategy, scratch / name, explain=True) for name, strategy in TIMED.items()}
    feeds = rows(arguments, reports["one device"]["timed_shapes"], arguments.batch)
    rounds = {name: [] for name in (*TIMED, APART)}
    with ExitStack() as stack:
        runners = {name: stack.enter_context(narrowcast.load(scratch / name)) for name in TIMED}
        for runner in runners.values():
            runner({name: array[:4] for name, array in feeds.items()})
        for number in range(arguments.rounds):
            for name in reversed(rounds) if number % 2 else rounds:
                if name == APART:
                    rounds[name].append(1000 * seconds_apart(runners["two replicas"], feeds, arguments.batch))
                else:
                    rounds[name].append(1000 * runners[name]._time_calls([feeds], 0, 1, 0.0)[0])
    timings = Timings({name: np.array(times) for name, times in rounds.items()}, {})
    print(reports["one device"]["host"]["cpu"], arguments.target, {name: x.shape for name, x in feeds.items()})
    two = next(row for row in reports["one device"]["prediction"]["by_devices"] if row["devices"] == 2)
    from_one_device = {"two pipelined stages": two["as_stages"], "two replicas": two["as_replicas"]}
    for name in rounds:
        rate, gain = 1000 * arguments.batch / timings.latency(name).value, timings.speedup(name, "one device")
        line = f"{name:21} {rate:6.1f} samples/s  {gain.value:.2f}x ({gain.interval[0]:.2f} to {gain.interval[1]:.2f})"
        if report := reports.get(name):
            predicted = report["prediction"]["samples_per_second"]
            line += f"  predicted {predicted:6.1f} ({predicted / rate - 1:+.1%})"
        if foreseen := from_one_device.get(name):
            line += f", and from one device {foreseen:6.1f} ({foreseen / rate - 1:+.1%})"
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an .onnx file or, for timing, a folder that optimize wrote")
    parser.add_argument("--data", required=True, help="an .npz file")
    parser.add_argument("--target", default="ort-cpu")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--outputs", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (compare if given.outputs else measure)(given, Path(temporary))

"""The devices of this machine: sets of pinned cores, or GPUs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from narrowcast.errors import InputError
from narrowcast.measure.cores import CAN_PIN, share_out, usable_cpus
from narrowcast.measure.reservation import announced, reserved
from narrowcast.progress import NO_LIMIT
from narrowcast.quantization.capabilities import Options
from narrowcast.runtimes.devices import CUDA, provider_prefix
from narrowcast.runtimes.ort.providers import OrtProvider
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner
from narrowcast.tools.deploy.deployment import Devices


@dataclass(frozen=True)
class Device:
    cpus: tuple[int, ...] = ()
    options: Options = field(default_factory=dict)
    """Those that choose a GPU."""
    pinned: bool = True

    @property
    def pinned_to(self) -> tuple[int, ...]:
        return self.cpus if self.pinned and CAN_PIN else ()

    def launch(self, launch: Launch) -> Launch:
        """A stage never takes more threads than its device has cores."""
        counts = [count for count in (len(self.cpus), launch.threads) if count]
        return replace(launch, options={**launch.options, **self.options}, threads=min(counts, default=None))

    def open(self, launch: Launch) -> Runner:
        return RemoteRunner(self.launch(launch), NO_LIMIT, self.pinned_to)


def named_devices(target: Target, devices: Devices, cores_per_device: int | None) -> list[Device] | None:
    """Those that a strategy lists, whether or not they are here."""
    if not isinstance(devices, list):
        return None
    numbers = [entry for entry in devices if isinstance(entry, int)]
    if not target.capabilities.on_cpu:
        if not numbers:
            raise InputError(f"devices lists sets of cores, and {target.name} needs the GPUs' numbers, such as [0, 1].")
        return [Device(options=_choose_gpu(target, number)) for number in numbers]
    each = cores_per_device or 1
    sets = [entry for entry in devices if isinstance(entry, list)]
    sets = sets or [numbers[start : start + each] for start in range(0, len(numbers), each)]
    for cores in sets:
        if len(set(cores)) != (wanted := cores_per_device or len(sets[0])):
            raise InputError(f"devices gives one device the cores {cores}, but each must have {wanted} different ones.")
    return [Device(tuple(cores)) for cores in sets]


def devices_here(target: Target, devices: Devices, cores_per_device: int | None) -> list[Device]:
    usable, each = usable_cpus(), cores_per_device or 1
    if (named := named_devices(target, devices, cores_per_device)) is not None:
        return [device for device in named if set(device.cpus) <= set(usable)]
    most = devices if isinstance(devices, int) else None
    if not target.capabilities.on_cpu:  # ONNX Runtime cannot count them
        return [Device(options=_choose_gpu(target, number)) for number in range(most)] if most else [Device()]
    count = len(usable) // each
    return [Device(tuple(cores)) for cores in share_out(count, each)][:most] if count else []


@contextmanager
def occupy(devices: Sequence[Device], stated: Devices) -> Iterator[list[Device]]:
    """`devices` on cores that no other program of ours has, unless the strategy `stated` which.

    A device for which none are left is not pinned, so the system moves it to whichever core has time.
    """
    if isinstance(stated, list):
        with announced([cpu for device in devices for cpu in device.cpus]):
            yield list(devices)
        return
    with reserved([len(device.cpus) for device in devices]) as shares:
        yield [
            replace(device, cpus=tuple(share) or device.cpus, pinned=bool(share))
            for device, share in zip(devices, shares, strict=True)
        ]


def describe_shortage(
    target: Target, stages: int, replicas: int, here: int, cores_per_device: int | None
) -> str | None:
    if here >= stages * replicas:
        return None
    kind = f" of {cores_per_device} cores" if target.capabilities.on_cpu and (cores_per_device or 1) > 1 else ""
    return (
        f"num_devices ({stages}) x replicas ({replicas}) needs {stages * replicas} devices{kind}, "
        f"and there {'is' if here == 1 else 'are'} {here} here."
    )


def _choose_gpu(target: Target, number: int) -> Options:
    if isinstance(runtime := target.runtime, OrtProvider):
        return {f"{provider_prefix(provider)}device_id": str(number) for provider in runtime.device.selectors}
    return {"DEVICE_ID": str(number)}


@dataclass(frozen=True)
class LocalSite:
    launches: Sequence[Launch]
    devices: Sequence[Device]
    held: ExitStack = field(default_factory=ExitStack)
    """What keeps other programs off the devices."""

    def open(self, stage: int, replica: int) -> Runner:
        return self.devices[replica * len(self.launches) + stage].open(self.launches[stage])

    def close(self) -> None:
        self.held.close()


class _HalfPartials(OrtProvider):
    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        # Read once in a process, so this is for a worker's. Bit 0 has cuBLAS accumulate f16 products in f16.
        os.environ["ORT_CUDA_GEMM_OPTIONS"] = "1"
        return super().open(path, options, threads)


def with_half_partials(target: Target) -> Target | None:
    """None if the runtime has no switch for it."""
    if isinstance(runtime := target.runtime, OrtProvider) and runtime.providers[0] == CUDA:
        return replace(target, runtime=_HalfPartials(runtime.capabilities, runtime.libraries))
    return None

"""A strategy, held against what the target and this machine can do."""

from __future__ import annotations

import math

import psutil

from narrowcast.errors import InputError
from narrowcast.measure.cores import CAN_PIN
from narrowcast.quantization.capabilities import Options
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.target import Target
from narrowcast.tools.deploy.devices import describe_shortage, devices_here, named_devices, with_half_partials
from narrowcast.tools.deploy.strategy import Strategy


def check_devices(strategy: Strategy, target: Target, explain: bool) -> list[str]:
    """Too few is an error, unless the strategy says that there will be enough elsewhere, or only a forecast is due."""
    stated, cores, warnings = strategy.devices, strategy.cores_per_device, []
    named, here = named_devices(target, stated, cores), devices_here(target, stated, cores)
    needed, promised = strategy.devices_needed, len(named) if named else stated if isinstance(stated, int) else None
    if problem := describe_shortage(target, strategy.num_devices, strategy.replicas, len(here), cores):
        if not explain and (named or (promised or 0) < needed):
            given = f" devices gives {promised}." if promised else ""
            raise InputError(
                f"{problem}{given} Ask for fewer, or set `devices = {needed}` to compile for a cluster or a larger "
                "machine. --explain predicts the rate all the same."
            )
        elsewhere = "" if promised and promised < needed else ", or where there are enough"
        warnings.append(f"{problem} It can run only on a cluster{elsewhere}.")
    elif named and len(here) < len(named):
        absent = [list(device.cpus) for device in named if device not in here]
        warnings.append(f"devices lists cores that this process cannot use, and those are passed over: {absent}.")
    shares = [share for device in here[:needed] for share in device.cpus or [str(device.options)]]
    if len(set(shares)) < len(shares):
        warnings.append("Some devices share their hardware, so they slow each other down.")
    if target.capabilities.on_cpu and not CAN_PIN:
        warnings.append("This system cannot pin a process to cores, so a device only has that many threads.")
    if cores and not target.capabilities.on_cpu:
        warnings.append(f"cores_per_device has no effect on {target.name}.")
    if strategy.available_memory_proportion < 1 and math.isinf(memory_limit(strategy, target)):
        warnings.append(f"available_memory_proportion has no effect on {target.name} without device_memory.")
    return warnings


def memory_limit(strategy: Strategy, target: Target) -> float:
    """For one stage. Cores share their machine's memory, which is the limit if only a proportion is given."""
    proportion = strategy.available_memory_proportion
    if strategy.device_memory:
        return strategy.device_memory * proportion
    if target.capabilities.on_cpu and proportion < 1:
        return float(psutil.virtual_memory().total / strategy.devices_needed * proportion)
    return math.inf


def half_partials(strategy: Strategy, target: Target, has_f16: bool) -> tuple[bool, list[str]]:
    """Whether the runtime's switch is to be set, and warnings."""
    switchable = with_half_partials(target) is not None
    if strategy.half_partials and not has_f16:
        return False, ["half_partials has no effect, since the model has no f16 matmul."]
    if strategy.half_partials and not switchable:
        return False, [f"half_partials has no effect: {target.name} has no switch for it."]
    if "half_partials" in strategy.model_fields_set and has_f16 and not (switchable or target.capabilities.on_cpu):
        return False, [f"half_partials cannot be turned off: {target.name} chooses how to accumulate by itself."]
    return strategy.half_partials, []


def cache_warnings(strategy: Strategy, target: Target, options: Options) -> list[str]:
    reason = EngineCache.named(strategy.cache_dir) and target.runtime.cache_refusal(options)
    return [f"The engine cache will not be used: {reason}."] if reason else []

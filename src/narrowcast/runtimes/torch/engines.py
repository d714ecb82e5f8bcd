"""Exported programs compiled by Inductor. A compilation takes about a minute, so each is kept for the next load."""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from narrowcast.backends.torch.setup import free_recurrence, register_integer_ops, silence_warnings
from narrowcast.runtimes.contents import no_weights
from narrowcast.runtimes.engine_cache import EngineCache, user_cache

Engine = Callable[[list[Any]], list[Any]]

_INDUCTORS_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_SETTINGS = {
    "freezing": True,  # the weights are constants, which is what lets them be packed for the int8 kernels
    "cpp.dynamic_threads": True,
    "cpp.enable_kernel_profile": True,
}


def read_program(file: Path, device: str, has_integers: bool) -> Any:
    if has_integers:
        register_integer_ops()
    with silence_warnings():
        program = torch.export.load(file)
        if device == "cpu":
            return program
        program = importlib.import_module("torch.export.passes").move_to_device_pass(program, device)
    program.example_inputs = tuple(tensor.to(device) for tensor in program.example_inputs[0]), {}
    return program


def eager(file: Path, device: str, has_integers: bool) -> Engine:
    module = read_program(file, device, has_integers).module(check_guards=False)
    return lambda tensors: list(torch.utils._pytree.tree_leaves(module(*tensors)))


def _named_folder() -> Path | None:
    """torch writes its default, which is in the shared temporary folder, into the same variable."""
    default = importlib.import_module("torch._inductor.runtime.cache_dir_utils").default_cache_dir()
    named = Path(os.environ.get(_INDUCTORS_CACHE) or default).absolute()
    return None if named == Path(default).absolute() else named


def _own_folder() -> Path:
    if (named := _named_folder()) is None or named == user_cache() / "inductor":
        return user_cache()
    (folder := named / "narrowcast").mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _move_inductors_cache() -> None:
    """It holds weights, and libraries that Inductor loads. Its place for headers does not follow the variable."""
    folder = _named_folder() or user_cache() / "inductor"
    os.environ[_INDUCTORS_CACHE] = str(folder)
    headers = folder / "precompiled_headers"
    places = vars(importlib.import_module("torch._inductor.codecache"))
    places.update(_HEADER_DIR=str(headers), _HEADER_LOCK_DIR=str(headers / "locks"))


def compiled(file: Path, device: str, has_integers: bool, cache: EngineCache | None = None) -> Engine:
    """Without a cache, one in the user's own folder is used."""

    def build(folder: Path) -> None:
        """As an unpacked package, which loads in place. A packed one would leave a copy for each killed worker."""
        _move_inductors_cache()
        program, inductor = read_program(file, device, has_integers), importlib.import_module("torch._inductor")
        library = folder / "data/aotinductor/model/model.so"
        settings = {**_SETTINGS, "aot_inductor.package": True, "aot_inductor.output_path": str(library)}
        with silence_warnings(), free_recurrence(), torch.no_grad():
            inductor.aot_compile(program.module(check_guards=False), program.example_inputs[0], options=settings)

    def load(folder: Path) -> Engine:
        loader = torch._C._aoti.AOTIModelPackageLoader(str(folder), "model", False, 1, -1)
        return lambda tensors: list(loader.run(tensors))

    cache = cache or EngineCache(_own_folder())
    processor = torch.backends.cpu.get_cpu_capability() if device == "cpu" else getattr(torch, device).get_device_name()
    settings = [torch.__version__, importlib.metadata.version("torchao"), device, processor, _SETTINGS]
    return cache.engine({file: no_weights}, settings, build, load)

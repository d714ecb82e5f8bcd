"""A compiled folder, opened by a Runtime of its own, so that whatever opens, times or profiles a Launch takes one."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from narrowcast.data import hub
from narrowcast.data.feeds import Feeds
from narrowcast.errors import InputError, TrialError
from narrowcast.formats.format import Format
from narrowcast.models.artifact import Artifact, Signature
from narrowcast.quantization.capabilities import Options
from narrowcast.runtimes.contents import stamp_of
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.registry import TARGETS, OpLibraries, find_target
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.runtime import KernelRun, Runtime
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.tools.deploy.batching import split
from narrowcast.tools.deploy.cluster_site import ClusterSite
from narrowcast.tools.deploy.deployment import CompiledReport, Deployment, batch_axes, read_deployment
from narrowcast.tools.deploy.devices import (
    Device,
    LocalSite,
    describe_shortage,
    devices_here,
    occupy,
    with_half_partials,
)
from narrowcast.tools.deploy.pipeline import Site
from narrowcast.tools.deploy.runner import DeployedRunner


class CompiledArtifact(Artifact):
    schema, command, holds = CompiledReport, "compile", "a compiled model"
    saved: CompiledReport

    @property
    def origin(self) -> str:
        return self.saved.origin if self.saved.origin.startswith(hub.SCHEME) else str(self.file)

    def signature(self) -> Signature:
        deployment = read_deployment(self.file)
        return [port.spec for port in deployment.inputs], [port.spec for port in deployment.outputs]

    def formats(self) -> set[Format]:
        return set(map(Format.parse, read_deployment(self.file).formats))

    def launch(self, threads: int | None = None, op_libraries: OpLibraries = ()) -> Launch:
        """Each stage has its own engine in the cache."""
        launch = super().launch(threads, op_libraries)
        return replace(launch, target=replace(launch.target, runtime=Deployed(launch.target)), cache=None)

    def open_on(self, cluster: str, threads: int | None, op_libraries: OpLibraries) -> Runner:
        # The workers need the device, and this machine does not.
        name, options, needed = self.saved.target, self.saved.runtime_options, self.saved.cpu_features
        needs_device = name in TARGETS and TARGETS[name].capabilities.stand_in is not None
        libraries = find_target(name, op_libraries, cross=needs_device).runtime.libraries
        target = TARGETS[name].with_libraries(libraries)
        options_for = partial(target.options_here, self.file, needed, options) if needed else None
        deployment = read_deployment(self.file)
        if isinstance(deployment.devices, list):
            warnings.warn("On a cluster each device is a worker, so the list in devices has no effect.", stacklevel=3)
        launches = Deployed(target).list_launches(
            deployment, self.file, options, threads or deployment.cores_per_device
        )
        site = ClusterSite(cluster, launches, deployment.replicas, options_for)
        return DeployedRunner(deployment, _SameFolder(site, self.file))


class _SameFolder:
    """A worker that replaces a lost one must not get its stage from a model that was compiled there since."""

    def __init__(self, site: Site, file: Path) -> None:
        self._site, self._file, self._stamp, self.close = site, file.absolute(), stamp_of(file), site.close

    def open(self, stage: int, replica: int) -> Runner:
        runner = self._site.open(stage, replica)
        if not self._file.exists() or stamp_of(self._file) != self._stamp:
            runner.close()
            raise TrialError(f"{self._file.parent} has changed since it was loaded. Load it again.")
        return runner


class Deployed(Runtime):
    def __init__(self, target: Target) -> None:
        super().__init__(target.capabilities, target.runtime.libraries)
        self._target = target

    def __reduce__(self) -> tuple[type[Runtime], tuple[Any, ...]]:
        return type(self), (self._target,)

    @property
    def executor(self) -> Runtime:
        return self._target.runtime

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        return ["import narrowcast", f"outputs = narrowcast.load({str(Path(path).parent)!r})(feeds)"]

    def list_launches(self, deployment: Deployment, path: Path, options: Options, threads: int | None) -> list[Launch]:
        target = (with_half_partials(self._target) if deployment.half_partials else None) or self._target
        cache = EngineCache.named(deployment.cache_dir, deployment.cache_key)
        # A worker that is replaced must find its file, wherever this process has moved to by then.
        files = [path.absolute().with_name(stage.file) for stage in deployment.stages]
        return [Launch(target, file, dict(options), threads, cache) for file in files]

    def _devices(self, deployment: Deployment) -> list[Device]:
        return devices_here(self._target, deployment.devices, deployment.cores_per_device)

    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        deployment = read_deployment(path)
        devices, stages = self._devices(deployment), len(deployment.stages)
        if problem := describe_shortage(
            self._target, stages, deployment.replicas, len(devices), deployment.cores_per_device
        ):
            raise InputError(f"{path.parent} cannot run: {problem} Run it with --cluster, or compile it for fewer.")
        launches, held = self.list_launches(deployment, path, options, threads), ExitStack()
        devices = held.enter_context(occupy(devices[: stages * deployment.replicas], deployment.devices))
        site = LocalSite(launches, devices, held)
        return DeployedRunner(deployment, _SameFolder(site, path))

    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]:
        """Of the first micro-batch, stage after stage."""
        deployment, runs = read_deployment(path), []
        axes = batch_axes(deployment.inputs)
        tensors = split(feeds, axes, size)[0] if (size := deployment.micro_batch_size) else dict(feeds)
        device = [*self._devices(deployment), Device()][0]
        for stage, launch in zip(
            deployment.stages, self.list_launches(deployment, path, options, threads), strict=True
        ):
            launch, given = device.launch(launch), {name: tensors[name] for name in stage.inputs}
            runs += launch.target.runtime.profile(launch.file, launch.options, launch.threads, given)
            tensors.update(zip(stage.outputs, launch.open()(given), strict=True))
        return runs

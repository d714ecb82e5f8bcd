"""A target whose file is a deployment, so that whatever opens, times or profiles a Launch takes one too."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from narrowcast.data.signature import Feeds
from narrowcast.errors import InputError, TrialError
from narrowcast.runtimes.contents import stamp_of
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import KernelRun, Options, Target
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.tools.deploy.batching import split
from narrowcast.tools.deploy.cluster_site import ClusterSite, OptionsFor
from narrowcast.tools.deploy.deployment import Deployment, read_deployment
from narrowcast.tools.deploy.devices import Device, LocalSite, devices_here, occupied, shortage, with_half_partials
from narrowcast.tools.deploy.pipeline import Site
from narrowcast.tools.deploy.runner import DeployedRunner

if TYPE_CHECKING:
    from narrowcast.backends.onnx.pipeline import Pass
    from narrowcast.backends.onnx.writers.qdq import CalibratedPlan
    from narrowcast.quantization.recipe import Recipe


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


class Deployed(Target):
    def __init__(self, target: Target) -> None:
        super().__init__(target.libraries)
        self._target, self.name, self.stand_in = target, target.name, target.stand_in

    def __reduce__(self) -> tuple[type[Target], tuple[Any, ...]]:
        return type(self), (self._target,)

    @property
    def runs_on(self) -> Target:
        return self._target

    @property
    def on_cpu(self) -> bool:
        return self._target.on_cpu

    @property
    def features(self) -> frozenset[str]:
        return self._target.features

    def absence(self) -> str | None:
        return self._target.absence()

    def version(self) -> str:
        return self._target.version()

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        return self._target.recipes(features)

    def passes(self, calibrated: CalibratedPlan) -> list[Pass]:
        return self._target.passes(calibrated)

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        return ["import narrowcast", f"outputs = narrowcast.load({str(Path(path).parent)!r})(feeds)"]

    def _launches(self, deployment: Deployment, path: Path, options: Options, threads: int | None) -> list[Launch]:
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
        if problem := shortage(self, stages, deployment.replicas, len(devices), deployment.cores_per_device):
            raise InputError(f"{path.parent} cannot run: {problem} Run it with --cluster, or compile it for fewer.")
        launches, held = self._launches(deployment, path, options, threads), ExitStack()
        devices = held.enter_context(occupied(devices[: stages * deployment.replicas], deployment.devices))
        site = LocalSite(launches, devices, held)
        return DeployedRunner(deployment, _SameFolder(site, path))

    def open_on(
        self, address: str, path: Path, options: Options, threads: int | None, options_for: OptionsFor | None
    ) -> Runner:
        deployment = read_deployment(path)
        if isinstance(deployment.devices, list):
            warnings.warn("On a cluster each device is a worker, so the list in devices has no effect.", stacklevel=4)
        launches = self._launches(deployment, path, options, threads or deployment.cores_per_device)
        site = ClusterSite(address, launches, deployment.replicas, options_for)
        return DeployedRunner(deployment, _SameFolder(site, path))

    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]:
        """Of the first micro-batch, stage after stage."""
        deployment, runs = read_deployment(path), []
        axes = {port.name: port.batch_axis for port in deployment.inputs if port.batch_axis is not None}
        tensors = split(feeds, axes, size)[0] if (size := deployment.micro_batch_size) else dict(feeds)
        device = [*self._devices(deployment), Device()][0]
        for stage, launch in zip(deployment.stages, self._launches(deployment, path, options, threads), strict=True):
            launch, given = device.launch(launch), {name: tensors[name] for name in stage.inputs}
            runs += launch.target.profile(launch.file, launch.options, launch.threads, given)
            tensors.update(zip(stage.outputs, launch.open()(given), strict=True))
        return runs

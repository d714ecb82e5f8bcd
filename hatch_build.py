"""Keeps the build of ONNX Runtime that is already installed, such as onnxruntime-gpu.

All builds write to one folder, and a requirement cannot say "any one of these". So the list is settled as pip builds
narrowcast from source, with the Python that it installs for.
"""

from __future__ import annotations

import site
import sys
from importlib.metadata import distributions
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

CPU_BUILD = ("onnxruntime>=", "onnxruntime-genai")  # the second requires the first
OLDEST_OTHER_BUILD = "1.24.4"  # DirectML's build lags. It lacks only kernels that a search can do without


def find_other_build(folders: list[str]) -> str | None:
    for package in distributions(path=folders):
        name = (package.name or "").lower().replace("_", "-")
        if name.startswith("onnxruntime-") and "onnxruntime/__init__.py" in map(str, package.files or ()):
            return name
    return None


def choose_dependencies(listed: list[str], folders: list[str]) -> list[str]:
    if (build := find_other_build(folders)) is None:
        return listed
    return [f"{build}>={OLDEST_OTHER_BUILD}", *(line for line in listed if not line.startswith(CPU_BUILD))]


class KeepOnnxRuntime(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        # pip takes these off sys.path while it builds.
        folders = [*site.getsitepackages(), *([site.getusersitepackages()] if sys.prefix == sys.base_prefix else [])]
        metadata["dependencies"] = choose_dependencies(self.config["dependencies"], folders)

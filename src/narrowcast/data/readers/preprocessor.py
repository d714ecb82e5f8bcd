"""The file in which transformers keeps a model's settings for images or sound, and its own use of them."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from narrowcast.data import hub
from narrowcast.data.readers.reading import Medium, Reading, read_json
from narrowcast.errors import InputError, brief

PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
TIMM_SETTINGS = "pretrained_cfg"
_SECTIONS = {"images": ("image_processor",), "sound": ("feature_extractor", "audio_processor")}
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type", "audio_processor_type")


@dataclass(frozen=True)
class Preprocessor:
    medium: Medium
    file: str
    settings: Mapping[str, Any]
    class_name: str
    """Empty for a file that names none, and that has no config.json beside it to imply one."""

    @property
    def family(self) -> str:
        """`CLIP`, for CLIPImageProcessorFast and for CLIPFeatureExtractor."""
        name = self.class_name.removesuffix("Fast").removesuffix("Pil")
        return name.removesuffix("ImageProcessor").removesuffix("FeatureExtractor")

    def in_transformers(self, changes: Mapping[str, Any], instead: str) -> Any:
        """None of a repository's own code is run. `instead` is what the user can do if this fails."""
        settings = {**self.settings, **changes}
        if not any(settings.get(key) for key in _CLASS_KEYS):
            settings[_CLASS_KEYS[self.medium == "sound"]] = self.class_name
        try:
            with quiet_transformers() as transformers, tempfile.TemporaryDirectory() as folder:
                Path(folder, PREPROCESSOR).write_text(json.dumps(settings), encoding="utf-8")
                auto = transformers.AutoImageProcessor if self.medium == "images" else transformers.AutoFeatureExtractor
                return auto.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers lets its libraries' errors through
            raise InputError(
                f"The model's {self.file} asks for {self.class_name}, which only transformers can apply, and that "
                f"failed: {brief(error, 160)} Install narrowcast's torch extra if it is missing, or {instead}."
            ) from error


def find_preprocessor(reading: Reading, medium: Medium) -> Preprocessor | None:
    """The one that --preprocessor names, or else the model's."""
    if reading.preprocessor and reading.preprocessor["medium"] == medium and not reading.option("preprocessor"):
        return Preprocessor(**reading.preprocessor)
    given = os.fspath(reading.option("preprocessor") or "")
    name = given or reading.model
    separate = hub.companion_file(name, PREPROCESSOR, beside_model=not given)
    try:
        joint = hub.companion_file(name, _PROCESSOR, beside_model=not given)
    except InputError:
        if separate is None:
            raise
        joint = None  # the hub is out of reach, and the other file was cached
    # Since version 5, transformers saves the settings as a section of processor_config.json, and prefers that.
    for file in filter(None, (joint, separate)):
        content = read_json(file)
        section = next((content[key] for key in _SECTIONS[medium] if isinstance(content.get(key), dict)), None)
        if settings := section or (content if file == separate and file.name != _PROCESSOR else None):
            stated = next((str(settings[key]) for key in _CLASS_KEYS if settings.get(key)), "")
            if not stated and not given.endswith(".json"):
                stated = _implied_class(reading.config_beside(name, "config.json"), medium)
            found = Preprocessor(medium, file.name, settings, stated)
            reading.preprocessor = asdict(found)
            return found
    if medium == "images" and isinstance(
        settings := reading.config_beside(name, "config.json").get(TIMM_SETTINGS), dict
    ):
        reading.preprocessor = asdict(found := Preprocessor(medium, "config.json", settings, "timm"))
        return found
    if given:
        raise InputError(
            f"There is no {PREPROCESSOR} at {given}, nor a {_PROCESSOR} with settings for {medium}."
            f"{hub.offline_hint(given)} Give a path or {hub.SCHEME}owner/name that has one."
        )
    return None


def _implied_class(config: Mapping[str, Any], medium: Medium) -> str:
    """Old files name no class, and transformers then goes by the type of the model."""
    if not isinstance(kind := config.get("model_type"), str):
        return ""
    with suppress(ImportError), quiet_transformers():
        from transformers.models.auto import feature_extraction_auto, image_processing_auto

        if medium == "sound":
            return str(feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES.get(kind) or "")
        by_backend = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(kind) or ()
        names = by_backend.values() if isinstance(by_backend, Mapping) else by_backend
        return str(next(filter(None, names), "")).removesuffix("Pil")
    return f"the preprocessor of {kind} models"


@contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    with warnings.catch_warnings(action="ignore"):
        import transformers

        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            yield transformers
        finally:
            transformers.logging.set_verbosity(verbosity)

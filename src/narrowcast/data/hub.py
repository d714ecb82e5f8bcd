"""Finding a model, and the files that go with it, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from narrowcast.errors import InputError, brief

SCHEME = "hf://"
_USUAL_FILES = ("onnx/model.onnx", "model.onnx")
TOKENIZER, _CONFIG = "tokenizer.json", "config.json"
_NAME = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?")


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, name: str) -> HubName:
        if not (match := _NAME.fullmatch(name.removeprefix(SCHEME).strip("/"))):
            raise InputError(f"{name} is not a hub name. Write {SCHEME}owner/name[@revision][/path/to/file.onnx].")
        return cls(match[1], match[2] and unquote(match[2]), match[3] or "")

    def __str__(self) -> str:
        revision = f"@{self.revision.replace('/', '%2F')}" if self.revision else ""
        return f"{SCHEME}{self.repository}{revision}/{self.path}".rstrip("/")


def model_file(name: str) -> Path:
    return _model(name)[1] if name.startswith(SCHEME) else Path(name)


def _model(name: str) -> tuple[HubName, Path]:
    """The full name of a hub model's ONNX file, and its copy on disk."""
    place = HubName.parse(name)
    files = [place.path] if place.path else _USUAL_FILES
    if (found := _download(place, files)) is None:
        fix = offline_hint(name) or f" Name its ONNX file: {replace(place, path='path/to/file.onnx')}."
        raise InputError(f"{place.repository} has no {' or '.join(files)}.{fix}")
    return replace(place, path=found[0]), found[1]


def offline_hint(name: str | None) -> str:
    """A sentence for any message that says that `name` lacks a file. Empty unless only the cache was asked."""
    if name and name.startswith(SCHEME) and _is_offline():
        return " HF_HUB_OFFLINE is set, so only the local cache was searched."
    return ""


def is_pretrained(name: str, or_beside_onnx: bool) -> bool:
    """Whether it names a repository or a folder that transformers saved, and that has no ONNX file to prefer."""
    if not name.startswith(SCHEME):
        return (Path(name) / _CONFIG).is_file() and any(Path(name).glob("*.safetensors"))
    place = HubName.parse(name)
    if place.path or (not or_beside_onnx and _download(place, _USUAL_FILES)):
        return False
    return _download(place, [_CONFIG]) is not None


def pretrained_source(name: str) -> tuple[str, str | None]:
    """The repository or folder, and the revision, as transformers takes them."""
    if not name.startswith(SCHEME):
        return name, None
    place = HubName.parse(name)
    return place.repository, place.revision


def fetch_beside(name: str, locations: Sequence[str]) -> None:
    """Download the files in which a hub model keeps its weights. They land beside it."""
    model = _model(name)[0]
    for location in locations:
        if not _download(model, [file := str(PurePosixPath(model.path).parent / location)]):
            raise InputError(f"{model.repository} has no {file}, which holds the model's weights.{offline_hint(name)}")


def sibling(name: str, file: str) -> str | None:
    """The name of `file` in the model's own folder, if it is there."""
    if not name.startswith(SCHEME):
        return str(path) if (path := Path(name).with_name(file)).is_file() else None
    model = _model(name)[0]
    beside = replace(model, path=str(PurePosixPath(model.path).with_name(file)))
    return str(beside) if _download(beside, [beside.path]) else None


def file_inside(name: str, file: str) -> str | None:
    """The name of `file` in a folder or a repository, or in its folder `onnx`."""
    if not name.startswith(SCHEME):
        return next((str(path) for path in (Path(name, file), Path(name, "onnx", file)) if path.is_file()), None)
    place = HubName.parse(name)
    found = _download(place, [str(PurePosixPath(place.path, folder, file)) for folder in ("", "onnx")])
    return str(replace(place, path=found[0])) if found else None


def companion_file(name: str | None, file: str, beside_model: bool) -> Path | None:
    """`name` is the user's own choice of file, folder or repository or, with `beside_model`, a file's neighbour."""
    if not name:
        return None
    if name.startswith(SCHEME):
        place = HubName.parse(name)
        found = _download(place, _companions(PurePosixPath(place.path), file, beside_model))
        return found[1] if found else None
    path = Path(name).absolute()
    if not beside_model:
        places = [path, path / file]
    elif path.is_dir():
        places = [path / file]
    else:  # exports keep such files beside the model, or beside the folder `onnx` that holds it
        places = [folder / file for folder in path.parents[: 2 if path.parent.name == "onnx" else 1]]
    return next((place for place in places if place.is_file()), None)


def _companions(path: PurePosixPath, file: str, beside_model: bool) -> list[str]:
    """Where in a repository to look, the nearest first."""
    if not path.name:
        return [file, f"onnx/{file}"]
    if path.suffix == ".json":
        return [str(path.with_name(file) if beside_model else path)]
    above = [str(folder / file) for folder in path.parents]
    if path.suffix == ".onnx":
        return above
    # Its name does not show whether it is a folder or a file.
    return [str(path / file), *(above if beside_model else [str(path)])]


def tokenizer_file(name: str | None, beside_model: bool) -> Path:
    found = companion_file(name, TOKENIZER, beside_model)
    if found is None:
        raise InputError(
            f"Text needs the model's tokenizer, and there is no {TOKENIZER} {'beside' if beside_model else 'at'} "
            f"{name or 'the model'}.{offline_hint(name)} Give it with --tokenizer, as a path or {SCHEME}owner/name."
        )
    return found


def _download(place: HubName, files: Sequence[str]) -> tuple[str, Path] | None:
    """The first of `files` that the repository has. A failure is never taken to mean that it has none."""
    import huggingface_hub

    revision = {"revision": place.revision} if place.revision else {}
    for index, file in enumerate(files):
        try:
            return file, Path(huggingface_hub.hf_hub_download(place.repository, file, **revision))  # type: ignore[call-overload]
        except Exception as error:  # the client lets its HTTP library's errors through
            if _is_absent(error, place, file):
                continue
            for other in files[index + 1 :]:
                if isinstance(cached := _cached(place, other), str):
                    return other, Path(cached)
            raise InputError(
                f"Cannot download {file} from {place.repository}: {brief(error.__cause__ or error, 240)} "
                "Check the name and the connection, set HF_HUB_OFFLINE=1 to use only what is cached, "
                "or give the path of a local copy."
            ) from error
    return None


def _is_absent(error: Exception, place: HubName, file: str) -> bool:
    from huggingface_hub import errors

    if isinstance(error, errors.RemoteEntryNotFoundError):
        return True
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return False
    # A mirror answers a bare 404, and the cache remembers the files that the hub itself said it lacks.
    cause = error.__cause__
    is_404 = type(cause) is errors.HfHubHTTPError and cause.response.status_code == 404
    return is_404 or _is_offline() or not isinstance(_cached(place, file), str | None)


def _cached(place: HubName, file: str) -> object:
    """Its path, a mark if it is known not to exist, or None."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        return try_to_load_from_cache(place.repository, file, revision=place.revision)
    except (errors.HFValidationError, ValueError):
        return None


def _is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)

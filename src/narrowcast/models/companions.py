"""The files that go with a model into its result: its config, tokenizer and preprocessor, and never its code."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from narrowcast.data import hub, limits
from narrowcast.data.hub import TOKENIZER
from narrowcast.data.options import DataOptions
from narrowcast.data.readers.model_files import architecture
from narrowcast.data.readers.tokenizer import load_tokenizer
from narrowcast.errors import InputError
from narrowcast.store import contents
from narrowcast.store.contents import CONFIG, MODULES

# Any program may keep a config.json beside a model. One of these keys shows that it is the model's.
_MODEL_KEYS = {"model_type", "architectures", "architecture"}
# What a module of sentence-transformers cannot do without. Any other has weights.
_NEEDED = {"Normalize": (), **dict.fromkeys(("Pooling", "Dropout", "LogitScore"), (CONFIG,))}


@dataclass
class Companions:
    files: dict[str, bytes] = field(default_factory=dict)
    """By their place in the result's folder."""
    notes: list[str] = field(default_factory=list)
    """On what was left out."""
    module_problem: str | None = None
    """Why the modules of sentence-transformers were left out."""

    @classmethod
    def gather(cls, name: str | None, options: DataOptions, takes_tokens: bool) -> Companions:
        found, tokenizer = cls(), os.fspath(options.get("tokenizer") or "")
        preprocessor = os.fspath(options.get("preprocessor") or "")
        try:
            found._add_config(name, tokenizer)
            if takes_tokens or found.architecture.endswith("ForCTC"):  # whose vocabulary spells its outputs
                found._add_tokenizer(tokenizer or name, bool(tokenizer), takes_tokens)
            found._add_preprocessor(preprocessor or name, bool(preprocessor))
            if takes_tokens:
                found._add_modules(name)
        except (InputError, OSError) as error:  # the search may have no need of them
            found.notes.append(f"The result may lack some of the model's tokenizer and config files. {error}")
        return found

    def settings(self, file: str) -> dict[str, Any]:
        return _parse(self.files.get(file), dict) or {}

    @property
    def config(self) -> dict[str, Any]:
        return self.settings(CONFIG)

    @property
    def architecture(self) -> str:
        return architecture(self.config)

    def read(self, name: str | None, file: str, beside_model: bool = True) -> bytes | None:
        if not name or (path := hub.companion_file(name, file, beside_model)) is None:
            return None
        if beside_model and not name.startswith(hub.SCHEME) and _leads_away(path, file):
            self.notes.append(f"{file} is a link to a file outside the model's folder, so the result has no copy.")
            return None
        if path.stat().st_size > limits.MOST_TEXT_BYTES:
            self.notes.append(f"{file} is over {limits.MOST_TEXT_BYTES >> 20} MiB, so the result has no copy.")
            return None
        return path.read_bytes()

    def _add(self, name: str | None, *files: str) -> None:
        self.files |= {file: content for file in files if (content := self.read(name, file)) is not None}

    def _add_config(self, *names: str | None) -> None:
        for content in filter(None, (self.read(name, CONFIG) for name in names)):
            if _MODEL_KEYS.intersection(_parse(content, dict) or ()):
                self.files[CONFIG] = content
                return

    def _add_tokenizer(self, name: str | None, is_given: bool, takes_tokens: bool) -> None:
        if content := self.read(name, TOKENIZER, beside_model=not is_given):
            self.files[TOKENIZER] = content
        elif self.config:
            self._add(name, *contents.VOCABULARIES)
            if takes_tokens and name and hub.companion_file(name, TOKENIZER, not is_given) is None:
                with suppress(InputError):
                    self.files[TOKENIZER] = load_tokenizer(name, not is_given).to_str().encode()
        if self.files.keys() - {CONFIG}:
            self._add(name, *contents.TOKENIZER_SETTINGS)

    def _add_preprocessor(self, name: str | None, is_given: bool) -> None:
        separate, joint = contents.PREPROCESSORS
        if name and is_given and name.endswith(".json"):
            file = joint if Path(name).name == joint else separate
            self.files |= {file: content} if (content := self.read(name, file, beside_model=False)) else {}
        else:
            self._add(name, separate, joint)

    def _add_modules(self, name: str | None) -> None:
        """All of them or none: without one of its steps, the library would give other embeddings."""
        if (listing := self.read(name, MODULES)) is None:
            return
        files, modules = {MODULES: listing}, _parse(listing, list) or [None]
        for module in modules:
            kind, folder = (str(module.get(key)) if isinstance(module, dict) else "" for key in ("type", "path"))
            package, step = kind.partition(".")[0], kind.rpartition(".")[2]
            if package != "sentence_transformers":
                self.module_problem = f"its {MODULES} names code of its own, {kind!r:.80}"
            elif not (folder == "" if step == "Transformer" else contents.MODULE_FOLDER.fullmatch(folder)):
                self.module_problem = f"its {MODULES} keeps {step!r:.40} in the unusual folder {folder!r:.80}"
            elif step != "Transformer":
                needed = _NEEDED.get(step, (CONFIG, contents.MODULE_WEIGHTS))
                for file in needed or (CONFIG,):
                    if content := self.read(name, f"{folder}/{file}"):
                        files[f"{folder}/{file}"] = content
                    elif needed:
                        self.module_problem = f"it has no {folder}/{file}"
            if self.module_problem:
                return
        self.files |= files
        self._add(name, *contents.MODULE_SETTINGS)


def _leads_away(path: Path, file: str) -> bool:
    """A link in a downloaded folder could name any of the user's files. The hub's cache links to its own blobs."""
    folder, real = path.parents[file.count("/")].resolve(), path.resolve()
    blobs = [above.with_name("blobs") for above in folder.parents if above.name == "snapshots"]
    return not any(real.is_relative_to(place) for place in (folder, *blobs))


def _parse(content: bytes | None, kind: type) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(content or b""), kind):
            return parsed
    return None

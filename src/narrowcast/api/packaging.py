"""What goes into a result's folder besides the model, and what `--for` asks of the search."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import cast

from narrowcast.api.arguments import Candidates
from narrowcast.api.generation_job import GenerationJob
from narrowcast.api.job import Job
from narrowcast.data.drivers.decoder import TOKENS, Decoder
from narrowcast.data.hub import TOKENIZER
from narrowcast.data.options import DataOptions
from narrowcast.errors import InputError
from narrowcast.layouts.example import Example
from narrowcast.layouts.layout import Layout, Package
from narrowcast.models.companions import Companions
from narrowcast.models.generation.opening import may_generate
from narrowcast.models.model import ModelSource
from narrowcast.runtimes.registry import OpLibraries
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.folder import MODEL, Contents
from narrowcast.store.report import GenerationRecord

_LEAVE_OUT = "Leave one of them out."
_MOST_NAMED = 4
_ASKED, _SPOKEN = "Why is the sky blue?", "clip.wav"
Listings = Callable[[Path], tuple[list[str], list[str]]]
"""The code that runs a result in a folder: with narrowcast, and on the plain runtime or in the library."""


def library_targets(layout: Layout, given: str | Iterable[str] | None) -> str | Iterable[str] | None:
    if layout.target is None:
        return given
    if others := set([given] if isinstance(given, str) else given or ()) - {layout.target}:
        raise InputError(f"--for {layout.name} runs on {layout.target}, and --target is {min(others)}. {_LEAVE_OUT}")
    return layout.target


def limit_to_library(layout: Layout, candidates: Candidates, model: ModelSource, libraries: OpLibraries) -> Candidates:
    """Candidates are timed and scored as the library will run them."""
    if layout.name and libraries:
        raise InputError(f"--for {layout.name} cannot pass on an --op-library. {_LEAVE_OUT}")
    if layout.generates is False and may_generate(model, None):
        raise _generates(layout)
    if layout.passes_options:
        return candidates
    plan = candidates.plan and (candidates.plan[0].model_copy(update={"options": {}}), *candidates.plan[1:])
    return replace(candidates, policy=replace(candidates.policy, runtime_options=False), plan=plan)


def _generates(layout: Layout) -> InputError:
    return InputError(f"--for {layout.name} takes one graph, and this model generates. Use --for genai, or no --for.")


@dataclass(frozen=True)
class Packaging:
    layout: Layout
    package: Package

    @classmethod
    def of(cls, layout: Layout, job: Job, options: DataOptions) -> Packaging:
        """Before the search, so that a model which the library would not take costs no time."""
        network, companions, generating_files = job.model.network, Companions(), None
        if isinstance(job, GenerationJob):
            generating_files = job.model.network.manifest.files  # which hold its tokenizer
        elif not job.candidates.policy.at_face_value:
            companions = Companions.gather(job.model.name, options, TOKENS in [spec.name for spec in network.inputs])
        package = Package(network.inputs, network.outputs, companions, generating_files)
        if layout.generates is False and (generating_files or Decoder.of(network.inputs, network.outputs)):
            raise _generates(layout)
        if reason := layout.refusal(package):
            raise InputError(" ".join([f"The result would not run in {layout.name}: {reason}.", *companions.notes]))
        job.notes += [*companions.notes, *layout.notes(package, options)]
        return cls(layout, package)

    @property
    def is_standalone(self) -> bool:
        """A decoder that is one graph is fed with the help of the others in its repository."""
        package = self.package
        is_part = package.generating_files is None and Decoder.of(package.inputs, package.outputs)
        return not is_part and not package.companions.notes

    def data_options(self, given: DataOptions) -> DataOptions:
        unset = {
            name: value for name, value in self.layout.data_options(self.package).items() if given.get(name) is None
        }
        return given | cast(DataOptions, unset)

    def place(self, file: str) -> str:
        return str(PurePosixPath(self.layout.model_folder, file))

    def expected(self) -> Contents:
        """Before there is a result."""
        models = dict.fromkeys(map(self.place, self.package.generating_files or [MODEL]), b"")
        return {**self.layout.files(self.package, None), **models}

    def contents(self, launch: Launch, files: Sequence[Path]) -> Contents:
        own: Mapping[str, Path | bytes] = {self.place(file.name): file for file in files}
        return {**self.layout.files(self.package, launch), **own}

    def warnings(self, launch: Launch, generation: GenerationRecord | None) -> list[str]:
        layout = self.layout
        if layout.generates and generation and not generation.loads_in_genai:
            return [f"The chosen graph does not load in {layout.name}. Run it with narrowcast."]
        if launch.options and not layout.passes_options:
            return [f"On this CPU the file needs the report's runtime_options, which {layout.name} will not set."]
        return []

    def listings(self, job: Job, launch: Launch, generation: GenerationRecord | None) -> Listings:
        example, file = self._example(job), Path(self.place(launch.file.name))
        outputs = [spec.name for spec in self.package.outputs]
        named = f"  # {outputs!r}" if 1 < len(outputs) <= _MOST_NAMED else ""
        libraries = list(map(str, launch.target.runtime.libraries))

        def code(folder: Path) -> tuple[list[str], list[str]]:
            arguments = repr(str(folder)) + (f", op_libraries={libraries!r}" if libraries else "")
            start = ["import narrowcast", f"run = narrowcast.load({arguments})"]
            if generation is None:
                own = [*start, *example.python(folder, imported=True), f"outputs = run(feeds){named}"]
            else:
                own = [*start, f"print(run.generate({_SPOKEN if generation.source == 'sound' else _ASKED!r}))"]
            is_alone = generation is not None and not generation.loads_in_genai
            return own, [] if is_alone else self.layout.code(self.package, launch, file, folder, example)

        return code

    def _example(self, job: Job) -> Example:
        package, medium = self.package, "arrays"
        lacks_tokenizer = any(s.name == TOKENS for s in package.inputs) and TOKENIZER not in package.companions.files
        if job.reader and not (lacks_tokenizer or Decoder.of(package.inputs, package.outputs)):
            medium = job.reader.medium
        return Example.of(medium, package.inputs, job.testbed.feeds)

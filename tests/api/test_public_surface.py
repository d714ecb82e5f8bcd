"""What a release has promised. These lists only grow."""

import inspect
import re

import pytest
import typer.main

import narrowcast
from narrowcast.cli.app import app
from narrowcast.data.options import DataOptions

from places import ROOT

TOPICS = ("reference", "data", "generating", "quality", "convert", "verify", "bench", "deploy", "graph", "libraries")
PAGES = [ROOT / f"docs/{page}.md" for page in TOPICS]
REFERENCE = "".join(page.read_text(encoding="utf-8") for page in PAGES)
NAMES = (
    "CheckResult EvaluatorError InputError Interrupted Result Runner Verification "
    "check convert load load_preprocessor optimize verify"
)
# Those that may be given by position, and then the rest.
ARGUMENTS = {
    "optimize": (
        "model data evaluate higher_is_better budget objective targets threads time_limit workdir",
        """plan metric output_kinds op_libraries batch input_dims portable recipes calibration methods keep_f32 pins
        cross trace progress example_inputs cluster state outputs task for_""",
    ),
    "convert": (
        "model dt output data target",
        "keep_f32 pins ops convert_io op_libraries portable calibration methods progress",
    ),
    "verify": (
        "model other data",
        "target other_target tolerance atol rtol seed fills input_dims per_op bisect threads op_libraries",
    ),
    "check": (
        "folder data evaluate",
        "model budget metric higher_is_better example_inputs threads op_libraries progress",
    ),
    "load": ("folder threads", "op_libraries cluster"),
}
DATA_OPTIONS = (
    "labels tokenizer max_length text_column pair_column preprocessor resize crop pixel_scale mean std layout "
    "channel_order letterbox"
)
SHARED = "--data --output -o --op-library --quiet -q " + " ".join(
    f"--{o.replace('_', '-')}" for o in DATA_OPTIONS.split()
)
FLAGS = {
    "optimize": f"""{SHARED} --budget --target --objective --metric --output-kind --threads --batch --input-dim
        --time-limit --portable --recipe --calibration --method --keep-f32 --pin --plan --workdir --trace --trace-dir
        --cross --cluster --state --outputs --task --for --json""",
    "generate": "--max-new-tokens --language --raw --threads",
    "convert": f"{SHARED} --dt --target --keep-f32 --pin --ops --convert-io --portable --calibration --method --json",
    "verify": f"""{SHARED} --target --other-target --tolerance --atol --rtol --seed --fill0 --fill1 --input-dim --per-op
        --bisect --threads --json""",
    "bench": f"""{SHARED.replace("--output -o", "")} --target --dt --batch --input-dim --name --warmup --iterations
        --loads --cores-per-instance --instances --timeout --profile --verify --reference --tolerance --json""",
    "check": f"{SHARED.replace('--output -o', '')} --model --budget --metric --threads --json",
    "compare": "--threshold --markdown",
    "compile": f"{SHARED} --strategy --target --input-dim --portable --explain --trace --json",
    "graph": "--target --root --save --threads",  # and oneDNN's, which it reads itself
    "run": f"{SHARED} --threads --cluster",
    "inspect": "--names --json",
    "targets": "--json",
}


def is_documented(name):
    return re.search(rf"`(narrowcast[. ])?{re.escape(name)}\b", REFERENCE)


def test_names():
    assert narrowcast.__all__ == NAMES.split()
    assert all(getattr(narrowcast, name) and is_documented(name) for name in narrowcast.__all__)


@pytest.mark.parametrize("function", ARGUMENTS)
def test_arguments(function):
    parameters = [p for p in inspect.signature(getattr(narrowcast, function)).parameters.values() if p.name[0] != "_"]
    positional, keywords = map(str.split, ARGUMENTS[function])
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == positional
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} == set(keywords)
    assert [name for name in (*positional, *keywords) if name != "folder" and not is_documented(name)] == []


def test_data_options():
    assert set(DataOptions.__annotations__) == set(DATA_OPTIONS.split())
    assert all(map(is_documented, DATA_OPTIONS.split()))


def test_flags():
    commands = typer.main.get_command(app).commands
    found = {name: {o for p in c.params for o in p.opts if o[0] == "-"} for name, c in commands.items()}
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}
    assert [name for name in set(found).union(*found.values()) if not is_documented(name)] == []

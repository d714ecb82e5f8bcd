"""`--for`. benchmarks/libraries.py loads such folders in the libraries themselves."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from shipping import CARRIED, OWN, files_in, renamed_output, ship, write_json, write_repository

import narrowcast
from narrowcast import InputError
from narrowcast.layouts.transformers_js import TransformersJs

from graphs import encoder, mlp, mlp_feeds, parse
from places import SAMPLES


@pytest.fixture(autouse=True)
def here(stopwatch, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TransformersJs, "target", "ort-cpu")  # Node may be absent


@pytest.mark.parametrize(
    ("library", "files", "shown"),
    [
        ("sentence-transformers", CARRIED | {"onnx/model.onnx"}, "SentenceTransformer('.', backend='onnx'"),
        ("optimum", CARRIED | {"model.onnx"}, "ORTModelForFeatureExtraction.from_pretrained('.'"),
        ("transformers.js", CARRIED | {"onnx/model.onnx"}, 'pipeline("feature-extraction"'),
        ("triton", CARRIED - {"modules.json", "1_Pooling/config.json"} | {"1/model.onnx", "config.pbtxt"}, "triton"),
    ],
)
def test_each_library_has_its_files(library, files, shown):
    report = ship(write_repository(Path("repo")), for_=library).report
    assert files_in("out").keys() == files | OWN
    assert shown in "\n".join(report["code"])
    assert f"--for {library}" in report["repeat"]["command"]
    config = json.loads(Path("out/config.json").read_text())
    assert config.get("transformers.js_config") == ({"dtype": "fp32"} if library == "transformers.js" else None)


def test_only_what_the_library_runs_is_tried_and_every_command_takes_the_folder(cli):
    model = write_repository(Path("repo"), model=renamed_output(encoder(), "last_hidden_state"))
    settings = {"for_": "sentence-transformers", "targets": None, "budget": "20%", "task": "none"}
    report = ship(model, **settings).report
    assert {(trial["target"], *trial["runtime_options"]) for trial in report["trials"]} == {("ort-cpu",)}
    assert report["verdict"].startswith("Chose int8")
    for command in (
        "run out --data lines.txt -o y.npz",
        "check out --data lines.txt",
        f"verify {model} out --data lines.txt",
        "bench out --data lines.txt --iterations 2 --warmup 1 --loads 1",
    ):
        assert cli(*command.split())[0] == 0, command
    assert cli("convert", model, "--dt", "f16", "-o", "out/onnx/model.onnx")[0] == 2

    plan = json.loads(Path("out/plan.json").read_text())
    write_json(Path("edited.json"), plan | {"options": {"session.disable_prepacking": "1"}})
    again = ship(model, None, "again", plan="edited.json", for_="triton", recipes=None).report
    assert again["runtime_options"] == {}
    assert Path("again/1/model.onnx").read_bytes() == Path("out/onnx/model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("library", "settings", "removed", "cause"),
    [
        ("sbert", {}, None, "sentence-transformers"),
        ("optimum", {"targets": "openvino-cpu"}, None, "runs on ort-cpu"),
        ("optimum", {}, "config.json", "needs the model's config.json"),
        ("sentence-transformers", {}, "tokenizer.json", "needs the model's tokenizer.json"),
        ("transformers.js", {}, "tokenizer_config.json", "needs the model's tokenizer_config.json"),
        ("genai", {}, None, "only for a causal language model"),
    ],
)
def test_what_a_library_would_not_load_is_refused(library, settings, removed, cause):
    model = write_repository(Path("repo"))
    Path("repo", removed or "none").unlink(missing_ok=True)
    with pytest.raises(InputError, match=cause):
        ship(model, for_=library, **settings)


def test_an_output_of_another_name_is_refused_unless_a_class_takes_any():
    model = write_repository(Path("repo"), output="y")
    for library, cause in (("sentence-transformers", "last_hidden_state"), ("transformers.js", "none of its pipel")):
        with pytest.raises(InputError, match=cause):
            ship(model, for_=library)
    report = ship(model, for_="optimum", max_length=2).report
    assert "ORTModelForCustomTasks" in report["code"][0]
    assert any("will not apply --max-length" in warning for warning in report["warnings"])


def test_text_is_cut_where_sentence_transformers_will_cut_it():
    model = write_repository(Path("repo"))
    write_json(Path("repo/config.json"), {"model_type": "bert", "max_position_embeddings": 64})
    write_json(Path("repo/sentence_bert_config.json"), {"max_seq_length": 4})
    for library, length in (("sentence-transformers", 4), (None, 9)):
        ship(model, for_=library)
        assert narrowcast.load_preprocessor("out")("w1 " * 9)["input_ids"].shape == (1, length)


def test_a_model_that_generates_is_for_genai_alone():
    write_json(Path("chat/config.json"), {"architectures": ["LlamaForCausalLM"]})
    with pytest.raises(InputError, match="Use --for genai"):
        ship("chat", for_="optimum")


def test_both_listings_generate_from_a_folder_for_genai(monkeypatch, capsys):
    from generators import save_model, write_text

    save_model(Path("chat"), "llama", max_position_embeddings=80)
    report = ship("chat", write_text(Path("text.txt")), for_="genai", targets=None, recipes="f32").report
    assert {trial["target"] for trial in report["trials"]} == {"ort-cpu"}
    monkeypatch.chdir("out")
    capsys.readouterr()
    for code in (report["code"], report["loading_code"]):
        exec("\n".join(code), {})
        assert capsys.readouterr().out.strip()


def test_tritons_config_states_each_port():
    ship(mlp(), mlp_feeds(9), for_="triton")
    assert Path("out/config.pbtxt").read_text().splitlines() == [
        'backend: "onnxruntime"',
        "max_batch_size: 0",
        "instance_group { count: 1 kind: KIND_CPU }",
        'input { name: "x" data_type: TYPE_FP32 dims: [-1, 64] }',
        'output { name: "y" data_type: TYPE_FP32 dims: [-1, 16] }',
        'parameters { key: "intra_op_thread_count" value { string_value: "1" } }',
    ]
    with pytest.raises(InputError, match="at least one axis"):
        ship(parse("g (float[n] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }"), {"x": np.ones(4)}, for_="triton")


def test_a_folder_of_an_earlier_release_gives_way_to_a_layout():
    shutil.copytree(SAMPLES / "format-2/generating", "out")
    ship(mlp(), mlp_feeds(9), for_="triton")
    assert files_in("out").keys() == OWN | {"1/model.onnx", "config.pbtxt"}
    assert narrowcast.load("out")(mlp_feeds(1)[0])[0].shape[1] == 16

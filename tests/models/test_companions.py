"""A result carries its model's files, and nothing else that lay beside the model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from shipping import CARRIED, MODULES, OWN, files_in, ship, write_json, write_repository

import narrowcast
from narrowcast import InputError
from narrowcast.data import hub

from graphs import mlp, mlp_feeds, saved


@pytest.fixture(autouse=True)
def model(stopwatch, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return write_repository(tmp_path / "repo")


def test_only_the_known_files_are_carried(model):
    for name in (".env", "modeling_bert.py", "notes.json", "1_Pooling/module.py", "1_Pooling/pytorch_model.bin"):
        Path("repo", name).write_text("private")
    report = ship(model).report
    assert files_in("out").keys() == CARRIED | OWN | {"model.onnx"} == {*report["files"], *OWN}
    assert all(files_in("out")[name] == files_in("repo")[name] for name in CARRIED)


def test_another_programs_config_and_a_link_that_leads_away_are_not(model, tmp_path):
    write_json(Path("repo/config.json"), {"api_key": "private"})
    write_json(tmp_path / "elsewhere.json", {"note": "private"})
    Path("repo/special_tokens_map.json").symlink_to(tmp_path / "elsewhere.json")
    with pytest.raises(InputError, match="could not be copied"):
        ship(model, for_="sentence-transformers")
    warnings = ship(model).report["warnings"]
    assert not any(b"private" in content for content in files_in("out").values())
    assert any("special_tokens_map.json is a link" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ({"path": "3_Own", "type": "custom_st.Own"}, "code of its own"),
        ({"path": "../..", "type": "sentence_transformers.models.Dense"}, "unusual folder"),
        ({"path": "1_Pooling", "type": "sentence_transformers.models.Dense"}, "no 1_Pooling/model.safetensors"),
    ],
)
def test_modules_go_whole_or_not_at_all(model, module, cause):
    write_json(Path("repo/modules.json"), [*MODULES, module])
    with pytest.raises(InputError, match=cause):
        ship(model, for_="sentence-transformers")
    assert not {"modules.json", "1_Pooling/config.json"} & {*ship(model).report["files"]}


def test_a_result_from_the_hub_runs_and_compiles_without_it(cli, model, monkeypatch):
    def download(place, files):
        return next(((file, Path("repo", file).absolute()) for file in files if Path("repo", file).is_file()), None)

    monkeypatch.setattr(hub, "_download", download)
    ship("hf://a/b")
    monkeypatch.setattr(hub, "_download", None)
    Path("one.toml").write_text("replicas = 1")
    for _ in range(2):
        assert cli("compile", "out", "--strategy", "one.toml", "-o", "compiled")[0] == 0
    for folder in ("out", "compiled"):
        assert cli("run", folder, "--data", "lines.txt", "-o", "y.npz")[0] == 0
        assert np.load("y.npz")["last_hidden_state"][0].tolist() == [1, 2, 3]


def test_run_needs_none_of_the_flags_that_the_search_was_given(cli, model):
    tokenizer = shutil.move("repo/tokenizer.json", "words.json")
    Path("rows.csv").write_text("a,b\n" + "w1 w2 w3,w4 w5 w6\n" * 6)
    ship(model, "rows.csv", tokenizer=tokenizer, text_column="b", max_length=2)
    Path(tokenizer).unlink()
    assert cli("run", shutil.move("out", "moved"), "--data", "rows.csv", "-o", "y.npz")[0] == 0
    assert np.load("y.npz")["last_hidden_state"].tolist() == [[4, 5]] * 6
    assert cli("run", "moved", "--data", "lines.txt", "-o", "y.npz")[0] == 0


def test_a_later_result_takes_the_earlier_ones_files_away(model):
    ship(model, for_="sentence-transformers")
    Path("out/notes.txt").write_text("mine")
    ship(mlp(), mlp_feeds(9))
    assert {path.name for path in Path("out").iterdir()} == OWN | {"model.onnx", "notes.txt"}


@pytest.mark.parametrize("name", ["tokenizer.json", "onnx/mine.onnx", "1_Pooling/notes.txt"])
def test_a_users_file_is_never_replaced_and_that_is_known_before_the_search(cli, model, name, stopwatch):
    if "/" in name:
        ship(model, for_="sentence-transformers")
    write_json(Path("out", name), "mine")
    before, stopwatch.groups = files_in("out"), []
    status, _, error = cli("optimize", model, "--data", "lines.txt", "--for", "sentence-transformers", "-o", "out")
    assert (status, "not part of an earlier result" in " ".join(error.split())) == (2, True)
    assert (files_in("out"), stopwatch.groups) == (before, [])


def test_the_models_own_folder_keeps_its_files_through_any_later_result(model):
    source, before = shutil.move(model, "repo/float.onnx"), files_in("repo")
    ship(source, folder="repo")
    assert narrowcast.load_preprocessor("repo")("w7")["input_ids"].tolist() == [[7]]
    ship(saved(mlp(), Path("other.onnx")), mlp_feeds(9), folder="repo")
    assert before.items() <= files_in("repo").items()


def test_a_report_cannot_claim_files_that_no_result_has(model):
    result = ship(model)
    for name in ("out/notes.txt", "outside.txt"):
        Path(name).write_text("mine")
    write_json(
        Path("out/report.json"), result.report | {"files": [*result.report["files"], "notes.txt", "../outside.txt"]}
    )
    result.save("out")
    assert Path("out/notes.txt").read_text() == Path("outside.txt").read_text() == "mine"
    assert json.loads(Path("out/report.json").read_text()) == result.report


def test_ctrl_c_at_any_rename_leaves_one_whole_layout(model, monkeypatch):
    new = ship(model, folder="whole", for_="triton")
    ship(model, for_="sentence-transformers")
    old, rename, stop = files_in("out"), Path.rename, 0
    while files_in("out") == old:
        turns = iter(range(-stop, 999))

        def interrupted(source, destination, turns=turns):
            rename(source, destination)
            if not next(turns):
                raise KeyboardInterrupt

        monkeypatch.setattr(Path, "rename", interrupted)
        with pytest.raises(KeyboardInterrupt):
            new.save("out")
        stop += 1
    assert (files_in("out"), stop > 20) == (files_in("whole"), True)
